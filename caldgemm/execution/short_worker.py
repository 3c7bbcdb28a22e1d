"""A short product: a resident one with a download, on the calling thread.

The hand-offs between a device worker's threads would take as long as such a product. Here every
panel and tile has memory of its own, so all kernels are enqueued without a wait. Beta is 0, so
after a failure all of C can simply be computed again.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple, cast

from caldgemm.arrays import Matrix, ceil_div, cuts
from caldgemm.execution.device_state import RunResources
from caldgemm.execution.problem import Problem
from caldgemm.execution.tile_queue import TileQueue
from caldgemm.execution.watch import Recorder, Stage, Watch
from caldgemm.execution.windows import panel_window
from caldgemm.interfaces.device import Event
from caldgemm.interfaces.kernel import Side
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.on_device.blas import DeviceBlas
from caldgemm.on_device.multiplier import Sums
from caldgemm.planning.model import SHORT_RUN_SECONDS
from caldgemm.planning.panel_cache import steps
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Tile
from caldgemm.report import WorkerReport

# Staging copies this much at a time, while the link moves the last piece.
_PIECE_ELEMENTS = 1 << 20


class _Result(NamedTuple):
    tile: Tile
    sums: Sums
    events: list[Event]  # of the commands that its steps were first to need; the last ends it


class ShortWorker:
    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        resources: RunResources,
        queue: TileQueue,
        watch: Watch | None,
    ) -> None:
        self._problem, self._plan, self._queue = problem, plan, queue
        (self._load,), (self._device,) = queue.loads, plan.devices
        self._link, self._copiers = resources.link, resources.copiers
        self._recorder = Recorder(self._load.plan.name, watch)
        self._free_staging = resources.staging
        self._blas = DeviceBlas(
            resources.link, resources.kernel, resources.buffers, self._recorder.on_device
        )
        self._free_raw, self._free_c = iter(resources.buffers["raw"]), iter(resources.buffers["c"])
        self._panels: dict[tuple[Side, int, int], DeviceMatrix] = {}
        # Each piece's download, its place in C and the memory that it arrives in.
        self._arriving: dict[Tile, list[tuple[Event, Matrix, Matrix]]] = {}
        self._copy_seconds = 0.0
        self._bytes_up = self._bytes_down = self._bytes_staged = 0

    def run(self) -> None:
        failure, c, stages = None, self._problem.c, self._device.routes.stages
        try:
            if stages:
                self._copiers.stay_awake(SHORT_RUN_SECONDS)
            with self._copiers.paging_in(c) if self._problem.c_is_new else nullcontext():
                self._download(self._results())
            self._recorder.finish(self._link)
        except BaseException as error:
            self._link.drain()
            if not isinstance(failure := error, Exception):
                raise
        finally:
            if stages:
                self._copiers.stay_awake(0.0)
            self._queue.leave(self._load, failure)

    def report(self) -> WorkerReport:
        load = self._load
        return WorkerReport(
            name=load.plan.name,
            kind="opencl",
            backend=self._link.backend,
            kernel=self._device.kernel.name,
            tiles=load.done_tiles,
            flops=2 * load.done_area * self._plan.tiling.k,
            seconds=load.busy_seconds,
            threads=load.plan.threads,
            bytes_to_device=self._bytes_up,
            bytes_from_device=self._bytes_down,
            bytes_staged=self._bytes_staged,
            copy_seconds=self._copy_seconds,
            peak_device_bytes=self._device.peak_device_bytes,
            peak_host_bytes=load.plan.peak_host_bytes,
            peak_steps_in_flight=load.plan.tiles * self._plan.tiling.slices,
        )

    def _results(self) -> Iterator[_Result]:
        """Enqueue the uploads and the kernels, and yield each tile after its last one."""
        blas, slices = self._blas, self._plan.tiling.slices
        results: dict[Tile, _Result] = {}
        while batch := self._queue.claim(self._load):
            for tile, slice_index in steps(batch, slices):
                blas.tile = tile
                if not slice_index:
                    shape, lane = (tile.rows, tile.columns), len(results) % self._device.lanes
                    sums = blas.multiplier.sums(next(self._free_c), shape, lane)
                    results[tile] = _Result(tile, sums, [])
                _, sums, events = result = results[tile]
                b = self._panel("b", tile.column, result, slice_index)
                a = self._panel("a", tile.row, result, slice_index)
                beta = 1.0 if slice_index else 0.0
                events += blas.accumulate(self._problem.alpha, a, b.T, beta, sums).events
                if slice_index == slices - 1:
                    yield result

    def _panel(self, side: Side, index: int, user: _Result, slice_index: int) -> DeviceMatrix:
        """Return a panel as extent by depth, and upload it if this is its first use."""
        if (key := (side, index, slice_index)) not in self._panels:
            window, along_k = panel_window(self._problem, self._plan, side, user.tile, slice_index)
            raw = DeviceMatrix.in_rows(next(self._free_raw), window.shape)
            routes = self._device.routes
            is_direct = routes.direct_a if side == "a" else routes.direct_b
            for part, source, on_device in self._pieces(cast(Matrix, window), raw, is_direct):
                if not is_direct:
                    self._copy("stage", user.tile, source, part)
                user.events.append(self._blas.upload(source, on_device))
                self._bytes_up += source.nbytes
            self._panels[key] = raw if along_k else raw.T
        return self._panels[key]

    def _download(self, results: Iterator[_Result]) -> None:
        """Download each tile when it is done. NVIDIA holds kernels behind a download that waits."""
        link, arriving, is_direct = self._link, self._arriving, self._device.routes.direct_c
        computing: deque[_Result] = deque()
        try:
            for result in results:
                computing.append(result)
                while computing and link.is_complete(computing[0].events[-1]):
                    self._start_download(computing.popleft())
            for result in computing:
                while arriving and not (is_direct or link.is_complete(result.events[-1])):
                    self._finish_download()
                self._start_download(result)
            while arriving:
                self._finish_download()
        finally:
            if arriving or self._queue.cancelled:
                link.drain()
            for tile in arriving:
                self._queue.end_write(self._load, tile, done=False)

    def _start_download(self, result: _Result) -> None:
        tile, sums, events = result
        self._link.wait(events)
        if self._queue.begin_write(tile):
            window, pieces = self._problem.c[tile.block], self._arriving.setdefault(tile, [])
            for part, target, source in self._pieces(window, sums, self._device.routes.direct_c):
                pieces.append((event := self._link.download(target, source), part, target))
                self._recorder.on_device("download", tile, event, target.nbytes)
                self._bytes_down += target.nbytes

    def _finish_download(self) -> None:
        tile, pieces = next(iter(self._arriving.items()))
        for event, part, target in pieces:
            self._link.wait([event])
            if not self._device.routes.direct_c:
                self._copy("merge", tile, part, target)
        del self._arriving[tile]
        self._queue.end_write(self._load, tile, done=True)

    def _pieces(
        self, window: Matrix, on_device: DeviceMatrix, is_direct: bool
    ) -> list[tuple[Matrix, Matrix, DeviceMatrix]]:
        """Return each piece of a window, the memory that the link copies, and its place there."""
        if is_direct:
            return [(window, window, on_device)]
        staged = self._free_staging[: window.size].reshape(window.shape)
        self._free_staging = self._free_staging[window.size :]
        height = ceil_div(len(window), ceil_div(window.size, _PIECE_ELEMENTS))
        return [(window[rows], staged[rows], on_device[rows]) for rows in cuts(len(window), height)]

    def _copy(self, stage: Stage, tile: Tile, target: Matrix, source: Matrix) -> None:
        start = time.perf_counter()
        self._copy_seconds += self._copiers.merge(target, source, 0.0).thread_seconds
        self._bytes_staged += target.nbytes
        self._recorder.on_host(stage, tile, start, target.nbytes)
