"""A device worker computes tiles as a pipeline of steps, each one tile through one slice of k.

The feeder thread *begins* steps, which starts their uploads, and *launches* them in the same order,
which enqueues their packing and their kernel. The retirer thread waits for each step in turn. It
starts to write a tile into C only when all of the tile's steps have succeeded.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple

from caldgemm.arrays import DOUBLE_BYTES, round_up, runs_along_rows
from caldgemm.errors import OutOfDeviceMemoryError
from caldgemm.execution.device_state import RunResources
from caldgemm.execution.problem import Problem
from caldgemm.execution.tile_queue import TileQueue
from caldgemm.execution.transfers import Transfers, Upload, Writeback
from caldgemm.execution.watch import Recorder, Watch
from caldgemm.interfaces.device import Buffer, Event, Events
from caldgemm.interfaces.kernel import Panel, Product, RawPanel, Side
from caldgemm.planning.dispatch import WorkerLoad
from caldgemm.planning.memory import total_bytes
from caldgemm.planning.panel_cache import PanelCache, steps
from caldgemm.planning.plan import DevicePlan
from caldgemm.planning.tiling import Batch, Tile, Tiling
from caldgemm.planning.walks import Slots
from caldgemm.report import WorkerReport


@dataclass
class _PanelSlot:
    memory: Buffer
    packed: list[Event] = field(default_factory=list)
    readers: dict[int, Event] = field(default_factory=dict)  # the last in each lane


class _Operand(NamedTuple):
    side: Side
    slot: _PanelSlot
    panel: Panel
    raw: RawPanel | None = None  # these two only if the panel is not on the device yet
    upload: Upload | None = None


class _Accumulator(NamedTuple):
    """An accumulator is the device buffer in which a tile's slices add up."""

    buffer: Buffer
    lane: int
    pitch: int
    merged_on_host: bool


@dataclass
class _Step:
    tile: Tile
    slice_index: int
    accumulator: _Accumulator
    operands: list[_Operand] = field(default_factory=list)
    c_upload: Upload | None = None
    events: list[Event] = field(default_factory=list)

    @property
    def uploads(self) -> list[Upload]:
        return [up for up in (self.c_upload, *(one.upload for one in self.operands)) if up]

    @property
    def is_staged(self) -> bool:
        """This says whether the step can be launched without waiting for host threads."""
        return all(up.staging is None or up.staging.done for up in self.uploads)


class DeviceWorker:
    """A device worker claims tiles from the queue and keeps one device busy, for one run."""

    def __init__(
        self,
        problem: Problem,
        tiling: Tiling,
        plan: DevicePlan,
        resources: RunResources,
        queue: TileQueue,
        load: WorkerLoad,
        watch: Watch | None,
    ) -> None:
        self._problem, self._tiling, self._plan = problem, tiling, plan
        self._queue, self._load = queue, load
        self._link, self._retirer = resources.link, resources.retirer
        self._kernel, self._copiers = resources.kernel, resources.copiers
        self._recorder = Recorder(load.plan.name, watch)
        self._transfers = Transfers(resources, self._recorder, lambda: queue.cancelled)

        buffers = resources.buffers
        self._caches = {"a": PanelCache(plan.slots.a), "b": PanelCache(plan.slots.b)}
        self._panel_slots = {side: [_PanelSlot(m) for m in buffers[side]] for side in ("a", "b")}
        self._free_raw: deque[tuple[Buffer, Events]] = deque((raw, ()) for raw in buffers["raw"])
        self._accumulators: dict[Tile, _Accumulator] = {}
        self._unlaunched: deque[_Step] = deque()
        self._launched: SimpleQueue[_Step | None] = SimpleQueue()
        self._last_kernel: Events = ()
        self._tiles_begun = self._peak_in_flight = self._host_waits = 0

        self._changed = threading.Condition()  # guards the four below
        self._free_c_buffers = deque(buffers["c"])
        self._in_flight = 0  # steps begun and not yet retired
        self._writing = 0
        self._failure: BaseException | None = None

    def run(self) -> None:
        retiring = None
        try:
            retiring = self._retirer.start([self._retire_steps])
            with self._paging_in():
                self._feed()
        except BaseException as error:
            self._fail(error)
        try:
            self._launched.put(None)
            self._await_unlaunched_uploads()
            if retiring is not None:
                retiring.wait()
            with self._changed:
                self._changed.wait_for(lambda: not self._writing)
            if not self._stopped():
                self._recorder.finish(self._link)
        finally:
            self._unlaunched.clear()  # their errors refer back to this worker
            self._queue.leave(self._load, self._failure)

    def report(self) -> WorkerReport:
        load, transfers, plan = self._load, self._transfers, self._plan
        panels = len(self._caches["a"]), len(self._caches["b"])
        c_slots, raw_slots = min(self._tiles_begun, plan.slots.c), min(sum(panels), plan.slots.raw)
        return WorkerReport(
            name=load.plan.name,
            kind="opencl",
            kernel=plan.kernel.name,
            tiles=load.done_tiles,
            flops=2 * load.done_area * self._tiling.k,
            seconds=load.busy_seconds,
            stolen_tiles=load.stolen_tiles,
            threads=load.plan.threads,
            bytes_to_device=transfers.bytes_up,
            bytes_from_device=transfers.bytes_down,
            bytes_mapped=transfers.bytes_mapped,
            bytes_staged=transfers.bytes_staged_up + transfers.bytes_staged_down,
            copy_seconds=transfers.copy_seconds,
            peak_device_bytes=total_bytes(Slots(*panels, c_slots, raw_slots), plan.sizes),
            peak_host_bytes=load.plan.peak_host_bytes,
            peak_steps_in_flight=self._peak_in_flight,
            host_waits=self._host_waits,
        )

    # The feeder thread.

    def _paging_in(self) -> AbstractContextManager[None]:
        """Have the first device's copiers fault in a new C, while its first tiles are computed."""
        is_ours = self._problem.c_is_new and self._load is self._queue.loads[0]
        return self._copiers.paging_in(self._problem.c) if is_ours else nullcontext()

    def _feed(self) -> None:
        while batch := self._next_batch():
            for tile, slice_index in steps(batch, self._tiling.slices):
                self._await(self._can_begin_tile if slice_index == 0 else self._can_begin_step)
                self._begin_step(tile, slice_index)
                while self._unlaunched and self._unlaunched[0].is_staged:
                    self._launch()

    def _next_batch(self) -> Batch | None:
        # Claim no sooner than the work can start, so that it stays free to be stolen.
        self._await(self._can_begin_tile)
        if batch := self._queue.claim(self._load):
            return batch
        while self._unlaunched:
            self._launch()
        return self._queue.await_claim(self._load, gave_up=self._stopped)

    def _can_begin_step(self) -> bool:
        if self._writing and not self._plan.overlap:
            return False
        return self._in_flight < self._plan.look_ahead and len(self._free_raw) >= 2

    def _can_begin_tile(self) -> bool:
        return self._can_begin_step() and bool(self._free_c_buffers)

    def _await(self, can_begin: Callable[[], bool]) -> None:
        """Launch the steps that have begun, and then sleep, until another can begin."""
        while self._unlaunched and not can_begin():
            self._launch()
        with self._changed:
            self._changed.wait_for(lambda: can_begin() or self._failure is not None)
        if self._stopped():
            raise InterruptedError

    def _begin_step(self, tile: Tile, slice_index: int) -> None:
        with self._changed:
            self._in_flight += 1
            self._peak_in_flight = max(self._peak_in_flight, self._in_flight)
        if slice_index == 0:
            self._accumulators[tile] = self._begin_tile(tile)
        accumulator = self._accumulators[tile]
        step = _Step(tile, slice_index, accumulator)
        self._unlaunched.append(step)
        if slice_index == self._tiling.slices - 1:
            del self._accumulators[tile]
        for side in ("a", "b"):
            step.operands.append(self._fetch_panel(side, tile, slice_index))
        if slice_index == 0 and self._problem.beta != 0 and not accumulator.merged_on_host:
            window, direct = self._problem.c[tile.block], self._plan.routes.direct_c
            buffer, pitch = accumulator.buffer, accumulator.pitch
            step.c_upload = self._transfers.upload(tile, window, buffer, pitch, direct, after=())

    def _begin_tile(self, tile: Tile) -> _Accumulator:
        ordinal, plan = self._tiles_begun, self._plan
        self._tiles_begun += 1
        pitch = round_up(tile.columns, plan.kernel.column_multiple)
        on_host = plan.routes.merges_on_host(ordinal)
        return _Accumulator(self._free_c_buffers.popleft(), ordinal % plan.lanes, pitch, on_host)

    def _fetch_panel(self, side: Side, tile: Tile, slice_index: int) -> _Operand:
        problem, kernel, routes = self._problem, self._plan.kernel, self._plan.routes
        if side == "a":
            index, extent, multiple = tile.row, tile.rows, kernel.row_multiple
        else:
            index, extent, multiple = tile.column, tile.columns, kernel.column_multiple
        depth = self._tiling.depth_of(slice_index)
        number, missing = self._caches[side].place(index, slice_index)
        slot = self._panel_slots[side][number]
        padded = round_up(extent, multiple), round_up(depth, kernel.depth_multiple)
        panel = Panel(slot.memory, *padded)
        if not missing:
            return _Operand(side, slot, panel)

        whole, start = (problem.a, tile.top) if side == "a" else (problem.b.T, tile.left)
        first = slice_index * self._tiling.k_tile
        window = whole[start : start + extent, first : first + depth]
        depth_contiguous = runs_along_rows(whole)
        window = window if depth_contiguous else window.T
        buffer, last_use = self._free_raw.popleft()
        direct = routes.direct_a if side == "a" else routes.direct_b
        raw, after = RawPanel(buffer, extent, depth, depth_contiguous), self._after(last_use)
        upload = self._transfers.upload(tile, window, buffer, window.shape[1], direct, after)
        return _Operand(side, slot, panel, raw, upload)

    def _launch(self) -> None:
        step = self._unlaunched[0]
        for upload in step.uploads:
            step.events += upload.events
            if upload.staging is not None:
                upload.staging.wait()
        if self._stopped():
            raise InterruptedError
        needed = [*step.c_upload.events] if step.c_upload else []
        for operand in step.operands:
            self._pack(step, operand)
            needed += operand.slot.packed
        if not self._plan.simple_queuing:
            needed += self._last_kernel

        (a, b), (buffer, lane, _, merged_on_host) = step.operands, step.accumulator
        first_beta = 0.0 if merged_on_host else self._problem.beta
        beta = 1.0 if step.slice_index else first_beta
        product = Product(a.panel, b.panel, buffer, self._problem.alpha, beta)
        event = self._link.multiply(self._kernel, lane, product, self._after(needed))
        flops = 2 * step.tile.area * self._tiling.depth_of(step.slice_index)
        self._recorder.on_device("multiply", step.tile, event, flops)
        a.slot.readers[lane] = b.slot.readers[lane] = event
        self._last_kernel = [event]
        step.events.append(event)
        self._launched.put(self._unlaunched.popleft())

    def _pack(self, step: _Step, operand: _Operand) -> None:
        side, slot, panel, raw, upload = operand
        if raw is None or upload is None:
            return
        after = self._after([*upload.events, *slot.readers.values()])
        slot.packed, slot.readers = [self._link.pack(self._kernel, side, raw, panel, after)], {}
        size_bytes = raw.extent * raw.depth * DOUBLE_BYTES
        self._recorder.on_device("pack", step.tile, slot.packed[0], size_bytes)
        step.events += slot.packed
        self._free_raw.append((raw.buffer, slot.packed))

    def _after(self, events: Events) -> Events:
        """Return the events for a command to wait for. Without simple queuing, wait here."""
        if self._plan.simple_queuing or not events:
            return events
        self._host_waits += 1
        self._link.wait(events)
        return ()

    def _await_unlaunched_uploads(self) -> None:
        """Wait for the uploads of steps that were never launched."""
        for step in self._unlaunched:
            for upload in step.uploads:
                if upload.staging is not None:
                    upload.staging.settle()
        if self._stopped():
            self._link.drain()

    # The retirer thread, and whichever thread ends a tile's writing.

    def _retire_steps(self) -> None:
        while step := self._launched.get():
            is_last = step.slice_index == self._tiling.slices - 1
            try:
                self._link.wait(step.events)
                if is_last and self._failure is None and self._queue.begin_write():
                    self._write(step.tile, step.accumulator)
                    is_last = False
            except BaseException as error:
                self._fail(error)
                self._link.drain()
            with self._changed:
                self._in_flight -= 1
                if is_last:
                    self._free_c_buffers.append(step.accumulator.buffer)
                self._changed.notify_all()

    def _write(self, tile: Tile, accumulator: _Accumulator) -> None:
        routes, transfers = self._plan.routes, self._transfers
        buffer, _, pitch, merged_on_host = accumulator
        beta = self._problem.beta if merged_on_host else 0.0
        writeback = Writeback(tile, self._problem.c[tile.block], buffer, pitch, beta, self._written)
        with self._changed:
            self._writing += 1
        try:
            if routes.output == "host":
                transfers.map_and_merge(writeback)
            elif routes.direct_c and not merged_on_host:
                transfers.download(writeback)
            else:
                transfers.download_and_merge(writeback)
        except BaseException as error:
            self._link.drain()
            self._written(writeback, error)

    def _written(self, writeback: Writeback, error: BaseException | None) -> None:
        if error is not None:
            self._fail(error)
        # With beta 0 the old values do not matter, so another worker can simply start again.
        damaged = error is not None and writeback.touched and self._problem.beta != 0
        try:
            self._queue.end_write(self._load, writeback.tile, error is None, damaged)
        finally:
            with self._changed:
                self._writing -= 1
                self._free_c_buffers.append(writeback.buffer)
                self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, InterruptedError) and self._stopped():
            return  # only the unwinding of a run that has been stopped
        if isinstance(error, OutOfDeviceMemoryError):
            # Its traceback would keep this worker's buffers alive while the retry needs memory.
            error = OutOfDeviceMemoryError(str(error))
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _stopped(self) -> bool:
        return self._failure is not None or self._queue.cancelled
