"""A run whose matrices stay on one device. A solver's block columns go up and come down.

The feeder thread gives every command. The movers stage all transfers beside it.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter

import numpy as np

from caldgemm.arrays import Matrix, Triangle, cuts, runs_along_rows
from caldgemm.cpu.views import Destination
from caldgemm.execution.device_state import DeviceState, RunResources
from caldgemm.execution.transfers import Transfers, Upload, Writeback
from caldgemm.execution.watch import Recorder, Watch
from caldgemm.interfaces.device import Buffer, Events
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.on_device.window_blas import WindowBlas
from caldgemm.planning.resident import ResidentPlan
from caldgemm.planning.solvers import pitch_for
from caldgemm.planning.tiling import Tile
from caldgemm.report import WorkerReport
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.locks import SignalSafeLock

# A download of this many columns has long runs for the host to write, in either order of storage.
_DOWNLOAD_COLUMNS = 2048


class ResidentRun:
    def __init__(
        self,
        plan: ResidentPlan,
        resources: RunResources,
        state: DeviceState,
        watch: Watch | None,
    ) -> None:
        self.plan, self.link, self._copiers = plan, resources.link, resources.copiers
        self.buffers: list[Buffer] = list(resources.buffers.get("matrix", ()))
        self.device, kernels = state.device, state.in_place_kernels()
        self._retirer, self._progress = resources.retirer, watch and watch.progress
        self._recorder = Recorder(plan.device.name, watch)
        self._transfers = Transfers(resources, self._recorder, lambda: self.cancelled)
        products = resources.kernel, resources.buffers, self._recorder.on_device
        self.blas = WindowBlas(self.link, *products, kernels, plan, self._on_progress)
        self.blas.tile = Tile(0, 0, 0, 0, 0, 0)
        self.cancelled = False
        self._uploads: deque[Upload] = deque()
        self._lock = SignalSafeLock()  # keeps a write from beginning after a cancellation
        self._writing: set[int] = set()
        self._failure: BaseException | None = None  # of a download
        self._at_end, self._seconds = ExitStack(), 0.0

    def run(self, job: Callable[["ResidentRun"], None]) -> None:
        """On the feeder thread, do a job. Nothing of it is under way afterwards."""
        start = perf_counter()
        try:
            job(self)
            self.flush()
            self._recorder.finish(self.link)
        finally:
            self.cancel()
            for upload in self._uploads:
                if upload.staging is not None:
                    upload.staging.ended.wait()
            RUNTIME.wait_until(lambda: not self._writing)
            self.link.drain()
            self._at_end.close()
            self.blas.release()
            self.buffers.clear()
            self._uploads.clear()
            self._failure = None  # whose traceback leads back here
            self._seconds = perf_counter() - start

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True

    def stop(self) -> None:
        """Cancel, and wait until nothing writes to the caller's memory."""
        self.cancel()
        RUNTIME.wait_until(lambda: not self._writing)

    def report(self) -> WorkerReport:
        plan, transfers = self.plan, self._transfers
        return WorkerReport(
            name=plan.device.name,
            kind="opencl",
            backend=self.link.backend,
            kernel=plan.kernel.name,
            tiles=self.blas.steps,
            flops=self.blas.flops,
            emulated_flops=min(self.blas.emulated_flops, self.blas.flops),
            seconds=self._seconds,
            threads=plan.copy_threads,
            bytes_to_device=transfers.bytes_up,
            bytes_from_device=transfers.bytes_down,
            bytes_staged=transfers.bytes_staged_up + transfers.bytes_staged_down,
            copy_seconds=transfers.copy_seconds,
            peak_device_bytes=plan.peak_device_bytes,
            peak_host_bytes=plan.staging_chunks * plan.staging_chunk_bytes,
        )

    def notes(self) -> list[str]:
        name = self.plan.device.name
        return [f"part of it ran natively on {name}, since {why}" for why in self.blas.rejections]

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Have `stop` wait for a block in which the feeder writes to the caller's memory."""
        try:
            self._begin_write(self)
            yield
        finally:
            self._writing.discard(id(self))

    def upload(self, source: Matrix, target: DeviceMatrix, after: Events = ()) -> Upload:
        self._uploads.append(self._transfers.upload(_tile(target), source, target, False, after))
        return self._uploads[-1]

    def download(self, target: Matrix, source: DeviceMatrix, triangle: Triangle | None) -> None:
        """Copy a window, or a triangle of it, to the host once the commands so far have ended."""
        height, width = target.shape
        for columns in cuts(width, _DOWNLOAD_COLUMNS):
            # Rows that lie wholly above a lower triangle stay on the device.
            top = min(height, max(0, columns.start - triangle.diagonal)) if triangle else 0
            rows = slice(top, height)
            if (part := source[rows, columns]).size:
                sink = Destination(target, triangle)[rows, columns]
                writeback = Writeback(_tile(part), sink, part, 0.0, self._written)
                writeback.is_transposed = not runs_along_rows(target)
                self._begin_write(writeback)
                self._retirer.start([partial(self._write, writeback, self.blas.last)])

    def page_in(self, array: Matrix) -> None:
        """Fault in a new result's pages while the device works."""
        self._at_end.enter_context(self._copiers.paging_in(array))

    def read(self, source: DeviceMatrix) -> Matrix:
        """Return a small row-major window, as the commands so far leave it."""
        self.blas.finish()
        self.link.wait([self.link.download(values := np.empty(source.shape), source)])
        return values

    def write(self, values: Matrix, target: DeviceMatrix) -> None:
        self.blas.finish()
        self.link.wait([self.link.upload(np.ascontiguousarray(values, np.float64), target)])

    def flush(self) -> None:
        """Wait for every command and transfer so far."""
        self.blas.finish()
        while self._uploads:
            self._uploads[0].wait(self.link)
            self._uploads.popleft()
        RUNTIME.wait_until(lambda: not self._writing)
        self._on_progress(0)

    def strips(self, windows: Sequence[Matrix]) -> Iterator[DeviceMatrix]:
        """Yield each window on the device. The next one goes up while the caller works on it."""

        def start(number: int) -> tuple[DeviceMatrix, Upload]:
            window, buffer = windows[number], self.buffers[-1 - number % 2]
            strip = DeviceMatrix.in_rows(buffer, window.shape, pitch_for(window.shape[1]))
            return strip, self.upload(window, strip, after=self.blas.last)

        coming = start(0)
        for number in range(1, len(windows) + 1):
            strip, upload = coming
            if number < len(windows):
                coming = start(number)
            upload.wait(self.link)
            yield strip

    def _begin_write(self, writer: object) -> None:
        with self._lock:
            self._on_progress(0)
            self._writing.add(id(writer))

    def _write(self, writeback: Writeback, after: Events) -> None:
        try:
            self.link.wait(after)
            self._transfers.download_and_merge(writeback)
        except BaseException as error:
            self._written(writeback, error)

    def _written(self, writeback: Writeback, error: BaseException | None) -> None:
        self._failure = self._failure or error
        self._writing.discard(id(writeback))

    def _on_progress(self, flops: int) -> None:
        if self.cancelled:
            raise InterruptedError
        if self._failure is not None:
            raise self._failure
        if flops and self._progress:
            self._progress(flops)


def _tile(window: DeviceMatrix) -> Tile:
    return Tile(0, 0, *divmod(window.offset, window.strides[0]), *window.shape)
