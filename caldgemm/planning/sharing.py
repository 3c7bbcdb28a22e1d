"""The first assignment of tiles to workers."""

from collections.abc import Sequence

from caldgemm.config import Balancing
from caldgemm.planning.tiling import Owner, Tile, Tiling


def in_strip_order(tiling: Tiling) -> list[Tile]:
    """Order tiles in strips that cut C's longer side, so that devices split the larger operand."""
    tiles = tiling.tiles()
    return tiles if tiling.m > tiling.n else sorted(tiles, key=lambda t: (t.matrix, t.column))


def split_off_blas(
    tiling: Tiling, tiles: Sequence[Tile], share: float, small_tiles: bool | None, round_down: bool
) -> tuple[list[Tile], list[Tile]]:
    """Return the devices' tiles and those of BLAS, which takes about `share` from C's far end."""
    if share >= 1:
        return [], list(tiles)
    if small_tiles is not None:
        owner: Owner = "device" if small_tiles else "blas"
        tiles = [tile._replace(only=owner) if tiling.is_ragged(tile) else tile for tile in tiles]
    taken = {tile for tile in tiles if tile.only == "blas"}
    wanted = share * sum(tile.area for tile in tiles) - sum(tile.area for tile in taken)
    free = [tile for tile in reversed(tiles) if tile.only is None]
    # Tiles of a quarter or less go first: they are mostly padding and overhead on a device.
    free.sort(key=lambda tile: 4 * tile.area > tiling.tile_area)
    for tile in free:
        if wanted < tile.area * (1.0 if round_down else 0.5):
            break
        taken.add(tile)
        wanted -= tile.area
    return [t for t in tiles if t not in taken], [t for t in reversed(tiles) if t in taken]


def deal(tiles: Sequence[Tile], devices: int) -> list[list[Tile]]:
    """Assign the tiles round robin."""
    return [list(tiles[first::devices]) for first in range(devices)]


def strips(
    tiling: Tiling, tiles: Sequence[Tile], speeds: Sequence[float], balancing: Balancing
) -> list[list[Tile]]:
    """Give each device one run of neighbouring tiles."""
    if balancing != "speed":
        weights = [tile.area if balancing == "area" else 1 for tile in tiles]
        return _cut(tiles, weights, [1.0] * len(speeds))

    def in_ragged_strip(tile: Tile) -> bool:
        if tiling.count > 1:
            return False  # a stack is cut between its matrices
        if tiling.m > tiling.n:
            return tile.rows < tiling.tile_rows
        return tile.columns < tiling.tile_columns

    body = [tile for tile in tiles if not in_ragged_strip(tile)]
    parts = _cut(body, [tile.area for tile in body], speeds)
    # The ragged strip's small tiles even out what the cuts left.
    areas = [sum(tile.area for tile in part) for part in parts]
    for tile in filter(in_ragged_strip, tiles):
        finishes = [(area + tile.area) / speed for area, speed in zip(areas, speeds, strict=True)]
        soonest = finishes.index(min(finishes))
        parts[soonest].append(tile)
        areas[soonest] += tile.area
    return parts


def _cut(
    tiles: Sequence[Tile], weights: Sequence[int], shares: Sequence[float]
) -> list[list[Tile]]:
    """Cut the tiles into parts by these shares. A tile goes to the part that holds its middle."""
    parts: list[list[Tile]] = [[] for _ in shares]
    scale = sum(weights) / sum(shares)
    part, end, position = 0, shares[0] * scale, 0
    for tile, weight in zip(tiles, weights, strict=True):
        while position + weight / 2 > end and part < len(shares) - 1:
            part += 1
            end += shares[part] * scale
        parts[part].append(tile)
        position += weight
    return parts
