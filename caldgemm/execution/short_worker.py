"""A short product: a resident one with a download, on the calling thread.

The hand-offs between a device worker's threads would take as long as such a product. Here every
panel and tile has memory of its own, so all kernels are enqueued without a wait. Beta is 0, so
after a failure all of C can simply be computed again.
"""

import time
from contextlib import nullcontext
from typing import cast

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
from caldgemm.on_device.multiplier import Step
from caldgemm.planning.model import SHORT_RUN_SECONDS
from caldgemm.planning.panel_cache import steps
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Tile
from caldgemm.report import WorkerReport

# Staging copies this much at a time, while the link moves the last piece.
_PIECE_ELEMENTS = 1 << 20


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
        self._uploads: list[Event] = []
        self._copy_seconds = 0.0
        self._bytes_up = self._bytes_down = self._bytes_staged = 0

    def run(self) -> None:
        failure, c, stages = None, self._problem.c, self._device.routes.stages
        try:
            if stages:
                self._copiers.stay_awake(SHORT_RUN_SECONDS)
            with self._copiers.paging_in(c) if self._problem.c_is_new else nullcontext():
                self._download(self._multiply())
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

    def _multiply(self) -> dict[Tile, list[Step]]:
        """Enqueue every upload and kernel, and return each tile's steps."""
        blas, lanes = self._blas, self._device.lanes
        launched: dict[Tile, list[Step]] = {}
        while batch := self._queue.claim(self._load):
            for tile, slice_index in steps(batch, self._plan.tiling.slices):
                blas.tile = tile
                b = self._panel("b", tile.column, tile, slice_index)
                a = self._panel("a", tile.row, tile, slice_index)
                if earlier := launched.setdefault(tile, []):
                    beta, sums = 1.0, earlier[0].c
                else:
                    shape, lane = (tile.rows, tile.columns), (len(launched) - 1) % lanes
                    beta, sums = 0.0, blas.multiplier.sums(next(self._free_c), shape, lane)
                earlier.append(blas.accumulate(self._problem.alpha, a, b.T, beta, sums))
        return launched

    def _panel(self, side: Side, index: int, tile: Tile, slice_index: int) -> DeviceMatrix:
        """Return a panel as extent by depth, and upload it if this is its first use."""
        if (key := (side, index, slice_index)) not in self._panels:
            window, along_k = panel_window(self._problem, self._plan, side, tile, slice_index)
            raw = DeviceMatrix.in_rows(next(self._free_raw), window.shape)
            routes = self._device.routes
            is_direct = routes.direct_a if side == "a" else routes.direct_b
            for part, source, on_device in self._pieces(cast(Matrix, window), raw, is_direct):
                if not is_direct:
                    self._copy("stage", tile, source, part)
                self._uploads.append(self._blas.upload(source, on_device))
                self._bytes_up += source.nbytes
            self._panels[key] = raw if along_k else raw.T
        return self._panels[key]

    def _download(self, launched: dict[Tile, list[Step]]) -> None:
        """Download each tile when it is done. NVIDIA holds kernels behind a download that waits."""
        link, queue, is_direct = self._link, self._queue, self._device.routes.direct_c
        arriving: dict[Tile, list[tuple[Event, Matrix, Matrix]]] = {}
        try:
            for tile, own_steps in launched.items():
                link.wait([event for step in own_steps for event in step.events])
                if not queue.begin_write(tile):
                    break
                window, arriving[tile] = self._problem.c[tile.block], []
                for part, target, sums in self._pieces(window, own_steps[0].c, is_direct):
                    arriving[tile].append((event := link.download(target, sums), part, target))
                    self._recorder.on_device("download", tile, event, target.nbytes)
                    self._bytes_down += target.nbytes
            link.wait(self._uploads)
            for tile, pieces in list(arriving.items()):
                for event, part, target in pieces:
                    link.wait([event])
                    if not is_direct:
                        self._copy("merge", tile, part, target)
                del arriving[tile]
                queue.end_write(self._load, tile, done=True)
        finally:
            if arriving or queue.cancelled:
                link.drain()
            for tile in arriving:
                queue.end_write(self._load, tile, done=False)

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
