"""Pinned (page-locked) memory, which a GPU's copy engines reach at the link's full speed.

A pin lasts as long as anything refers to it. Drivers do not count pins, so none gets a page twice:
whoever wants a range that is pinned already shares that pin. A driver knows only its own locks, so
a second one locks a pin's pages when it first needs them.
"""

import logging
import mmap
import weakref
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, Matrix, array_at, byte_span, round_up
from caldgemm.errors import DeviceError
from caldgemm.system import topology
from caldgemm.system.lifecycle import RUNTIME, leak

_log = logging.getLogger(__name__)

# A scope names the devices that one lock serves.
Scope = Hashable
# Locks an array's pages for as long as its result is kept, or raises DeviceError.
Lock = Callable[[Matrix], object]

# Aligning to huge pages lets the kernel use them from the first byte.
_HUGE_PAGE_BYTES = 2 << 20


class Pin:
    def __init__(self, memory: Matrix, locks: dict[Scope, object]) -> None:
        self.low, self.high = byte_span(memory)
        self._locks, self._memory = locks, memory  # a lock is None if the driver refused it
        _pins.add(self)
        RUNTIME.register(self)

    def serves(self, scope: Scope, lock: Lock | None) -> bool:
        if scope not in self._locks and lock is not None:
            self._locks[scope] = _try_to_lock(self._memory, lock)
        return self._locks.get(scope) is not None

    def after_fork(self) -> None:
        leak(self._locks)

    def before_exit(self) -> None:
        pass


_pins: weakref.WeakSet[Pin] = weakref.WeakSet()


def pin_covering(array: Matrix, scope: Scope, lock: Lock | None = None) -> Pin | None:
    """Return the one pin that holds the whole array. No direct copy may cross from pin to pin."""
    low, high = byte_span(array)
    with RUNTIME.lock:
        for pin in list(_pins):
            if pin.low <= low and high <= pin.high and pin.serves(scope, lock):
                return pin
    return None


def pin_arrays(arrays: Iterable[Matrix], scope: Scope, lock: Lock) -> list[Pin]:
    """Pin what can be pinned of these arrays, for as long as the result is kept."""
    held: list[Pin] = []
    owners = [array for array in arrays if array.size and not _is_file_backed(array)]
    with RUNTIME.lock:
        for low, high in _merged(map(byte_span, owners)):
            first, last = _pages(low, high)
            touching = [pin for pin in _pins if pin.low < last and first < pin.high]
            memory = array_at(low, np.uint8, owners, shape=(high - low,))
            if touching:
                held += touching
            elif (locked := _try_to_lock(memory, lock)) is not None:
                held.append(Pin(memory, {scope: locked}))
    return held


def locked_doubles(count: int, interleave: bool, scope: Scope, lock: Lock) -> Matrix:
    """Return a flat array that is pinned in place, or a plain one if it cannot be."""
    memory = aligned_doubles(count, interleave)
    return holding(memory, pin_arrays([memory], scope, lock))


def holding(memory: Matrix, pins: list[Pin]) -> Matrix:
    """Return a view of a flat array that keeps these pins, as do the views of it."""
    return array_at(byte_span(memory)[0], np.float64, (pins, memory), shape=memory.shape)


def aligned_doubles(count: int, interleave: bool) -> Matrix:
    """Return a flat array that shares no page with any other."""
    size = count * DOUBLE_BYTES
    alignment = _HUGE_PAGE_BYTES if size >= 8 * _HUGE_PAGE_BYTES else mmap.PAGESIZE
    block = np.empty(round_up(size, mmap.PAGESIZE) + alignment, np.uint8)
    skip = -byte_span(block)[0] % alignment
    memory = block[skip : skip + size].view(np.float64)
    if interleave and not topology.interleave(memory):
        _log.info("this system does not interleave memory")
    return memory


def _try_to_lock(memory: Matrix, lock: Lock) -> object | None:
    try:
        return lock(memory)
    except DeviceError as error:
        _log.info("cannot pin %d bytes, so they will be staged: %s", memory.nbytes, error)
        return None


def _pages(low: int, high: int) -> tuple[int, int]:
    return low - low % mmap.PAGESIZE, round_up(high, mmap.PAGESIZE)


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the spans that share a page or meet at its edge, such as blocks of one matrix."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if merged and low <= _pages(*merged[-1])[1]:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return merged


def _is_file_backed(array: object) -> bool:
    """Tell whether the array maps a file, which the driver would accept without pinning it."""
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return isinstance(array, np.memmap) and array.filename is not None
