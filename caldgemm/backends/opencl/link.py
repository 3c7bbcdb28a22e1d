"""The Link protocol on OpenCL's in-order queues."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, ParamSpec, TypeVar, cast

import numpy as np
import pyopencl as cl
from numpy.lib.stride_tricks import as_strided

from caldgemm.arrays import DOUBLE_BYTES, Matrix, row_pitch
from caldgemm.errors import DeviceError, OutOfDeviceMemoryError, OutOfResourcesError
from caldgemm.interfaces.device import MAX_LANES
from caldgemm.interfaces.emulation import AnyKernel, Certificate, EmulatingKernel, RegionedMemory
from caldgemm.interfaces.kernel import Kernel, Panel, Product, RawPanel, Side, Target
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.report import Backend

Events = Sequence[cl.Event]
Memory = cl.Buffer | cl.Image | RegionedMemory
P = ParamSpec("P")
T = TypeVar("T")

_SHORTAGES: dict[int, type[DeviceError]] = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE: OutOfDeviceMemoryError,
    cl.status_code.OUT_OF_HOST_MEMORY: OutOfDeviceMemoryError,
    cl.status_code.OUT_OF_RESOURCES: OutOfResourcesError,
}
_FORCE_HOST_MEMORY_INTEL = 1 << 20


def host_memory_flags(device: cl.Device) -> int:
    """Return the flags of a buffer in host memory. A discrete Intel GPU must be told twice."""
    can_force = "cl_intel_mem_force_host_memory" in device.extensions
    return cl.mem_flags.ALLOC_HOST_PTR | (_FORCE_HOST_MEMORY_INTEL if can_force else 0)


def raising_device_errors(function: Callable[P, T]) -> Callable[P, T]:
    """Make the function raise OpenCL's errors as ours."""

    @functools.wraps(function)
    def translated(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        except cl.Error as error:
            raise _SHORTAGES.get(error.code, DeviceError)(str(error)) from error

    return translated


@raising_device_errors
def map_doubles(
    queue: cl.CommandQueue, buffer: cl.Buffer, flags: int, shape: tuple[int, ...]
) -> Matrix:
    enqueue_map: Any = cl.enqueue_map_buffer  # its stub forgets that it also returns an event
    array: Matrix = enqueue_map(queue, buffer, flags, 0, shape, np.float64)[0]
    return array


class OpenCLLink:
    """A Link. Keep a copy's event: pyopencl waits for a dropped one, holding the GIL."""

    backend: ClassVar[Backend] = "opencl"

    @raising_device_errors
    def __init__(self, target: Target, serial: bool = False, timed: bool = False) -> None:
        self._context, self._timed = target.context, timed
        self._host_flags = host_memory_flags(target.device)
        self._beginnings: dict[cl.Event, cl.Event] = {}
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if timed else 0
        self._queues = [
            cl.CommandQueue(target.context, target.device, properties)
            for _ in range(1 if serial else 3 + MAX_LANES)
        ]
        roles = self._queues * 4 if serial else self._queues
        self._upload, self._pack, self._download, *self._lanes = roles

    @raising_device_errors
    def allocate(self, size_bytes: int, host_visible: bool = False) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | (self._host_flags if host_visible else 0)
        return cl.Buffer(self._context, flags, size_bytes)

    @raising_device_errors
    def allocate_panel(self, kernel: AnyKernel, side: Side, extent: int, depth: int) -> Memory:
        return kernel.allocate_panel(side, extent, depth)

    @raising_device_errors
    def commit(self, buffers: Sequence[Memory]) -> None:
        for memory in buffers:
            buffer = memory.buffer if isinstance(memory, RegionedMemory) else memory
            if isinstance(buffer, cl.Buffer):
                cl.enqueue_fill_buffer(self._upload, buffer, np.zeros(1), 0, DOUBLE_BYTES)
        self._upload.finish()

    @raising_device_errors
    def upload(self, source: Matrix, target: DeviceMatrix, wait_for: Events = ()) -> cl.Event:
        (span, where), queue = _copy_arguments(source, target, "dst_offset"), self._upload
        event = cl.enqueue_copy(queue, target.buffer, span, wait_for=_unfailed(wait_for), **where)
        return _flushed(queue, event)

    @raising_device_errors
    def copy(self, source: DeviceMatrix, target: DeviceMatrix, wait_for: Events = ()) -> cl.Event:
        rows, columns = source.shape
        where: dict[str, Any] = {"region": (columns * DOUBLE_BYTES, rows)}
        where["src_origin"], where["src_pitches"] = _origin_and_pitches(source)
        where["dst_origin"], where["dst_pitches"] = _origin_and_pitches(target)
        buffers = target.buffer, source.buffer
        event = cl.enqueue_copy(self._upload, *buffers, wait_for=_unfailed(wait_for), **where)
        return _flushed(self._upload, event)

    @raising_device_errors
    def download(self, target: Matrix, source: DeviceMatrix) -> cl.Event:
        span, where = _copy_arguments(target, source, "src_offset")
        event = cl.enqueue_copy(self._download, span, source.buffer, **where)
        # From here on the target may change, so any failure is left for `wait` to report.
        with suppress(cl.Error):
            self._download.flush()
        return event

    @raising_device_errors
    def pack(
        self, kernel: AnyKernel, side: Side, raw: RawPanel, panel: Panel, wait_for: Events = ()
    ) -> cl.Event:
        return _flushed(self._pack, kernel.pack(self._pack, side, raw, panel, _unfailed(wait_for)))

    @raising_device_errors
    def multiply(
        self, kernel: Kernel, lane: int, product: Product, wait_for: Events = ()
    ) -> cl.Event:
        queue = self._lanes[lane % len(self._lanes)]
        return _flushed(queue, kernel.multiply(queue, product, _unfailed(wait_for)))

    @raising_device_errors
    def certify(self, kernel: EmulatingKernel, a: Panel, b: Panel) -> Certificate:
        certificate = kernel.certify(self._pack, a, b)
        self._pack.flush()
        return certificate

    @raising_device_errors
    def multiply_certified(
        self,
        kernel: EmulatingKernel,
        product: Product,
        certificate: Certificate,
        scratch: cl.Buffer,
        wait_for: Events = (),
    ) -> cl.Event:
        queue, wait_for = self._lanes[0], _unfailed(wait_for)
        # The step's event times only its last command, and NVIDIA does not time a marker.
        begun = self._timed and cl.enqueue_fill_buffer(queue, scratch, np.zeros(1), 0, 8, wait_for)
        event = kernel.multiply_certified(queue, product, certificate, scratch, wait_for)
        if begun:
            self._beginnings[event] = begun
        return _flushed(queue, event)

    @raising_device_errors
    def launch(
        self, function: Any, size: tuple[int, ...], group: tuple[int, ...], arguments: Sequence[Any]
    ) -> cl.Event:
        return _flushed(self._lanes[0], function(self._lanes[0], size, group, *arguments))

    @raising_device_errors
    def is_complete(self, event: cl.Event) -> bool:
        return _checked_status(event) == cl.command_execution_status.COMPLETE

    @contextmanager
    def mapped(self, matrix: DeviceMatrix) -> Iterator[Matrix]:
        rows, columns = matrix.shape
        array = map_doubles(self._download, matrix.buffer, cl.map_flags.READ, (rows, matrix.pitch))
        try:
            yield array[:, :columns]
        finally:
            self._unmap(array)

    @raising_device_errors
    def wait(self, events: Events) -> None:
        for event in events:
            # A status query keeps the GIL, where a wait would release it and queue for it again.
            if not self.is_complete(event):
                event.wait()
                _checked_status(event)

    def drain(self) -> None:
        for queue in self._queues:
            with suppress(cl.Error):
                queue.finish()

    @raising_device_errors
    def times(self, events: Events) -> list[tuple[float, float]]:
        scratch, offsets = DeviceMatrix.in_rows(self.allocate(DOUBLE_BYTES), (1, 1)), []
        for _ in range(3):  # the quickest of a few tiny copies gives the clocks' offset
            event = self.upload(np.zeros((1, 1)), scratch)
            event.wait()
            offsets.append(time.perf_counter() - event.profile.end * 1e-9)
        offset, beginnings, self._beginnings = min(offsets), self._beginnings, {}
        spans = ((beginnings.get(one, one).profile.start, one.profile.end) for one in events)
        return [(offset + 1e-9 * start, offset + 1e-9 * end) for start, end in spans]

    @raising_device_errors
    def _unmap(self, array: Matrix) -> None:
        cast(cl.MemoryMap, array.base).release(self._download).wait()


def _checked_status(event: cl.Event) -> int:
    """Return the event's status, or raise if its command has failed."""
    if (status := event.command_execution_status) < 0:
        raise DeviceError(f"a command ended with OpenCL status {status}")
    return status


def _unfailed(events: Events) -> Events:
    """Return the events, or raise if one has failed: PoCL would wait for that one for ever."""
    for event in events:
        _checked_status(event)
    return events


def _flushed(queue: cl.CommandQueue, event: cl.Event) -> cl.Event:
    # Another queue may wait for this event, and only a flush promises that it will ever run.
    queue.flush()
    return event


def _origin_and_pitches(window: DeviceMatrix) -> tuple[tuple[int, int], tuple[int]]:
    row, column = divmod(window.offset, pitch := window.strides[0])
    return (column * DOUBLE_BYTES, row), (pitch * DOUBLE_BYTES,)


def _copy_arguments(
    window: Matrix, on_device: DeviceMatrix, offset_name: str
) -> tuple[Matrix, dict[str, Any]]:
    rows, columns = window.shape
    host_pitch = row_pitch(window)
    # OpenCL does not check the host's side of a copy, so a mistake here would corrupt memory.
    if host_pitch is None:
        raise ValueError(f"strides {window.strides} of {window.dtype} need staging")
    if rows == 1 or host_pitch == on_device.strides[0] == columns:
        return window, {"is_blocking": False, offset_name: on_device.offset * DOUBLE_BYTES}
    span = as_strided(window, ((rows - 1) * host_pitch + columns,), (DOUBLE_BYTES,))
    origin, pitches = _origin_and_pitches(on_device)
    return span, {
        "is_blocking": False,
        "buffer_origin": origin,
        "host_origin": (0, 0),
        "region": (columns * DOUBLE_BYTES, rows),
        "buffer_pitches": pitches,
        "host_pitches": (host_pitch * DOUBLE_BYTES,),
    }
