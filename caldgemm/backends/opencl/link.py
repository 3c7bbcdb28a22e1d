"""The seam between the engine and one device: every command that the engine can give it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np
import pyopencl as cl
from numpy.lib.stride_tricks import as_strided

from caldgemm.arrays import DOUBLE_BYTES, Matrix, row_pitch
from caldgemm.errors import CaldgemmError, DeviceError, OutOfDeviceMemoryError
from caldgemm.interfaces.kernel import Kernel, Panel, Product, RawPanel, Side, Target

Events = Sequence[cl.Event]
Memory = cl.Buffer | cl.Image

_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


def as_device_error(error: BaseException) -> BaseException:
    """OpenCL's errors as ours; any other error as it is."""
    if not isinstance(error, cl.Error) or isinstance(error, CaldgemmError):
        return error
    ours = (OutOfDeviceMemoryError if error.code in _OUT_OF_MEMORY else DeviceError)(str(error))
    ours.__cause__ = error
    return ours


def map_doubles(
    queue: cl.CommandQueue, buffer: cl.Buffer, flags: int, shape: tuple[int, ...]
) -> Matrix:
    enqueue_map: Any = cl.enqueue_map_buffer  # its stub forgets that it also returns an event
    array: Matrix = enqueue_map(queue, buffer, flags, 0, shape, np.float64)[0]
    return array


class Link:
    """Queues to one device, so that uploads, packing, kernels and downloads can overlap.

    No command blocks but `wait`, `mapped` and `drain`. Keep a copy's event until it is done:
    pyopencl waits for a dropped one while holding the GIL.
    """

    def __init__(
        self,
        target: Target,
        kernel: Kernel,
        lanes: int = 4,
        serial: bool = False,
        timed: bool = False,
    ) -> None:
        self.kernel = kernel
        self._context = target.context
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if timed else 0
        self._queues = [
            cl.CommandQueue(target.context, target.device, properties)
            for _ in range(1 if serial else 3 + lanes)
        ]
        roles = self._queues * 4 if serial else self._queues
        self._upload, self._pack, self._download, *self._lanes = roles

    def allocate(self, size_bytes: int, host_visible: bool = False) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if host_visible else 0)
        return cl.Buffer(self._context, flags, size_bytes)

    def commit(self, memories: Sequence[Memory]) -> None:
        """Drivers allocate at first use. Use the memory now, so that a shortage shows now."""
        for memory in memories:
            if isinstance(memory, cl.Buffer):
                cl.enqueue_fill_buffer(self._upload, memory, np.zeros(1), 0, DOUBLE_BYTES)
        self._upload.finish()

    def upload(
        self, source: Matrix, buffer: cl.Buffer, offset: int, pitch: int, wait_for: Events = ()
    ) -> cl.Event:
        """Copy a row-major window to `offset`, with rows `pitch` apart; both count elements."""
        span, where = _copy_arguments(source, offset, pitch, "dst_offset")
        event = cl.enqueue_copy(self._upload, buffer, span, wait_for=_unfailed(wait_for), **where)
        return _flushed(self._upload, event)

    def download(self, target: Matrix, buffer: cl.Buffer, offset: int, pitch: int) -> cl.Event:
        span, where = _copy_arguments(target, offset, pitch, "src_offset")
        event = cl.enqueue_copy(self._download, span, buffer, **where)
        # From here on the target may change, so any failure is left for `wait` to report.
        with suppress(cl.Error):
            self._download.flush()
        return event

    def pack(self, side: Side, raw: RawPanel, panel: Panel, wait_for: Events = ()) -> cl.Event:
        event = self.kernel.pack(self._pack, side, raw, panel, _unfailed(wait_for))
        return _flushed(self._pack, event)

    def multiply(self, lane: int, product: Product, wait_for: Events = ()) -> cl.Event:
        """Products in one lane run in order; lanes run side by side."""
        queue = self._lanes[lane % len(self._lanes)]
        return _flushed(queue, self.kernel.multiply(queue, product, _unfailed(wait_for)))

    @contextmanager
    def mapped(self, buffer: cl.Buffer, rows: int, pitch: int) -> Iterator[Matrix]:
        """A host-visible buffer as an array, for reading."""
        array = map_doubles(self._download, buffer, cl.map_flags.READ, (rows, pitch))
        try:
            yield array
        finally:
            cast(cl.MemoryMap, array.base).release(self._download).wait()

    def wait(self, events: Events) -> None:
        """Returns when all are complete, and raises if any ended in error."""
        for event in events:
            # Asking keeps the GIL, where waiting would give it up and queue for it again.
            if _checked_status(event) != cl.command_execution_status.COMPLETE:
                event.wait()
                _checked_status(event)

    def drain(self) -> None:
        """Wait for everything, even on a failed device."""
        for queue in self._queues:
            with suppress(cl.Error):
                queue.finish()

    def clock_offset(self) -> float:
        """What to add to a timed event's seconds to get `time.perf_counter`'s."""
        scratch, offsets = self.allocate(DOUBLE_BYTES), []
        for _ in range(3):
            event = self.upload(np.zeros((1, 1)), scratch, 0, 1)
            event.wait()
            offsets.append(time.perf_counter() - event.profile.end * 1e-9)
        return min(offsets)


def _checked_status(event: cl.Event) -> int:
    """Raises if its command has failed."""
    if (status := event.command_execution_status) < 0:
        raise DeviceError(f"a command ended with OpenCL status {status}")
    return status


def _unfailed(events: Events) -> Events:
    """PoCL never ends a command that is told to wait for one which has already failed."""
    for event in events:
        _checked_status(event)
    return events


def _flushed(queue: cl.CommandQueue, event: cl.Event) -> cl.Event:
    # Another queue may wait for this event, and only a flush promises that it will ever run.
    queue.flush()
    return event


def _copy_arguments(
    window: Matrix, offset: int, pitch: int, offset_name: str
) -> tuple[Matrix, dict[str, Any]]:
    rows, columns = window.shape
    host_pitch = row_pitch(window)
    # OpenCL does not check the host's side of a copy, so a mistake here would corrupt memory.
    if host_pitch is None:
        raise ValueError(f"strides {window.strides} of {window.dtype} need staging")
    if rows == 1 or host_pitch == pitch == columns:
        return window, {"is_blocking": False, offset_name: offset * DOUBLE_BYTES}
    span = as_strided(window, ((rows - 1) * host_pitch + columns,), (DOUBLE_BYTES,))
    return span, {
        "is_blocking": False,
        "buffer_origin": (offset % pitch * DOUBLE_BYTES, offset // pitch),
        "host_origin": (0, 0),
        "region": (columns * DOUBLE_BYTES, rows),
        "buffer_pitches": (pitch * DOUBLE_BYTES,),
        "host_pitches": (host_pitch * DOUBLE_BYTES,),
    }
