"""A short run takes a small plan through a device on the calling thread.

The hand-offs between a device worker's threads would take as long as such a product. Here every
panel and tile has memory of its own, so all kernels are enqueued without a wait. Beta is 0, so
after a failure all of C can simply be computed again.
"""

from contextlib import nullcontext
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple, cast

from caldgemm.arrays import Matrix, ceil_div, cuts, round_up
from caldgemm.execution.problem import Problem
from caldgemm.execution.resources import RunResources
from caldgemm.execution.windows import panel_window
from caldgemm.interfaces.device import Buffer, Event
from caldgemm.interfaces.kernel import Kernel, Panel, Product, RawPanel, Side
from caldgemm.planning.model import SHORT_RUN_SECONDS
from caldgemm.planning.panel_cache import steps
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Tile
from caldgemm.report import WorkerReport

# Staging copies this much at a time, while the link moves the last piece.
_PIECE_ELEMENTS = 1 << 20


class _Step(NamedTuple):
    tile: Tile
    slice_index: int
    lane: int
    a: Panel
    b: Panel
    c: Buffer
    uploads: list[tuple[Side, Buffer, Panel]]  # of the panels that it is first to use


class ShortRun:
    """This holds one plan's steps, to run them any number of times."""

    def __init__(self, plan: Plan, resources: RunResources) -> None:
        self._plan, self._link, self._copiers = plan, resources.link, resources.copiers
        self._kernel, self._staging = cast(Kernel, resources.kernel), resources.staging
        (worker,), (device,) = plan.workers, plan.devices
        routes = device.routes
        self._direct = {"a": routes.direct_a, "b": routes.direct_b, "c": routes.direct_c}
        self._steps = _steps_of(plan, resources)
        self.tiles = [step.tile for step in self._steps if not step.slice_index]
        self._report = WorkerReport(
            name=worker.name,
            kind="opencl",
            backend=self._link.backend,
            kernel=device.kernel.name,
            tiles=worker.tiles,
            flops=worker.flops,
            threads=worker.threads,
            bytes_to_device=device.bytes_to_device,
            bytes_from_device=device.bytes_from_device,
            bytes_staged=sum(routes.staged_bytes(plan.shape)),
            peak_device_bytes=device.peak_device_bytes,
            peak_host_bytes=worker.peak_host_bytes,
            peak_steps_in_flight=len(self._steps),
        )
        self._free_staging, self._copy_seconds = self._staging, 0.0

    def run(self, problem: Problem, unfinished: list[Tile]) -> WorkerReport:
        """Compute the product, and take each tile off the list once it is in C."""
        start = perf_counter()
        self._free_staging, self._copy_seconds = self._staging, 0.0
        stages = self._report.bytes_staged > 0
        try:
            if stages:
                self._copiers.stay_awake(SHORT_RUN_SECONDS)
            with self._copiers.paging_in(problem.c) if problem.c_is_new else nullcontext():
                self._write(problem, self._launch(problem), unfinished)
        except BaseException:
            self._link.drain()
            raise
        finally:
            if stages:
                self._copiers.stay_awake(0.0)
        return replace(
            self._report, seconds=perf_counter() - start, copy_seconds=self._copy_seconds
        )

    def _launch(self, problem: Problem) -> list[list[Event]]:
        """Enqueue the uploads and the kernels, and return each step's events."""
        link, kernel, launched = self._link, self._kernel, []
        packed: dict[int, Event] = {}  # by the panel's id
        for tile, slice_index, lane, a, b, c, uploads in self._steps:
            events: list[Event] = []
            for side, buffer, panel in uploads:
                window, along_k = panel_window(problem, self._plan, side, tile, slice_index)
                events += self._upload(cast(Matrix, window), buffer, self._direct[side])
                extent, depth = window.shape if along_k else window.shape[::-1]
                raw = RawPanel(buffer, extent, depth, along_k)
                packed[id(panel)] = link.pack(kernel, side, raw, panel, events[-1:])
            product = Product(a, b, c, problem.alpha, 1.0 if slice_index else 0.0)
            needed = [packed[id(a)], packed[id(b)]]
            launched.append([*events, *needed, link.multiply(kernel, lane, product, needed)])
        return launched

    def _upload(self, window: Matrix, buffer: Buffer, direct: bool) -> list[Event]:
        pitch = window.shape[1]
        if direct:
            return [self._link.upload(window, buffer, 0, pitch)]
        events = []
        for top, part, staged in self._pieces(window):
            self._copy(staged, part)
            events.append(self._link.upload(staged, buffer, top * pitch, pitch))
        return events

    def _write(self, problem: Problem, launched: list[list[Event]], unfinished: list[Tile]) -> None:
        """Download each tile when it is done. NVIDIA holds kernels behind a download that waits."""
        link, last_slice, is_direct = self._link, self._plan.tiling.slices - 1, self._direct["c"]
        downloads: dict[Tile, list[tuple[Event, Matrix, Matrix]]] = {}
        for step, events in zip(self._steps, launched, strict=True):
            link.wait(events)
            if step.slice_index == last_slice:
                window, pitch = problem.c[step.tile.block], step.b.extent
                downloads[step.tile] = [
                    (link.download(target, step.c, top * pitch, pitch), part, target)
                    for top, part, target in (
                        [(0, window, window)] if is_direct else self._pieces(window)
                    )
                ]
        for tile, pieces in downloads.items():
            for event, part, target in pieces:
                link.wait([event])
                if not is_direct:
                    self._copy(part, target)
            unfinished.remove(tile)

    def _pieces(self, window: Matrix) -> list[tuple[int, Matrix, Matrix]]:
        """Return each piece's first row, its part of the window, and its staging memory."""
        staged = self._free_staging[: window.size].reshape(window.shape)
        self._free_staging = self._free_staging[window.size :]
        height = ceil_div(len(window), ceil_div(window.size, _PIECE_ELEMENTS))
        return [(rows.start, window[rows], staged[rows]) for rows in cuts(len(window), height)]

    def _copy(self, target: Matrix, source: Matrix) -> None:
        self._copy_seconds += self._copiers.merge(target, source, 0.0).thread_seconds


def _steps_of(plan: Plan, resources: RunResources) -> list[_Step]:
    (worker,), (device,), tiling = plan.workers, plan.devices, plan.tiling
    free = {kind: iter(buffers) for kind, buffers in resources.buffers.items()}
    panels: dict[tuple[Side, int, int], Panel] = {}
    accumulators: dict[Tile, tuple[int, Buffer]] = {}
    facts, listed = device.kernel, []
    for tile, index in (one for batch in worker.batches for one in steps(batch, tiling.slices)):
        if tile not in accumulators:
            accumulators[tile] = len(accumulators) % device.lanes, next(free["c"])
        depth, uploads = round_up(tiling.depth_of(index), facts.depth_multiple), []
        extents: dict[tuple[Side, int, int], int] = {
            ("b", tile.column, index): round_up(tile.columns, facts.column_multiple),
            ("a", tile.row, index): round_up(tile.rows, facts.row_multiple),
        }
        for key, extent in extents.items():
            if key not in panels:
                panels[key] = Panel(next(free[key[0]]), extent, depth)
                uploads.append((key[0], next(free["raw"]), panels[key]))
        (lane, c), (b, a) = accumulators[tile], (panels[key] for key in extents)
        listed.append(_Step(tile, index, lane, a, b, c, uploads))
    return listed
