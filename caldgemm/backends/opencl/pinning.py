"""Pinned memory is page-locked, so a GPU's copy engines reach it at the link's full speed.

A pin lasts as long as anything refers to it. Drivers do not count pins, so no page is ever pinned
twice: whoever wants a range that is pinned already shares that pin.
"""

import logging
import mmap
import weakref
from collections.abc import Iterable

import numpy as np
import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES, Matrix, array_at, byte_span, round_up
from caldgemm.backends.opencl.link import host_memory_flags, map_doubles, raising_device_errors
from caldgemm.errors import DeviceError
from caldgemm.interfaces.device import Device
from caldgemm.system import topology
from caldgemm.system.lifecycle import RUNTIME, leak

_log = logging.getLogger(__name__)

# Aligning to huge pages lets the kernel use them from the first byte.
_HUGE_PAGE_BYTES = 2 << 20


class Pin:
    def __init__(self, span: tuple[int, int], device: Device, holder: object) -> None:
        self.low, self.high = span
        self.scope = _scope(device)
        self._holder = holder
        _pins.add(self)
        RUNTIME.register(self)

    def after_fork(self) -> None:
        leak(self._holder)

    def before_exit(self) -> None:
        pass


_pins: weakref.WeakSet[Pin] = weakref.WeakSet()


def pins_in_place(device: Device) -> bool:
    # NVIDIA's driver page-locks the array behind a USE_HOST_PTR buffer as soon as it is made.
    return device.platform == "nvidia"


def _scope(device: Device) -> tuple[int, int | None]:
    """Return whom the device's pins serve. ROCm knows a mapping only on the device that made it."""
    return device.platform_number, None if pins_in_place(device) else device.number


def pin_covering(array: Matrix, device: Device) -> Pin | None:
    """Return the one pin that holds the whole array. A copy across two runs at plain speed."""
    low, high = byte_span(array)
    with RUNTIME.lock:
        covering = (pin for pin in _pins if pin.low <= low and high <= pin.high)
        return next((pin for pin in covering if pin.scope == _scope(device)), None)


def pin_arrays(arrays: Iterable[Matrix], device: Device, context: cl.Context) -> list[Pin]:
    """Pin what can be pinned of these arrays, for as long as the result is kept."""
    held: list[Pin] = []
    owners = [array for array in arrays if array.size and not _is_file_backed(array)]
    with RUNTIME.lock:
        for low, high in _merged(map(byte_span, owners)):
            first, last = _pages(low, high)
            touching = [pin for pin in _pins if pin.low < last and first < pin.high]
            if touching:
                held += touching
                continue
            span = array_at(low, np.uint8, owners, shape=(high - low,))
            try:
                flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
                held.append(Pin((low, high), device, cl.Buffer(context, flags, hostbuf=span)))
            except cl.Error as error:
                _log.info("cannot pin %d bytes, so they will be staged: %s", high - low, error)
    return held


def pinned_doubles(count: int, device: Device, context: cl.Context, interleave: bool) -> Matrix:
    """Return a flat array that copies at full speed, or a plain one if none can be pinned."""
    if pins_in_place(device):
        memory = aligned_doubles(count, interleave)
        pins = pin_arrays([memory], device, context)
    else:
        try:
            memory = _mapped_doubles(count, device, context)
        except DeviceError as error:
            _log.info("cannot map %d doubles, so they will be staged: %s", count, error)
            return aligned_doubles(count, interleave)
        with RUNTIME.lock:
            pins = [Pin(byte_span(memory), device, memory)]
    return array_at(byte_span(memory)[0], np.float64, (pins, memory), shape=(count,))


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


@raising_device_errors
def _mapped_doubles(count: int, device: Device, context: cl.Context) -> Matrix:
    flags = cl.mem_flags.READ_WRITE | host_memory_flags(device.handle)
    buffer = cl.Buffer(context, flags, count * DOUBLE_BYTES)
    queue = cl.CommandQueue(context, device.handle)
    access = cl.map_flags.READ | cl.map_flags.WRITE
    return map_doubles(queue, buffer, access, (count,))


def _pages(low: int, high: int) -> tuple[int, int]:
    return low - low % mmap.PAGESIZE, round_up(high, mmap.PAGESIZE)


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the spans that share a page, such as blocks of one matrix."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if merged and low < _pages(*merged[-1])[1]:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return merged


def _is_file_backed(array: object) -> bool:
    """Tell whether the array maps a file, which the driver would accept without pinning it."""
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return isinstance(array, np.memmap) and array.filename is not None
