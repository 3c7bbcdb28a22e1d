"""The streamed driver: a pipeline of steps, each one tile through one slice of k.

The feeder thread takes the steps in order through three stages. It *begins* a step, which starts
its uploads. It *packs* the step's panels, and has an emulated step certified. Once the certificate
is in, it *launches* the kernel. The retirer thread waits for each step in turn. It starts to write
a tile into C only when all of the tile's steps have succeeded.

Whichever thread is last ends the run, so Ctrl-C need not wait for the device.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

from caldgemm.arrays import Matrix
from caldgemm.errors import drop_locals
from caldgemm.execution.device_state import RunResources
from caldgemm.execution.kept import KeptCopy
from caldgemm.execution.problem import Problem
from caldgemm.execution.tile_queue import RejectedStepError, TileQueue
from caldgemm.execution.transfers import Transfers, Upload, Writeback
from caldgemm.execution.watch import Recorder, Watch
from caldgemm.execution.windows import panel_window, tile_window
from caldgemm.interfaces.device import Buffer, Events
from caldgemm.interfaces.kernel import Side
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.on_device.multiplier import Multiplier, Operand, Step, Sums
from caldgemm.planning.dispatch import WorkerLoad
from caldgemm.planning.memory import total_bytes
from caldgemm.planning.panel_cache import steps
from caldgemm.planning.plan import DevicePlan, Plan
from caldgemm.planning.tiling import Batch, Tile
from caldgemm.planning.walks import Slots
from caldgemm.report import WorkerReport

# An emulated step's certificate is noticed only after the uploads that were enqueued before it.
_STEPS_UPLOADING = 2


class _OpenTile(NamedTuple):
    sums: Sums
    merged_on_host: bool
    flops_by_reason: Counter[str | None]  # why they could not be emulated; None for those that were


@dataclass(slots=True, eq=False, kw_only=True)
class _StreamedStep(Step):
    open_tile: _OpenTile
    is_last: bool  # of its tile
    uploads: list[Upload] = field(default_factory=list)
    raw_slots: dict[Buffer, Operand] = field(default_factory=dict)  # with the last to read each


class DeviceWorker:
    """A worker that claims tiles from the queue and keeps one device busy, for one run."""

    def __init__(
        self,
        problem: Problem,
        whole: Plan,
        plan: DevicePlan,
        resources: RunResources,
        queue: TileQueue,
        load: WorkerLoad,
        watch: Watch | None,
        kept: dict[str, KeptCopy],
    ) -> None:
        self._problem, self._tiling, self._plan = problem, whole.tiling, plan
        self._whole = whole
        self._queue, self._load = queue, load
        self._link, self._retirer = resources.link, resources.retirer
        self._copiers = resources.copiers
        self._recorder = Recorder(load.plan.name, watch)
        self._transfers = Transfers(resources, self._recorder, lambda: queue.cancelled)

        self._direct = {"a": plan.routes.direct_a, "b": plan.routes.direct_b}
        self._kept = kept  # by side
        self._kept_bytes = sum(copy.size_bytes for copy in set(self._kept.values()))

        buffers, record = resources.buffers, self._recorder.on_device
        self._multiplier = Multiplier(
            self._link, resources.kernel, buffers, record, self._launched, not plan.simple_queuing
        )
        self._free_raw: deque[tuple[Buffer, Events]] = deque((raw, ()) for raw in buffers["raw"])
        self._open_tiles: dict[Tile, _OpenTile] = {}
        self._unpacked: deque[_StreamedStep] = deque()
        self._in_use, self._at_end = resources.in_use, ExitStack()
        self._tiles_begun = self._peak_in_flight = 0

        self._changed = threading.Condition()  # guards the six below
        self._free_c_buffers = deque(buffers["c"])
        self._in_flight = 0  # steps begun and not yet retired
        self._writing = 0
        self._is_feeding = True
        self._flops_by_reason: Counter[str | None] = Counter()  # of the finished tiles
        self._failure: BaseException | None = None

    def run(self) -> None:
        self._at_end.enter_context(self._in_use)
        try:
            if self._problem.c_is_new and self._load is self._queue.loads[0]:
                self._at_end.enter_context(self._copiers.paging_in(self._problem.c))
            for side in self._kept:
                self._transfers.fill(self._kept[side], self._direct[side])
            self._feed()
        except BaseException as error:
            self._fail(error)
        try:
            self._await_unlaunched()
        finally:
            with self._changed:
                self._is_feeding = False
                self._in_flight -= len(self._unpacked) + len(self._multiplier.unlaunched)
                self._progress()

    def report(self) -> WorkerReport:
        load, transfers, plan = self._load, self._transfers, self._plan
        panels = len(self._multiplier.caches["a"]), len(self._multiplier.caches["b"])
        c_slots, raw_slots = min(self._tiles_begun, plan.slots.c), min(sum(panels), plan.slots.raw)
        return WorkerReport(
            name=load.plan.name,
            kind="opencl",
            backend=self._link.backend,
            kernel=plan.kernel.name,
            tiles=load.done_tiles,
            flops=2 * load.done_area * self._tiling.k,
            emulated_flops=self._flops_by_reason[None],
            seconds=load.busy_seconds,
            stolen_tiles=load.stolen_tiles,
            threads=load.plan.threads,
            bytes_to_device=transfers.bytes_up,
            bytes_from_device=transfers.bytes_down,
            bytes_mapped=transfers.bytes_mapped,
            bytes_staged=transfers.bytes_staged_up + transfers.bytes_staged_down,
            copy_seconds=transfers.copy_seconds,
            peak_device_bytes=self._kept_bytes
            + total_bytes(Slots(*panels, c_slots, raw_slots), plan.sizes),
            peak_host_bytes=load.plan.peak_host_bytes,
            peak_steps_in_flight=self._peak_in_flight,
            host_waits=self._multiplier.host_waits,
        )

    def notes(self) -> list[str]:
        """Say what could not be emulated, and why."""
        return [
            f"part of the product ran natively on {self._load.plan.name}, since {reason}"
            for reason in filter(None, self._flops_by_reason)
        ]

    # The feeder thread.

    def _feed(self) -> None:
        while batch := self._next_batch():
            for tile, slice_index in steps(batch, self._tiling.slices):
                self._await(self._can_begin_tile if slice_index == 0 else self._can_begin_step)
                self._begin_step(tile, slice_index)
                while self._advance(may_wait=False):
                    pass

    def _next_batch(self) -> Batch | None:
        # Claim no sooner than the work can start, so that it stays free to be stolen.
        self._await(lambda: self._can_begin_tile() or not self._queue.has_unclaimed())
        if batch := self._queue.claim(self._load):
            return batch
        while self._advance():
            pass
        return self._queue.await_claim(self._load, gave_up=self._stopped)

    def _can_begin_step(self) -> bool:
        if self._writing and not self._plan.overlap:
            return False
        if sum(bool(self._awaited_uploads(step)) for step in self._unpacked) >= _STEPS_UPLOADING:
            return False
        return self._in_flight < self._plan.look_ahead and len(self._free_raw) >= 2

    def _can_begin_tile(self) -> bool:
        return self._can_begin_step() and bool(self._free_c_buffers)

    def _await(self, can_begin: Callable[[], bool]) -> None:
        """Launch the steps that have begun, and then sleep, until another can begin."""
        while not can_begin() and self._advance():
            pass
        with self._changed:
            self._changed.wait_for(lambda: can_begin() or self._stopped())
        if self._stopped():
            raise InterruptedError

    def _begin_step(self, tile: Tile, slice_index: int) -> None:
        problem, tiling = self._problem, self._tiling
        if slice_index == 0:
            self._open_tiles[tile] = self._open(tile)
        is_last = slice_index == tiling.slices - 1
        open_tile = self._open_tiles.pop(tile) if is_last else self._open_tiles[tile]
        first_beta = 0.0 if open_tile.merged_on_host else problem.beta
        step = _StreamedStep(
            alpha=problem.alpha,
            a=self._operand("a", tile, slice_index),
            b=self._operand("b", tile, slice_index),
            beta=1.0 if slice_index else first_beta,
            c=open_tile.sums,
            flops=2 * tile.area * tiling.depth_of(slice_index),
            tile=tile,
            open_tile=open_tile,
            is_last=is_last,
        )
        with self._changed:
            self._in_flight += 1
            self._peak_in_flight = max(self._peak_in_flight, self._in_flight)
            self._unpacked.append(step)
        for operand in (step.a, step.b):
            if operand.is_missing:
                self._fetch(step, operand, slice_index)
        if slice_index == 0 and first_beta != 0:
            window, direct = cast(Matrix, tile_window(problem, tile)), self._plan.routes.direct_c
            step.uploads.append(self._transfers.upload(tile, window, step.c, direct))
            step.c_ready = step.uploads[-1].events

    def _open(self, tile: Tile) -> _OpenTile:
        ordinal, plan = self._tiles_begun, self._plan
        self._tiles_begun += 1
        buffer, shape = self._free_c_buffers.popleft(), (tile.matrices * tile.rows, tile.columns)
        sums = self._multiplier.sums(buffer, shape, lane=ordinal % plan.lanes)
        return _OpenTile(sums, plan.routes.merges_on_host(ordinal), Counter())

    def _operand(self, side: Side, tile: Tile, slice_index: int) -> Operand:
        tiling, extent = self._tiling, tile.rows if side == "a" else tile.columns
        index, count = tiling.panel_of(side, tile)
        depth, group = tiling.depth_of(slice_index), count if tiling.group > 1 else 0
        return self._multiplier.operand(side, (index, slice_index), extent, depth, group)

    def _fetch(self, step: _StreamedStep, operand: Operand, slice_index: int) -> None:
        """Give a missing panel its source: the other operand's, a kept array, or an upload."""
        side, tile, a = operand.side, step.tile, step.a
        if side == "b" and self._tiling.has_one_panel(tile) and a.source:
            operand.source, operand.ready = a.source, a.ready
            step.raw_slots = dict.fromkeys(step.raw_slots, operand)
            return
        window, along_k = panel_window(self._problem, self._whole, side, tile, slice_index)
        kept = self._kept.get(side)
        parts = list(kept.parts_of(cast(Matrix, window))) if kept else []  # what is kept is real
        if self._multiplier.packs_windows and parts and parts[0].shape == window.shape:
            raw = parts[0]
        else:
            buffer, last_use = self._free_raw.popleft()
            raw = DeviceMatrix.in_rows(buffer, window.shape)
            after = self._multiplier.after(last_use)
            upload = self._transfers.assemble(tile, window, parts, raw, self._direct[side], after)
            step.uploads.append(upload)
            step.raw_slots[buffer], operand.ready = operand, upload.events
        first = raw[: len(raw) // self._tiling.panel_of(side, tile)[1]]  # of a group
        operand.source = first if along_k else first.T

    def _advance(self, may_wait: bool = True) -> bool:
        """Take one step to its next stage, and tell whether there was one to take."""
        unlaunched = self._multiplier.unlaunched
        certificate = unlaunched[0].certificate if unlaunched else None
        if certificate and self._link.is_complete(certificate.event):
            self._launch()
        elif self._unpacked and self._can_pack(self._unpacked[0]):
            self._pack()
        elif may_wait and certificate:  # it comes sooner than a later upload
            self._launch()
        elif may_wait and self._unpacked:
            self._pack()
        else:
            return False
        return True

    def _can_pack(self, step: _StreamedStep) -> bool:
        is_staged = all(up.staging is None or up.staging.ended.is_set for up in step.uploads)
        return is_staged and all(map(self._link.is_complete, self._awaited_uploads(step)))

    def _awaited_uploads(self, step: _StreamedStep) -> Events:
        """Return the direct uploads that must end before the step's packing is even enqueued.

        NVIDIA's driver notices the ends of kernels, and releases commands that wait for another
        queue, in the order of enqueuing. An emulated step is launched out of that order. So the
        host does the waiting, and enqueues only what can run at once.
        """
        return [event for up in step.uploads for event in up.events if self._plan.emulates]

    def _pack(self) -> None:
        step = self._unpacked[0]
        for upload in step.uploads:
            step.events += upload.events
            if upload.staging is not None:
                upload.staging.wait()
        self._link.wait(self._awaited_uploads(step))
        if self._stopped():
            raise InterruptedError
        self._multiplier.pack(step)
        self._unpacked.popleft()
        if not self._plan.emulates:
            self._launch()

    def _launch(self) -> None:
        if self._stopped():
            raise InterruptedError
        certificate = self._multiplier.unlaunched[0].certificate
        if certificate and self._whole.ends_at_rejection:
            self._link.wait([certificate.event])
            if certificate.reason:
                raise RejectedStepError(certificate.reason)
        self._multiplier.launch()

    def _launched(self, step: _StreamedStep) -> None:
        for raw, reader in step.raw_slots.items():  # a certificate has waited for the packing
            self._free_raw.append((raw, () if step.certificate else reader.slot.packed))
        if step.certificate:
            step.open_tile.flops_by_reason[step.certificate.reason] += step.flops
        self._retirer.start([partial(self._retire, step)])

    def _await_unlaunched(self) -> None:
        """Wait for what was begun of the steps that a stopped run never launched."""
        for step in self._unpacked:
            for upload in step.uploads:
                if upload.staging is not None:
                    upload.staging.ended.wait()
        if self._stopped():
            self._link.drain()

    # The retirer thread, and whichever thread ends a tile's writing.

    def _retire(self, step: _StreamedStep) -> None:
        try:
            self._link.wait(step.events)
            if step.is_last and self._failure is None and self._queue.begin_write(step.tile):
                self._write(step.tile, step.open_tile)
        except BaseException as error:
            self._fail(error)
            self._link.drain()
        with self._changed:
            self._in_flight -= 1
            self._progress()

    def _write(self, tile: Tile, open_tile: _OpenTile) -> None:
        routes, transfers = self._plan.routes, self._transfers
        sums, merged_on_host, _ = open_tile
        beta = self._problem.beta if merged_on_host else 0.0
        then = partial(self._written, open_tile)
        writeback = Writeback(tile, tile_window(self._problem, tile), sums, beta, then)
        with self._changed:
            self._writing += 1
        try:
            if routes.output == "host":
                transfers.map_and_merge(writeback)
            elif routes.direct_c and not merged_on_host:
                transfers.download(writeback, in_turn=self._plan.emulates)
            else:
                transfers.download_and_merge(writeback)
        except BaseException as error:
            self._link.drain()
            then(writeback, error)

    def _written(
        self, open_tile: _OpenTile, writeback: Writeback, error: BaseException | None
    ) -> None:
        if error is not None:
            self._fail(error)
        # With beta 0 the old values do not matter, so another worker can simply start again.
        damaged = error is not None and writeback.touched and self._problem.beta != 0
        try:
            self._queue.end_write(self._load, writeback.tile, error is None, damaged)
        finally:
            with self._changed:
                self._writing -= 1
                if error is None:
                    self._flops_by_reason += open_tile.flops_by_reason
                self._free_c_buffers.append(writeback.sums.buffer)
                self._progress()

    def _progress(self) -> None:
        """With `_changed` held, wake the feeder, or end the run if nothing is left of it."""
        if self._is_feeding or self._in_flight or self._writing:
            self._changed.notify_all()
            return
        try:
            if not self._stopped():
                self._recorder.finish(self._link)
        except BaseException as error:
            self._fail(error)
        # A traceback may keep this worker for long, so it lets go of the device's memory.
        self._multiplier.release()
        free = self._free_raw, self._free_c_buffers
        for holder in (self._unpacked, self._open_tiles, *free, self._kept):
            holder.clear()
        self._at_end.close()
        self._queue.leave(self._load, self._failure)
        self._failure = None  # whose traceback leads back here

    def _fail(self, error: BaseException) -> None:
        drop_locals(error)
        if isinstance(error, InterruptedError) and self._stopped():
            return  # only the unwinding of a run that has been stopped
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _stopped(self) -> bool:
        return self._failure is not None or self._queue.cancelled
