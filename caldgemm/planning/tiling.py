"""Tiles are the blocks of C that workers compute, and slices are the cuts of k."""

from dataclasses import dataclass
from typing import NamedTuple

from caldgemm.arrays import DOUBLE_BYTES, ceil_div, round_up
from caldgemm.interfaces.kernel import Side
from caldgemm.planning.facts import DeviceFacts
from caldgemm.report import WorkerKind


class Tile(NamedTuple):
    row: int  # in the grid
    column: int
    top: int  # in elements
    left: int
    rows: int
    columns: int
    only: WorkerKind | None = None  # the kind of worker that it is reserved for

    @property
    def area(self) -> int:
        return self.rows * self.columns

    @property
    def block(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.rows), slice(self.left, self.left + self.columns)


# A batch is tiles that a device holds together, taking all through one slice before the next.
Batch = tuple[Tile, ...]


@dataclass(frozen=True)
class Tiling:
    """A tiling is the grid that cuts C into tiles and k into slices."""

    m: int
    n: int
    k: int
    tile_rows: int
    tile_columns: int
    k_tile: int

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.m, self.tile_rows), ceil_div(self.n, self.tile_columns)

    @property
    def tile_count(self) -> int:
        rows, columns = self.grid
        return rows * columns

    @property
    def slices(self) -> int:
        return ceil_div(self.k, self.k_tile)

    def depth_of(self, slice_index: int) -> int:
        return min(self.k_tile, self.k - slice_index * self.k_tile)

    def is_ragged(self, tile: Tile) -> bool:
        return (tile.rows, tile.columns) != (self.tile_rows, self.tile_columns)

    def tiles(self) -> list[Tile]:
        height, width = self.tile_rows, self.tile_columns
        return [
            Tile(row, column, top, left, min(height, self.m - top), min(width, self.n - left))
            for row, top in enumerate(range(0, self.m, height))
            for column, left in enumerate(range(0, self.n, width))
        ]


@dataclass(frozen=True)
class SlotSizes:
    """These are the sizes of a full tile and of its panels, as one kernel pads them."""

    rows: int
    columns: int
    depth: int
    a_bytes: int
    b_bytes: int
    c_bytes: int
    raw_bytes: int  # a panel as it is uploaded
    scratch_bytes: int  # an emulated step's residues of C

    @classmethod
    def of(cls, tiling: Tiling, device: DeviceFacts) -> "SlotSizes":
        kernel, emulation = device.kernel, device.emulation
        rows = round_up(tiling.tile_rows, kernel.row_multiple)
        columns = round_up(tiling.tile_columns, kernel.column_multiple)
        depth = round_up(tiling.k_tile, kernel.depth_multiple)
        row_bytes = depth * kernel.panel_element_bytes
        row_bytes += emulation.panel_row_bytes if emulation else 0
        return cls(
            rows,
            columns,
            depth,
            a_bytes=rows * row_bytes,
            b_bytes=columns * row_bytes,
            c_bytes=rows * columns * DOUBLE_BYTES,
            raw_bytes=max(tiling.tile_rows, tiling.tile_columns) * tiling.k_tile * DOUBLE_BYTES,
            scratch_bytes=rows * columns * emulation.scratch_element_bytes if emulation else 0,
        )

    def panel_bytes(self, side: Side) -> int:
        return self.a_bytes if side == "a" else self.b_bytes

    @property
    def largest_bytes(self) -> int:
        return max(self.a_bytes, self.b_bytes, self.c_bytes, self.raw_bytes, self.scratch_bytes)
