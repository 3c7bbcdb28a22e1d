"""Walks: the orders in which a device visits its tiles, with the memory that each needs.

Shells keep every panel and hide the most transfer, as Triangles do for a triangle of C. When memory
is short, Bands keep part of one operand and stream the other, and Blocks keep part of C and stream
both. Stacked repeats one of these for each matrix of a stack.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from caldgemm.arrays import Uplo, ceil_div
from caldgemm.interfaces.kernel import Side
from caldgemm.planning.tiling import Batch, Tile

# A tile's batch and its turn in that batch are keys to sort by.
_Place = tuple[tuple[int, ...], tuple[int, ...]]


class Region(NamedTuple):
    """A device's part of the grid."""

    rows: int
    columns: int
    slices: int


class Slots(NamedTuple):
    """Counts of a device's buffers: packed panels of A and B, tiles of C, and raw panels."""

    a: int
    b: int
    c: int
    raw: int


class Phase(NamedTuple):
    """A stretch of a walk, as the cost model sees it."""

    a_panels: float  # uploaded
    b_panels: float
    steps: float
    late_steps: float  # that cannot start before the phase's last upload
    tiles: float  # finished
    steps_after_first_tile: float
    paired_panels: float = 0  # of B, first needed in the same step as A's of the same index


class Walk(ABC):
    """An order of a region's tiles in batches, and its description for the cost model."""

    def tile_count(self, region: Region) -> int:
        return region.rows * region.columns

    @abstractmethod
    def place(self, row: int, column: int) -> _Place:
        """Return a tile's batch, and its turn in that batch."""

    @abstractmethod
    def least_slots(self, region: Region) -> Slots:
        """Return the fewest slots with which the walk uploads no more than its phases say."""

    @abstractmethod
    def useful_panels(self, region: Region) -> tuple[int, int]:
        """Return the slots for A and B beyond which more do not help."""

    @abstractmethod
    def phases(self, region: Region) -> Iterator[Phase]: ...

    def batches(self, tiles: Sequence[Tile]) -> tuple[Batch, ...]:
        row_rank = {row: rank for rank, row in enumerate(sorted({t.row for t in tiles}))}
        column_rank = {col: rank for rank, col in enumerate(sorted({t.column for t in tiles}))}
        return _batched((self.place(row_rank[t.row], column_rank[t.column]), t) for t in tiles)


# Panels that may be uploading while the last ones are still in use.
_PREFETCH = 3
# A stack has buffers for this many steps of the next matrices.
STACK_STEPS_AHEAD = 8


@dataclass(frozen=True)
class Shells(Walk):
    """Growing squares, so that each new panel serves more tiles than the last.

    A square grows by one column and `aspect` rows of tiles at a time. The first `lead` shells go
    through k together. That gives the kernel work from the first slice on, where a lone tile
    would wait for all its slices in turn.
    """

    lead: int = 1
    aspect: int = 1

    def __str__(self) -> str:
        return "growing squares" + f", the first {self.lead} together" * (self.lead > 1)

    def place(self, row: int, column: int) -> _Place:
        turn = _shell_turn(row, column, self.aspect)
        return (() if turn[0] < self.lead > 1 else turn), turn

    def least_slots(self, region: Region) -> Slots:
        high, wide = self._lead_block(region)
        if (high, wide) == (region.rows, region.columns):
            return Slots(high, wide, c=high * wide, raw=2)
        a, b = self._kept_panels(region, spare=1)
        return Slots(a, b, c=high * wide, raw=2)

    def useful_panels(self, region: Region) -> tuple[int, int]:
        rows, columns, slices = region
        if self._lead_block(region) == (rows, columns):
            return rows * min(slices, 1 + _PREFETCH), columns * min(slices, 1 + _PREFETCH)
        return self._kept_panels(region, spare=1 + _PREFETCH)

    def phases(self, region: Region) -> Iterator[Phase]:
        rows, columns, slices = region
        high, wide = self._lead_block(region)
        if slices == 1 or self.lead == 1 < rows * columns:
            yield from _growing(rows, columns, self.aspect, 0, slices, finish=True)
            return
        yield from _growing(high, wide, self.aspect, 0, 1, finish=False)
        if middle := slices - 2:
            yield Phase(high * middle, wide * middle, high * wide * middle, wide, 0, 0)
        yield from _growing(high, wide, self.aspect, 0, 1, finish=True)
        yield from _growing(rows, columns, self.aspect, self.lead, slices, finish=True)

    def _lead_block(self, region: Region) -> tuple[int, int]:
        if self.lead == 1:
            return 1, 1
        return min(region.rows, self.lead * self.aspect), min(region.columns, self.lead)

    def _kept_panels(self, region: Region, spare: int) -> tuple[int, int]:
        """Count the panels to keep. Past the last whole square, the longer side's are used once."""
        rows, columns, slices = region
        shells = max(min(ceil_div(rows, self.aspect), columns), self.lead)
        high, wide = min(rows, shells * self.aspect + spare), min(columns, shells + spare)
        return high * slices, wide * slices


@dataclass(frozen=True)
class Triangles(Walk):
    """Growing triangles, of which the first `lead` go through k together, as Shells do.

    Each new row or column starts on the diagonal, where a Gram matrix's two panels are one upload.
    Its other tiles need only old panels of one operand, so those are all kept.
    """

    uplo: Uplo
    lead: int = 1

    def __str__(self) -> str:
        return "growing triangles" + f", the first {self.lead} together" * (self.lead > 1)

    def tile_count(self, region: Region) -> int:
        return _triangular(max(region.rows, region.columns))

    def place(self, row: int, column: int) -> _Place:
        turn = max(row, column), abs(row - column)
        return (() if turn[0] < self.lead > 1 else turn), turn

    def batches(self, tiles: Sequence[Tile]) -> tuple[Batch, ...]:
        return _batched((self.place(tile.row, tile.column), tile) for tile in tiles)

    def least_slots(self, region: Region) -> Slots:
        lead = min(self.lead, max(region.rows, region.columns))
        a, b = self._panels(region, spare=0)
        return Slots(a, b, c=_triangular(lead), raw=2)

    def useful_panels(self, region: Region) -> tuple[int, int]:
        return self._panels(region, spare=_PREFETCH)

    def phases(self, region: Region) -> Iterator[Phase]:
        edge, slices = max(region.rows, region.columns), region.slices
        lead = min(self.lead, edge)
        if slices == 1 or lead == 1:
            yield from _growing_triangles(0, edge, slices, finish=True)
            return
        yield from _growing_triangles(0, lead, 1, finish=False)
        if middle := slices - 2:
            panels = lead * middle
            yield Phase(panels, panels, _triangular(lead) * middle, lead, 0, 0, panels)
        yield from _growing_triangles(0, lead, 1, finish=True)
        yield from _growing_triangles(lead, edge, slices, finish=True)

    def _panels(self, region: Region, spare: int) -> tuple[int, int]:
        """Count the slots for A and B, with room for `spare` more rows or slices to arrive."""
        rows, columns, slices = region
        if self.lead >= max(rows, columns):  # each slice is used once
            return rows * min(slices, 1 + spare), columns * min(slices, 1 + spare)
        passing = min(max(slices, self.lead) * (1 + spare), max(rows, columns) * slices)
        return (passing, columns * slices) if self.uplo == "lower" else (rows * slices, passing)


@dataclass(frozen=True)
class Bands(Walk):
    """`width` panels of one operand, kept at full depth while the other operand streams.

    The passes zigzag, so that the panels used last are used first again.
    """

    kept: Side
    width: int
    kept_slots: int | None = None  # a limit, under which the band's own panels pass by too

    def __str__(self) -> str:
        return f"bands of {self.width} panels of {self.kept.upper()}"

    def place(self, row: int, column: int) -> _Place:
        passing, kept = (row, column) if self.kept == "b" else (column, row)
        band = kept // self.width
        return (band, _zigzag(passing, band), _zigzag(kept, passing)), ()

    def least_slots(self, region: Region) -> Slots:
        a, b = self._by_side(region.slices, self._kept_slots(region))
        return Slots(a, b, c=1, raw=2)

    def useful_panels(self, region: Region) -> tuple[int, int]:
        passing, _ = self._by_side(region.rows, region.columns)
        return self._by_side(min(passing, _PREFETCH) * region.slices, self._kept_slots(region))

    def phases(self, region: Region) -> Iterator[Phase]:
        passing, kept = self._by_side(region.rows, region.columns)
        slices, width = region.slices, min(self.width, kept)
        misses = max(0, width - self._kept_slots(region) // slices)
        a_panels, b_panels = self._by_side(slices, width * slices)
        yield Phase(a_panels, b_panels, width * slices, 1, width, (width - 1) * slices)
        if tiles := passing * kept - width:
            passes = passing * ceil_div(kept, width) - 1
            kept_uploads = kept - width + misses * passes
            a_panels, b_panels = self._by_side(passes * slices, kept_uploads * slices)
            yield Phase(a_panels, b_panels, tiles * slices, 1, tiles, (tiles - 1) * slices)

    def _kept_slots(self, region: Region) -> int:
        whole = min(self.width, self._by_side(region.rows, region.columns)[1]) * region.slices
        return min(whole, self.kept_slots or whole)

    def _by_side(self, passing: int, kept: int) -> tuple[int, int]:
        """Convert between (passing, kept) and (A, B), either way."""
        return (passing, kept) if self.kept == "b" else (kept, passing)


@dataclass(frozen=True)
class Blocks(Walk):
    """A block of tiles, kept on the device while all of k streams through it."""

    high: int
    wide: int

    def __str__(self) -> str:
        return f"blocks of {self.high}x{self.wide} tiles"

    def place(self, row: int, column: int) -> _Place:
        block = row // self.high, column // self.wide
        return block, _shell_turn(row % self.high, column % self.wide)

    def least_slots(self, region: Region) -> Slots:
        return Slots(self.high, self.wide, self.high * self.wide, 2)

    def useful_panels(self, region: Region) -> tuple[int, int]:
        return 2 * self.high, 2 * self.wide

    def phases(self, region: Region) -> Iterator[Phase]:
        rows, columns, slices = region
        held = self.high * self.wide
        yield from _growing(self.high, self.wide, 1, 0, 1, finish=False)
        a_panels = rows * ceil_div(columns, self.wide) * slices - self.high
        b_panels = columns * ceil_div(rows, self.high) * slices - self.wide
        tiles, steps = rows * columns, rows * columns * slices - held
        yield Phase(a_panels, b_panels, steps, 1, tiles - held, max(0, steps - held * slices))
        yield Phase(0, 0, 0, 0, held, held - 1)


@dataclass(frozen=True)
class Stacked(Walk):
    """Another walk, through each matrix, or group of matrices, of a stack in turn."""

    walk: Walk
    repeats: int
    staying: tuple[Side, ...]  # the broadcast operands whose panels all stay on the device

    def __str__(self) -> str:
        return f"{self.walk}, {self.repeats} times"

    def tile_count(self, region: Region) -> int:
        return self.repeats * self.walk.tile_count(region)

    def place(self, row: int, column: int) -> _Place:
        return self.walk.place(row, column)

    def batches(self, tiles: Sequence[Tile]) -> tuple[Batch, ...]:
        matrix = attrgetter("matrix")
        grouped = groupby(sorted(tiles, key=matrix), key=matrix)
        return tuple(batch for _, part in grouped for batch in self.walk.batches(list(part)))

    def least_slots(self, region: Region) -> Slots:
        least = self.walk.least_slots(region)
        a, b = self._with_staying(region, least.a, least.b)
        return Slots(a, b, least.c, least.raw)

    def useful_panels(self, region: Region) -> tuple[int, int]:
        a, b = self.walk.useful_panels(region)
        a, b = (min(panels * self.repeats, panels + STACK_STEPS_AHEAD) for panels in (a, b))
        return self._with_staying(region, a, b)

    def phases(self, region: Region) -> Iterator[Phase]:
        first = list(self.walk.phases(region))
        yield from first
        gone = {f"{side}_panels": 0.0 for side in self.staying}
        gone |= {"paired_panels": 0.0} if gone else {}
        later = [phase._replace(**gone) for phase in first]
        if (middle := self.repeats - 2) > 0:
            total = Phase(*(middle * sum(one) for one in zip(*later, strict=True)))
            # Its downloads follow on from the first matrix's, however slowly its steps come.
            yield total._replace(late_steps=1, steps_after_first_tile=math.inf)
        if self.repeats > 1:
            yield from later

    def _with_staying(self, region: Region, a: int, b: int) -> tuple[int, int]:
        return (
            region.rows * region.slices if "a" in self.staying else a,
            region.columns * region.slices if "b" in self.staying else b,
        )


def _batched(placed: Iterable[tuple[_Place, Tile]]) -> tuple[Batch, ...]:
    grouped = groupby(sorted(placed), key=lambda entry: entry[0][0])
    return tuple(tuple(tile for _, tile in entries) for _, entries in grouped)


def _triangular(edge: int) -> int:
    return edge * (edge + 1) // 2


def _shell_turn(row: int, column: int, aspect: int = 1) -> tuple[int, int, int, int]:
    """Order a shell: a new column against the old rows, then the new rows against all columns."""
    return (column, 0, row, column) if column > row // aspect else (row // aspect, 1, row, column)


def _zigzag(index: int, lap: int) -> int:
    return -index if lap % 2 else index


def _growing(
    rows: int, columns: int, aspect: int, shell: int, slices: int, finish: bool
) -> Iterator[Phase]:
    """Yield the phases from this shell on. Outer shells are merged, to keep the model quick."""

    def phase(new_rows: int, new_columns: int, served: int) -> Phase:
        # Of the tiles that the last panel serves, the first runs as its slices arrive.
        tiles, late = (new_rows + new_columns) * served, (served - 1) * slices + 1
        a_panels, b_panels, steps = new_rows * slices, new_columns * slices, tiles * slices
        return Phase(a_panels, b_panels, steps, late, tiles * finish, steps - slices)

    high, wide = min(rows, shell * aspect), min(columns, shell)
    while (high, wide) != (rows, columns):
        shell += 1 + shell // 4
        if new_columns := min(columns, shell) - wide:
            yield phase(0, new_columns, served=high)
            wide += new_columns
        if new_rows := min(rows, shell * aspect) - high:
            yield phase(new_rows, 0, served=wide)
            high += new_rows


def _growing_triangles(edge: int, last: int, slices: int, finish: bool) -> Iterator[Phase]:
    """Do as `_growing` does, for a triangle that grows from one edge to another."""
    while edge < last:
        old, edge = edge, min(last, edge + 1 + edge // 4)
        panels, tiles = (edge - old) * slices, _triangular(edge) - _triangular(old)
        steps, late = tiles * slices, (edge - 1) * slices + 1
        yield Phase(panels, panels, steps, late, tiles * finish, steps - slices, panels)
