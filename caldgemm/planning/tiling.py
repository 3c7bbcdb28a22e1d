"""Tiles, the blocks of C that workers compute, and slices, the cuts of k.

In a stack, every matrix is cut alike, or else a tile is a group of whole matrices.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from caldgemm.arrays import DOUBLE_BYTES, Triangle, Uplo, ceil_div, cuts, round_up
from caldgemm.interfaces.kernel import Side
from caldgemm.planning.facts import DeviceFacts, Shape

Owner = Literal["device", "blas"]


class Tile(NamedTuple):
    row: int  # in the grid
    column: int
    top: int  # in elements
    left: int
    rows: int
    columns: int
    only: Owner | None = None  # the kind of worker that it is reserved for
    matrix: int = 0  # the first, in a stack
    matrices: int = 1

    @property
    def area(self) -> int:
        return self.matrices * self.rows * self.columns

    @property
    def origin(self) -> tuple[int, int, int]:
        """The tile's identity, since its `only` changes when it changes hands."""
        return self.matrix, self.top, self.left

    @property
    def block(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.rows), slice(self.left, self.left + self.columns)


# A batch is tiles that a device holds together, taking all through one slice before the next.
Batch = tuple[Tile, ...]


@dataclass(frozen=True)
class Tiling:
    """The grid that cuts C into tiles and k into slices."""

    m: int
    n: int
    k: int
    tile_rows: int
    tile_columns: int
    k_tile: int
    count: int = 1  # of the matrices in a stack
    group: int = 1  # matrices in a tile
    broadcast: tuple[Side, ...] = ()  # the operands that all matrices share
    triangle: Uplo | None = None  # the only tiles of a square grid that exist
    is_gram: bool = False  # B is the transpose of A

    @classmethod
    def of(cls, shape: Shape, rows: int, columns: int, depth: int, group: int = 1) -> "Tiling":
        broadcast: tuple[Side, ...] = ("a",) if shape.a.broadcast else ()
        broadcast += ("b",) if shape.b.broadcast else ()
        m, n, k = shape.m, shape.n, shape.k
        if shape.is_complex:
            columns, depth = round_up(columns, 2), min(round_up(depth, 2), k)
        if shape.triangle:  # the diagonal runs from corner to corner of its tiles
            rows = min(rows, columns * m // n)
            columns = rows * n // m
        count, triangle, is_gram = shape.count, shape.triangle, shape.is_gram
        return cls(m, n, k, rows, columns, depth, count, group, broadcast, triangle, is_gram)

    @property
    def groups(self) -> int:
        """How often the grid repeats."""
        return ceil_div(self.count, self.group)

    @property
    def tile_area(self) -> int:
        return self.group * self.tile_rows * self.tile_columns

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.m, self.tile_rows), ceil_div(self.n, self.tile_columns)

    @property
    def tile_count(self) -> int:
        rows, columns = self.grid
        return self.groups * (rows * (rows + 1) // 2 if self.triangle else rows * columns)

    @property
    def slices(self) -> int:
        return ceil_div(self.k, self.k_tile)

    def depth_of(self, slice_index: int) -> int:
        return min(self.k_tile, self.k - slice_index * self.k_tile)

    def panel_of(self, side: Side, tile: Tile) -> tuple[tuple[int, int], int]:
        """Return the key of the panels that a tile needs, and how many matrices they span."""
        index = tile.row if side == "a" else tile.column
        return ((0, index), 1) if side in self.broadcast else ((tile.matrix, index), tile.matrices)

    def has_one_panel(self, tile: Tile) -> bool:
        """Say whether the tile's panels of A and B are the same memory, and so one upload."""
        return self.is_gram and tile.row == tile.column

    def is_ragged(self, tile: Tile) -> bool:
        return (tile.rows, tile.columns) != (self.tile_rows, self.tile_columns)

    def tiles(self) -> list[Tile]:
        height, width = self.tile_rows, self.tile_columns
        grid = [
            (row, column, top, left, min(height, self.m - top), min(width, self.n - left))
            for row, top in enumerate(range(0, self.m, height))
            for column, left in enumerate(range(0, self.n, width))
            if not self.triangle or Triangle(self.triangle).holds(row, column)
        ]
        return [
            Tile(row, column, top, left, rows, columns, None, cut.start, cut.stop - cut.start)
            for cut in cuts(self.count, self.group)
            for row, column, top, left, rows, columns in grid
        ]


@dataclass(frozen=True)
class SlotSizes:
    """The sizes of a full tile and of its panels, as one kernel pads them."""

    rows: int
    columns: int
    depth: int
    a_bytes: int
    b_bytes: int
    c_bytes: int
    raw_bytes: int  # a panel as it is uploaded
    scratch_bytes: int  # an emulated step's residues of C
    group: int  # matrices in a tile
    a_group: int  # in a panel of A
    b_group: int

    @classmethod
    def of(cls, tiling: Tiling, device: DeviceFacts) -> "SlotSizes":
        kernel, emulation = device.kernel, device.emulation
        rows = round_up(tiling.tile_rows, kernel.row_multiple)
        columns = round_up(tiling.tile_columns, kernel.column_multiple)
        depth = round_up(tiling.k_tile, kernel.depth_multiple)
        residue_bytes = emulation.residues.element_bytes(depth) if emulation else 0
        row_bytes = depth * (kernel.panel_element_bytes + residue_bytes)
        row_bytes += emulation.residues.row_bytes if emulation else 0
        a_group, b_group = (1 if side in tiling.broadcast else tiling.group for side in "ab")
        raw_extent = max(a_group * tiling.tile_rows, b_group * tiling.tile_columns)
        return cls(
            rows,
            columns,
            depth,
            a_bytes=a_group * rows * row_bytes,
            b_bytes=b_group * columns * row_bytes,
            c_bytes=tiling.group * rows * columns * DOUBLE_BYTES,
            raw_bytes=raw_extent * tiling.k_tile * DOUBLE_BYTES,
            scratch_bytes=rows * columns * residue_bytes,
            group=tiling.group,
            a_group=a_group,
            b_group=b_group,
        )

    def panel_bytes(self, side: Side) -> int:
        return self.a_bytes if side == "a" else self.b_bytes

    @property
    def largest_bytes(self) -> int:
        return max(self.a_bytes, self.b_bytes, self.c_bytes, self.raw_bytes, self.scratch_bytes)
