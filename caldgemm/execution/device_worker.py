"""A device worker computes tiles as a pipeline of steps, each one tile through one slice of k.

The feeder thread takes the steps in order through three stages. It *begins* a step, which starts
its uploads. It *packs* the step's panels, and has an emulated step certified. Once the certificate
is in, it *launches* the kernel. The retirer thread waits for each step in turn. It starts to write
a tile into C only when all of the tile's steps have succeeded.

The feeder is free for another run once all is enqueued. Whichever thread is last ends this one.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import cast

from caldgemm.arrays import DOUBLE_BYTES, Matrix, round_up
from caldgemm.errors import OutOfDeviceMemoryError
from caldgemm.execution.kept import KeptCopy
from caldgemm.execution.problem import Problem
from caldgemm.execution.resources import RunResources
from caldgemm.execution.steps import Accumulator, Operand, PanelSlot, Step
from caldgemm.execution.tile_queue import TileQueue
from caldgemm.execution.transfers import Transfers, Upload, Writeback
from caldgemm.execution.watch import Recorder, Watch
from caldgemm.execution.windows import panel_window, tile_window
from caldgemm.interfaces.device import Buffer, Events
from caldgemm.interfaces.emulation import EmulatingKernel
from caldgemm.interfaces.kernel import (
    Kernel,
    Panel,
    PanelGroup,
    Product,
    RawPanel,
    RawWindow,
    Side,
    StackingKernel,
)
from caldgemm.planning.dispatch import WorkerLoad
from caldgemm.planning.memory import total_bytes
from caldgemm.planning.panel_cache import PanelCache, steps
from caldgemm.planning.plan import DevicePlan, Plan
from caldgemm.planning.tiling import Batch, Tile
from caldgemm.planning.walks import Slots
from caldgemm.report import WorkerReport

# An emulated step's certificate is noticed only after the uploads that were enqueued before it.
_STEPS_UPLOADING = 2


class DeviceWorker:
    """A device worker claims tiles from the queue and keeps one device busy, for one run."""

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
        self._kernel, self._copiers = resources.kernel, resources.copiers
        self._recorder = Recorder(load.plan.name, watch)
        self._transfers = Transfers(resources, self._recorder, lambda: queue.cancelled)

        self._direct = {"a": plan.routes.direct_a, "b": plan.routes.direct_b}
        self._kept = kept  # by side
        self._kept_bytes = sum(copy.size_bytes for copy in set(self._kept.values()))
        # A built-in kernel packs straight from a kept array. Any other needs a dense raw panel.
        self._packs_windows = bool(self._kept) and isinstance(self._kernel, StackingKernel)

        buffers = resources.buffers
        self._caches = {"a": PanelCache(plan.slots.a), "b": PanelCache(plan.slots.b)}
        self._panel_slots = {side: [PanelSlot(m) for m in buffers[side]] for side in ("a", "b")}
        self._free_raw: deque[tuple[Buffer, Events]] = deque((raw, ()) for raw in buffers["raw"])
        self._accumulators: dict[Tile, Accumulator] = {}
        self._scratch = list(buffers["scratch"])
        self._unpacked: deque[Step] = deque()
        self._unlaunched: deque[Step] = deque()
        self._in_use, self._at_end = resources.in_use, ExitStack()
        self._last_kernel: Events = ()
        self._tiles_begun = self._peak_in_flight = self._host_waits = 0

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
                self._in_flight -= len(self._unpacked) + len(self._unlaunched)
                self._progress()

    def report(self) -> WorkerReport:
        load, transfers, plan = self._load, self._transfers, self._plan
        panels = len(self._caches["a"]), len(self._caches["b"])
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
            host_waits=self._host_waits,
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
        if slice_index == 0:
            self._accumulators[tile] = self._begin_tile(tile)
        accumulator = self._accumulators[tile]
        step = Step(tile, slice_index, slice_index == self._tiling.slices - 1, accumulator)
        with self._changed:
            self._in_flight += 1
            self._peak_in_flight = max(self._peak_in_flight, self._in_flight)
            self._unpacked.append(step)
        if step.is_last:
            del self._accumulators[tile]
        for side in ("a", "b"):
            step.operands.append(self._fetch_panel(side, step))
        if slice_index == 0 and self._problem.beta != 0 and not accumulator.merged_on_host:
            window, direct = (
                cast(Matrix, tile_window(self._problem, tile)),
                self._plan.routes.direct_c,
            )
            buffer, pitch = accumulator.buffer, accumulator.pitch
            step.c_upload = self._transfers.upload(tile, window, buffer, pitch, direct, after=())

    def _begin_tile(self, tile: Tile) -> Accumulator:
        ordinal, plan = self._tiles_begun, self._plan
        self._tiles_begun += 1
        pitch = round_up(tile.columns, plan.kernel.column_multiple)
        on_host = plan.routes.merges_on_host(ordinal)
        buffer = self._free_c_buffers.popleft()
        return Accumulator(buffer, ordinal % plan.lanes, pitch, on_host, Counter())

    def _fetch_panel(self, side: Side, step: Step) -> Operand:
        kernel, tile, slice_index = self._plan.kernel, step.tile, step.slice_index
        if side == "a":
            extent, multiple = tile.rows, kernel.row_multiple
        else:
            extent, multiple = tile.columns, kernel.column_multiple
        index, count = self._tiling.panel_of(side, tile)
        depth = self._tiling.depth_of(slice_index)
        number, missing = self._caches[side].place(index, slice_index)
        slot = self._panel_slots[side][number]
        padded = round_up(extent, multiple), round_up(depth, kernel.depth_multiple)
        is_grouped = self._tiling.group > 1
        panel = (
            PanelGroup(slot.memory, *padded, count, extent)
            if is_grouped
            else Panel(slot.memory, *padded)
        )
        if not missing:
            return Operand(side, slot, panel)
        if side == "b" and self._tiling.has_one_panel(tile) and (a := step.operands[0]).raw:
            step.operands[0] = a._replace(frees_raw=False)
            return a._replace(side=side, slot=slot, panel=panel)

        window, depth_contiguous = panel_window(self._problem, self._whole, side, tile, slice_index)
        layout, kept = (extent, depth, depth_contiguous), self._kept.get(side)
        stored = cast(Matrix, window)  # whatever is kept is real
        parts, pitch = (list(kept.parts_of(stored)), kept.pitch) if kept else ([], 0)
        if self._packs_windows and parts and parts[0].rows.stop == len(stored):
            in_place = RawWindow(parts[0].buffer, *layout, parts[0].offset, pitch)
            return Operand(side, slot, panel, in_place, Upload())
        buffer, last_use = self._free_raw.popleft()
        direct, after = self._direct[side], self._after(last_use)
        if parts:
            upload = self._transfers.assemble(tile, stored, parts, pitch, buffer, direct, after)
        else:
            upload = self._transfers.upload(tile, window, buffer, window.shape[1], direct, after)
        return Operand(side, slot, panel, RawPanel(buffer, *layout), upload, frees_raw=True)

    def _advance(self, may_wait: bool = True) -> bool:
        """Take one step to its next stage, and tell whether there was one to take."""
        certificate = self._unlaunched[0].certificate if self._unlaunched else None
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

    def _can_pack(self, step: Step) -> bool:
        is_staged = all(up.staging is None or up.staging.ended.is_set for up in step.uploads)
        return is_staged and all(map(self._link.is_complete, self._awaited_uploads(step)))

    def _awaited_uploads(self, step: Step) -> Events:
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
        for operand in step.operands:
            self._pack_panel(step, operand)
        if self._plan.emulates:
            a, b = (operand.panel for operand in step.operands)
            step.certificate = self._link.certify(cast(EmulatingKernel, self._kernel), a, b)
        self._unlaunched.append(self._unpacked.popleft())
        if step.certificate is None:
            self._launch()

    def _launch(self) -> None:
        if self._stopped():
            raise InterruptedError
        step = self._unlaunched[0]
        (a, b), (buffer, lane, _, merged_on_host, flops_by_reason) = step.operands, step.accumulator
        needed = [] if self._plan.simple_queuing else [*self._last_kernel]
        first_beta = 0.0 if merged_on_host else self._problem.beta
        beta = 1.0 if step.slice_index else first_beta
        product = Product(a.panel, b.panel, buffer, self._problem.alpha, beta)
        flops = 2 * step.tile.area * self._tiling.depth_of(step.slice_index)
        if (certificate := step.certificate) is None:
            needed += [
                *(step.c_upload.events if step.c_upload else ()),
                *a.slot.packed,
                *b.slot.packed,
            ]
            event = self._link.multiply(
                cast(Kernel, self._kernel), lane, product, self._after(needed)
            )
        else:
            self._link.wait([certificate.event])  # the uploads and the packing came before it
            self._free_raw += [(one.raw.buffer, ()) for one in (a, b) if one.raw and one.frees_raw]
            kernel, scratch = cast(EmulatingKernel, self._kernel), self._scratch[0]
            event = self._link.multiply_certified(
                kernel, product, certificate, scratch, self._after(needed)
            )
            flops_by_reason[certificate.reason] += flops
        is_emulated = certificate is not None and certificate.reason is None
        self._recorder.on_device("emulate" if is_emulated else "multiply", step.tile, event, flops)
        a.slot.readers[lane] = b.slot.readers[lane] = event
        self._last_kernel = [event]
        step.events.append(event)
        self._retirer.start([partial(self._retire, step)])
        self._unlaunched.popleft()

    def _pack_panel(self, step: Step, operand: Operand) -> None:
        side, slot, panel, raw, upload, frees_raw = operand
        if raw is None or upload is None:
            return
        while any(slot is used.slot for earlier in self._unlaunched for used in earlier.operands):
            self._launch()  # the slot's last panel must have all its readers first
        after = self._after([*upload.events, *slot.readers.values()])
        is_in_place = isinstance(raw, RawWindow)
        kernel = (
            cast(StackingKernel, self._kernel).for_panel_groups() if is_in_place else self._kernel
        )
        slot.packed, slot.readers = [self._link.pack(kernel, side, raw, panel, after)], {}
        size_bytes = (
            self._tiling.panel_of(side, step.tile)[1] * raw.extent * raw.depth * DOUBLE_BYTES
        )
        self._recorder.on_device("pack", step.tile, slot.packed[0], size_bytes)
        step.events += slot.packed
        if frees_raw and not self._plan.emulates:
            self._free_raw.append((raw.buffer, slot.packed))

    def _after(self, events: Events) -> Events:
        """Return the events for a command to wait for. Without simple queuing, wait here."""
        if self._plan.simple_queuing or not events:
            return events
        self._host_waits += 1
        self._link.wait(events)
        return ()

    def _await_unlaunched(self) -> None:
        """Wait for what was begun of the steps that a stopped run never launched."""
        for step in self._unpacked:
            for upload in step.uploads:
                if upload.staging is not None:
                    upload.staging.ended.wait()
        if self._stopped():
            self._link.drain()

    # The retirer thread, and whichever thread ends a tile's writing.

    def _retire(self, step: Step) -> None:
        try:
            self._link.wait(step.events)
            if step.is_last and self._failure is None and self._queue.begin_write(step.tile):
                self._write(step.tile, step.accumulator)
        except BaseException as error:
            self._fail(error)
            self._link.drain()
        with self._changed:
            self._in_flight -= 1
            self._progress()

    def _write(self, tile: Tile, accumulator: Accumulator) -> None:
        routes, transfers = self._plan.routes, self._transfers
        buffer, _, pitch, merged_on_host, _ = accumulator
        beta = self._problem.beta if merged_on_host else 0.0
        then = partial(self._written, accumulator)
        writeback = Writeback(tile, tile_window(self._problem, tile), buffer, pitch, beta, then)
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
        self, accumulator: Accumulator, writeback: Writeback, error: BaseException | None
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
                    self._flops_by_reason += accumulator.flops_by_reason
                self._free_c_buffers.append(writeback.buffer)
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
        in_use = self._unpacked, self._unlaunched, self._accumulators, self._panel_slots
        for holder in (*in_use, self._free_raw, self._free_c_buffers, self._scratch, self._kept):
            holder.clear()
        self._at_end.close()
        self._queue.leave(self._load, self._failure)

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
