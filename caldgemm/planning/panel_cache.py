"""The cache of panels that the planner and the executor share, so that their byte counts agree."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from caldgemm.planning.tiling import Batch, Tile


class PanelCache:
    """The slots of one operand's packed panels. The least recently used is evicted."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._slot_of: OrderedDict[Hashable, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._slot_of)

    def place(self, key: Hashable) -> tuple[int, bool]:
        """Return the panel's slot, and whether the panel has to be uploaded into it."""
        if key in self._slot_of:
            self._slot_of.move_to_end(key)
            return self._slot_of[key], False
        slot = len(self) if len(self) < self._slots else self._slot_of.popitem(last=False)[1]
        self._slot_of[key] = slot
        return slot, True


def steps(batch: Batch, slices: int) -> Iterator[tuple[Tile, int]]:
    """Return a batch's kernel launches, in order."""
    return ((tile, slice_index) for slice_index in range(slices) for tile in batch)
