"""Fitting a walk into a device's memory budget."""

from collections.abc import Iterator
from dataclasses import dataclass

from caldgemm.arrays import INT32_MAX, Uplo, even_part
from caldgemm.interfaces.kernel import Side
from caldgemm.planning.facts import DeviceFacts
from caldgemm.planning.tiling import SlotSizes
from caldgemm.planning.walks import (
    STACK_STEPS_AHEAD,
    Bands,
    Blocks,
    Region,
    Shells,
    Slots,
    Stacked,
    Triangles,
    Walk,
)

SMALLEST = Slots(a=1, b=1, c=1, raw=2)
_RAW_SLOTS = 8
# Tiles beyond a batch let kernels run ahead of downloads: about this many bytes of them.
_SPARE_C_BYTES = 4 << 30
_SPARE_C_SLOTS = range(4, 33)
_KEPT_AND_PASSING: tuple[tuple[Side, Side], ...] = (("b", "a"), ("a", "b"))
_LEADS = (1, 2, 3, 4, 6, 8)


def total_bytes(slots: Slots, sizes: SlotSizes) -> int:
    panels = slots.a * sizes.a_bytes + slots.b * sizes.b_bytes
    return panels + slots.c * sizes.c_bytes + slots.raw * sizes.raw_bytes + sizes.scratch_bytes


@dataclass(frozen=True)
class MemoryBudget:
    """A device's memory, and the user's limit on the panels of one operand."""

    device: DeviceFacts
    sizes: SlotSizes
    limited_side: Side
    bbuffers: int | None
    overlap: bool
    repeats: int | None = None  # of the region, in a stack
    broadcast: tuple[Side, ...] = ()
    triangle: Uplo | None = None

    def holds_one_tile(self) -> bool:
        sizes, kernel = self.sizes, self.device.kernel
        return (
            total_bytes(SMALLEST, sizes) <= self.device.budget_bytes
            and sizes.largest_bytes <= self.device.max_allocation_bytes
            and max(sizes.rows, sizes.columns) <= (kernel.max_tile or INT32_MAX)
            and sizes.depth <= (kernel.max_depth or INT32_MAX)
        )

    def options(self, region: Region) -> list[tuple[Walk, Slots]]:
        """Return the walks worth estimating, each with its buffers. One tile must fit."""
        for walks in (self._preferred_walks(region), self._streaming_walks(region)):
            whole = self._through_stack(walks)
            if fitting := [(walk, slots) for walk in whole if (slots := self.fit(walk, region))]:
                return fitting
        raise AssertionError("Blocks(1, 1) fits wherever one tile does")

    def fit(self, walk: Walk, region: Region) -> Slots | None:
        """Return the slots that the walk needs, and as many spares as help and fit."""
        least, sizes = walk.least_slots(region), self.sizes
        spare_bytes = self.device.budget_bytes - total_bytes(least, sizes)
        if spare_bytes < 0 or self._limited(least) != least:
            return None
        if not self.overlap:
            return least
        a_panels, b_panels = walk.useful_panels(region)
        wanted = self._wanted(region, a_panels, b_panels, held=least.c)
        if total_bytes(wanted, sizes) <= self.device.budget_bytes:
            return wanted
        counts = list(least)
        costs = sizes.a_bytes, sizes.b_bytes, sizes.c_bytes, sizes.raw_bytes
        # The first spare of each kind helps most, so hand them out in rounds.
        for _ in range(_SPARE_C_SLOTS[-1]):
            for kind, cost in enumerate(costs):
                if counts[kind] < wanted[kind] and cost <= spare_bytes:
                    counts[kind] += 1
                    spare_bytes -= cost
        return Slots(*counts)

    def worst_case(self, region: Region) -> Slots | None:
        """Return slots for every panel of the region and for the largest batch, if they fit."""
        rows, columns, slices = region
        batch = _LEADS[-1] ** 2 * self._aspect if slices > 1 else 1
        slots = self._wanted(region, rows * slices, columns * slices, held=batch)
        return slots if total_bytes(slots, self.sizes) <= self.device.budget_bytes else None

    @property
    def _aspect(self) -> int:
        return max(1, round(self.sizes.columns / self.sizes.rows))

    def _wanted(self, region: Region, a: int, b: int, held: int) -> Slots:
        rows, columns, slices = region
        spare = _SPARE_C_BYTES // self.sizes.c_bytes
        spare = min(max(spare, _SPARE_C_SLOTS[0]), _SPARE_C_SLOTS[-1])
        raw = min(_RAW_SLOTS, (rows + columns) * slices)
        if self.repeats:
            raw = min(2 * STACK_STEPS_AHEAD, (rows + columns) * slices * self.repeats)
        tiles = rows * columns * (self.repeats or 1)
        return self._limited(Slots(a, b, min(tiles, held + spare), raw))

    def _through_stack(self, walks: Iterator[Walk]) -> Iterator[Walk]:
        if self.repeats is None:
            return walks
        choices = dict.fromkeys([self.broadcast, ()])
        return (Stacked(walk, self.repeats, staying) for walk in walks for staying in choices)

    def _limited(self, slots: Slots) -> Slots:
        if self.bbuffers is None:
            return slots
        return slots._replace(**{self.limited_side: min(self._of_limited(slots), self.bbuffers)})

    def _of_limited(self, counts: Slots | Region) -> int:
        return counts[0] if self.limited_side == "a" else counts[1]

    def _preferred_walks(self, region: Region) -> Iterator[Walk]:
        panels = self._of_limited(region)
        if self.bbuffers is not None and self.bbuffers < panels * region.slices:
            yield Bands(self.limited_side, panels, self.bbuffers)
            return
        aspect = 1 if self.triangle else self._aspect

        def growing(lead: int) -> Walk:
            return Triangles(self.triangle, lead) if self.triangle else Shells(lead, aspect)

        if self.fit(growing(1), region):
            for lead in _LEADS if region.slices > 1 and not self.device.is_cpu else _LEADS[:1]:
                yield growing(lead)
                if lead > 1 and lead * aspect >= region.rows and lead >= region.columns:
                    return

    def _streaming_walks(self, region: Region) -> Iterator[Walk]:
        sizes = self.sizes
        budget = self.device.budget_bytes - sizes.scratch_bytes
        yield Blocks(1, 1)
        for kept, passing in _KEPT_AND_PASSING:
            count = region.columns if kept == "b" else region.rows
            # Leave memory for two of the passing panels and for three tiles.
            others = 2 * region.slices * sizes.panel_bytes(passing) + 3 * sizes.c_bytes
            band_bytes = budget - others - SMALLEST.raw * sizes.raw_bytes
            width = band_bytes // (region.slices * sizes.panel_bytes(kept))
            if width > 0:
                yield Bands(kept, even_part(count, width))
        if region.slices == 1:
            return
        for spares in (0, 2):
            free = budget - SMALLEST.raw * sizes.raw_bytes - spares * sizes.c_bytes
            a_bytes, b_bytes = (1 + spares // 2) * sizes.a_bytes, (1 + spares // 2) * sizes.b_bytes
            side = int((max(0, free) / sizes.c_bytes) ** 0.5)
            for most_high in {side, side - 1, side * 3 // 4, side // 2} - {-1, 0}:
                high = even_part(region.rows, most_high)
                wide = (free - high * a_bytes) // (high * sizes.c_bytes + b_bytes)
                if wide > 0:
                    yield Blocks(high, even_part(region.columns, wide))
