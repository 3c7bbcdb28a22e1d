"""The process's open `kept` blocks, which may nest, overlap, and belong to any thread or engine."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np

from caldgemm.arrays import INT32_MAX, Matrix, byte_span, may_overlap
from caldgemm.execution.kept import KeptArray
from caldgemm.system.lifecycle import RUNTIME


class KeptBlock:
    def __init__(self, arrays: Sequence[Matrix], keeper: object) -> None:
        self.thread = threading.get_ident()
        self.arrays = [KeptArray(rows, keeper) for rows in _stored_rows(arrays)]
        self.read_only = [alias for array in arrays for alias in _with_whole_bases(array)]


class _ByAddress:
    """Kept arrays, sorted so that a search does not grow with their number."""

    def __init__(self, arrays: Sequence[KeptArray]) -> None:
        spans = [byte_span(array.rows) for array in arrays]
        self._arrays, self._order = arrays, sorted(range(len(arrays)), key=spans.__getitem__)
        self._lows = [spans[number][0] for number in self._order]
        self._reaches = list(accumulate((spans[number][1] for number in self._order), max))

    def near(self, array: Matrix) -> list[KeptArray]:
        """Return those that may share the array's addresses, in the order given."""
        low, high = byte_span(array)
        numbers = self._order[bisect_right(self._reaches, low) : bisect_left(self._lows, high)]
        return [self._arrays[number] for number in sorted(numbers)]


class KeptBlocks:
    def __init__(self) -> None:
        self._blocks: dict[KeptBlock, None] = {}  # the oldest first
        self._index: _ByAddress | None = None
        # The arrays that were writable, by their ids, with the blocks that hold each.
        self._locked: dict[int, tuple[Matrix, set[KeptBlock]]] = {}
        RUNTIME.register(self)

    def enter(self, block: KeptBlock) -> None:
        with RUNTIME.lock:
            self._index, self._blocks[block] = None, None
            for array in block.read_only:
                if id(array) in self._locked or (array.flags.writeable and _make_writable(array)):
                    self._locked.setdefault(id(array), (array, set()))[1].add(block)
            for array in block.read_only:  # only now, since a view's flag depends on its base's
                if id(array) in self._locked:
                    array.flags.writeable = False

    def leave(self, block: KeptBlock) -> None:
        """End a block. Its arrays become writable again, unless another block holds them."""
        with RUNTIME.lock:
            self._index, locked = None, self._locked
            self._blocks.pop(block, None)
            for _, holders in locked.values():
                holders.discard(block)
            # A view can be writable only once its base is, so it may have to wait for that.
            while free := [i for i, (one, by) in locked.items() if not by and _make_writable(one)]:
                for key in free:
                    del locked[key]

    def holding(self, operand: Matrix, keeper: object) -> KeptArray | None:
        """Return the keeper's oldest array that holds the operand."""
        for kept in self._near(operand):
            if kept.keeper is keeper and kept.holds(operand):
                return kept
        return None

    def note_write(self, written: object) -> None:
        """Outdate every device's copy of what we have just written, through any view."""
        if self._blocks and isinstance(written, np.ndarray):
            for kept in self._near(written):
                kept.version += may_overlap(kept.rows, written)

    def after_fork(self) -> None:
        for block in list(self._blocks):
            if block.thread != threading.get_ident():
                self.leave(block)

    def before_exit(self) -> None:
        pass

    def _near(self, array: Matrix) -> list[KeptArray]:
        if not self._blocks:
            return []
        with RUNTIME.lock:
            if self._index is None:
                self._index = _ByAddress([one for block in self._blocks for one in block.arrays])
            return self._index.near(array)


def _stored_rows(arrays: Sequence[Matrix]) -> Iterator[Matrix]:
    """View each array of real numbers as the rows that store it, if those lie evenly apart."""
    for array in map(np.asarray, arrays):
        if array.dtype.kind in "biuf" and array.ndim >= 2 and array.size:
            shape, strides = array.shape, array.strides
            stored = array.transpose(np.lexsort((np.negative(strides), np.greater(shape, 1))))
            if _rows_are_even(stored):
                yield stored.reshape(-1, stored.shape[-1])


def _rows_are_even(stored: Matrix) -> bool:
    *outer, (width, step) = zip(stored.shape, stored.strides, strict=True)
    reach, is_even = width * stored.itemsize, step == stored.itemsize
    for number, (length, stride) in enumerate(axis for axis in outer[::-1] if axis[0] > 1):
        if number:
            is_even &= stride == reach
        else:
            is_even &= reach <= stride <= INT32_MAX and not stride % stored.itemsize
        reach = length * stride
    return bool(is_even)


def _with_whole_bases(array: Matrix) -> Iterator[Matrix]:
    """Yield the array, and those that it views whole. The rest of a larger one stays writable."""
    alias: object = array
    while isinstance(alias, np.ndarray) and alias.nbytes == array.nbytes:
        yield alias
        alias = alias.base


def _make_writable(array: Matrix) -> bool:
    """Set the flag if NumPy allows that, which it never does for some foreign memory."""
    with suppress(ValueError):
        array.flags.writeable = True
        return True
    return False


KEPT_BLOCKS = KeptBlocks()
