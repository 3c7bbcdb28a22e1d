"""A stopped run's tiles, joined into a few large blocks that are worth planning again."""

from collections.abc import Sequence
from typing import Any

from caldgemm.planning.tiling import Tile, Tiling


def joined(tiling: Tiling, tiles: Sequence[Tile]) -> list[Tile]:
    """Return blocks that cover exactly these tiles. In a triangle, none straddles the diagonal."""
    blocks = [tile._replace(only=None) for tile in tiles]
    squares: list[Tile] = []
    if tiling.triangle:
        squares, blocks = _on_the_diagonal(tiling, blocks)
    for start, length in ("left", "columns"), ("top", "rows"):
        blocks = _joined_along(blocks, start, length)
    whole = [one for one in (*squares, *blocks) if (one.rows, one.columns) == (tiling.m, tiling.n)]
    parts = [one for one in (*squares, *blocks) if (one.rows, one.columns) != (tiling.m, tiling.n)]
    return [*_joined_along(whole, "matrix", "matrices"), *parts]


def _joined_along(blocks: Sequence[Tile], start: str, length: str) -> list[Tile]:
    """Join the neighbours that differ in nothing but these two fields."""
    ending_at: dict[Tile, Tile] = {}
    for block in sorted(blocks, key=lambda one: getattr(one, start)):
        first, size = getattr(block, start), getattr(block, length)
        no_length: dict[str, Any] = {length: 0}
        edge = block._replace(row=0, column=0, **no_length)
        if before := ending_at.pop(edge, None):
            block = before._replace(**{length: getattr(before, length) + size})
        ending_at[edge._replace(**{start: first + size})] = block
    return list(ending_at.values())


def _on_the_diagonal(tiling: Tiling, tiles: Sequence[Tile]) -> tuple[list[Tile], list[Tile]]:
    """Return the largest triangles that are left whole, and the tiles beside them."""
    left = {(t.matrix, max(t.row, t.column), min(t.row, t.column)): t for t in tiles}
    squares = []
    for matrix, first, _ in sorted(key for key in left if key[1] == key[2]):
        strips: list[list[Tile]] = []
        for last in range(first, tiling.grid[0]):
            keys = [(matrix, last, other) for other in range(first, last + 1)]
            if not all(key in left for key in keys):
                break
            strips.append([left.pop(key) for key in keys])
        if strips:
            head, tail = strips[0][0], strips[-1][-1]
            rows, columns = tail.top + tail.rows - head.top, tail.left + tail.columns - head.left
            squares.append(head._replace(rows=rows, columns=columns))
    return squares, list(left.values())
