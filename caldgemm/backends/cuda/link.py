"""The Link protocol on CUDA's streams."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar

import numpy as np
from cuda.bindings import driver as cu

from caldgemm.arrays import DOUBLE_BYTES, Matrix, array_at, row_pitch
from caldgemm.backends.cuda.driver import Event, Stream, call, in_context
from caldgemm.backends.cuda.memory import Buffer, Memory
from caldgemm.errors import DeviceError
from caldgemm.interfaces.device import MAX_LANES, Events
from caldgemm.interfaces.emulation import AnyKernel, Certificate, EmulatingKernel
from caldgemm.interfaces.kernel import Panel, Product, RawPanel, Side
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.report import Backend


class CudaLink:
    """A Link. A copy of memory that is not pinned may block, as it does in OpenCL."""

    backend: ClassVar[Backend] = "cuda"

    def __init__(self, memory: Memory, serial: bool = False, timed: bool = False) -> None:
        self.primary, self._memory = memory.primary, memory
        self._streams = self._new_streams(1 if serial else 3 + MAX_LANES, timed)
        roles = self._streams * 4 if serial else self._streams
        self._upload, self._pack, self._download, *self._lanes = roles

    def allocate(self, size_bytes: int, host_visible: bool = False) -> Buffer:
        return self._memory.allocate(size_bytes, host_visible)

    def allocate_panel(self, kernel: AnyKernel, side: Side, extent: int, depth: int) -> Any:
        return kernel.allocate_panel(side, extent, depth)

    def commit(self, buffers: Sequence[Any]) -> None:
        """CUDA has allocated them already."""

    def upload(self, source: Matrix, target: DeviceMatrix, wait_for: Events = ()) -> Event:
        ends = *_on_device(target), *_on_host(source)
        return self._copy(self._upload, ends, source.shape, wait_for, keeps=source)

    def copy(self, source: DeviceMatrix, target: DeviceMatrix, wait_for: Events = ()) -> Event:
        ends = *_on_device(target), *_on_device(source)
        return self._copy(self._upload, ends, source.shape, wait_for)

    @in_context
    def download(self, target: Matrix, source: DeviceMatrix) -> Event:
        ends = *_on_host(target), *_on_device(source)
        self._download.raise_if_failed()
        event = self._download.new_event()
        try:
            self._copy(self._download, ends, target.shape, (), target, event)
        except DeviceError as error:
            event.failure = str(error)  # the target may have changed, so `wait` reports this
        return event

    def pack(
        self, kernel: AnyKernel, side: Side, raw: RawPanel, panel: Panel, wait_for: Events = ()
    ) -> Event:
        stream: Any = self._pack
        return self._enqueue(stream, partial(kernel.pack, stream, side, raw, panel, ()), wait_for)

    def multiply(self, kernel: Any, lane: int, product: Product, wait_for: Events = ()) -> Event:
        stream = self._lanes[lane % len(self._lanes)]
        return self._enqueue(stream, partial(kernel.multiply, stream, product, ()), wait_for)

    @in_context
    def certify(self, kernel: EmulatingKernel, a: Panel, b: Panel) -> Certificate:
        return kernel.certify(self._pack, a, b)

    def multiply_certified(
        self,
        kernel: EmulatingKernel,
        product: Product,
        certificate: Certificate,
        scratch: Buffer,
        wait_for: Events = (),
    ) -> Event:
        stream = self._lanes[0]
        step = partial(kernel.multiply_certified, stream, product, certificate, scratch, ())
        return self._enqueue(stream, step, wait_for)

    def launch(
        self, function: Any, size: tuple[int, ...], group: tuple[int, ...], arguments: Sequence[Any]
    ) -> Event:
        stream = self._lanes[0]
        return self._enqueue(stream, partial(function, stream, size, group, *arguments), ())

    def is_complete(self, event: Event) -> bool:
        return event.query()

    @contextmanager
    def mapped(self, matrix: DeviceMatrix) -> Iterator[Matrix]:
        buffer, (rows, columns) = matrix.buffer, matrix.shape
        yield array_at(buffer.address, np.float64, buffer, shape=(rows, matrix.pitch))[:, :columns]

    @in_context
    def wait(self, events: Events) -> None:
        for event in events:
            event.wait()

    def drain(self) -> None:
        for stream in self._streams:
            with suppress(DeviceError):
                stream.finish()

    @in_context
    def times(self, events: Events) -> list[tuple[float, float]]:
        def mark() -> tuple[Event, float]:
            (event := self._upload.record()).wait()
            return event, time.perf_counter()

        def seconds(first: Any, last: Event) -> float:
            return float(1e-3 * call(cu.cuEventElapsedTime, first.handle, last.handle))

        # The quickest of a few marks ties the device's clock to the host's.
        marks = [mark() for _ in range(3)]
        origin = marks[0][0]
        then = min(now - seconds(origin, event) for event, now in marks)
        return [(then - seconds(one.start, origin), then - seconds(one, origin)) for one in events]

    @in_context
    def _new_streams(self, count: int, timed: bool) -> list[Stream]:
        # The second one packs. Its short kernels go first, since the next product waits for them.
        return [Stream(self.primary, timed, urgent=number == 1) for number in range(count)]

    @in_context
    def _enqueue(self, stream: Stream, command: Callable[[], Any], wait_for: Events) -> Event:
        with stream.lock:
            stream.wait_for(wait_for)
            start = stream.record() if stream.is_timed else None
            event: Event = command()
        event.start = start
        return event

    def _copy(
        self,
        stream: Stream,
        ends: tuple[int, int, int, int],
        shape: tuple[int, ...],
        wait_for: Events,
        keeps: object = None,
        event: Event | None = None,
    ) -> Event:
        def command() -> Event:
            stream.copy(*ends, shape[0], shape[1] * DOUBLE_BYTES)
            return stream.record(event)

        copied = self._enqueue(stream, command, wait_for)
        copied.keeps = keeps
        return copied


def _on_host(window: Matrix) -> tuple[int, int]:
    """Return a window's address, and its pitch in bytes."""
    if (pitch := row_pitch(window)) is None:
        raise ValueError(f"strides {window.strides} of {window.dtype} need staging")
    return window.ctypes.data, pitch * DOUBLE_BYTES


def _on_device(window: DeviceMatrix) -> tuple[int, int]:
    """Do likewise for a window of a buffer. CUDA would copy on into the next buffer."""
    (rows, columns), buffer, pitch = window.shape, window.buffer, window.strides[0]
    if (window.offset + (rows - 1) * pitch + columns) * DOUBLE_BYTES > buffer.size:
        raise DeviceError(f"a copy of {window} leaves its buffer of {buffer.size} bytes")
    return buffer.address + window.offset * DOUBLE_BYTES, pitch * DOUBLE_BYTES
