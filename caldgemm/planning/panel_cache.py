"""Which panels a device keeps. The planner and the executor share this, so their bytes agree."""

from collections import OrderedDict
from collections.abc import Iterator

from caldgemm.planning.tiling import Batch, Tile


class PanelCache:
    """Slots for one operand's packed panels. The least recently used gives way."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._slot_of: OrderedDict[tuple[int, int], int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._slot_of)

    def place(self, index: int, slice_index: int) -> tuple[int, bool]:
        """The panel's slot, and whether the panel has to be uploaded into it."""
        key = index, slice_index
        if key in self._slot_of:
            self._slot_of.move_to_end(key)
            return self._slot_of[key], False
        slot = len(self) if len(self) < self._slots else self._slot_of.popitem(last=False)[1]
        self._slot_of[key] = slot
        return slot, True


def steps(batch: Batch, slices: int) -> Iterator[tuple[Tile, int]]:
    """A batch's kernel launches, in order."""
    return ((tile, slice_index) for slice_index in range(slices) for tile in batch)
