"""Copies of host windows to and from a device: direct, or staged by threads.

A device's command costs far more than handing a job to a thread. So a staged window crosses the
link in a few large chunks, each handled by one mover thread, while all the copier threads
fill or merge that chunk together.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from caldgemm.arrays import DOUBLE_BYTES, Matrix, ceil_div
from caldgemm.cpu.views import Sink, Source
from caldgemm.execution.device_state import RunResources
from caldgemm.execution.kept import KeptCopy
from caldgemm.execution.watch import Recorder, Stage
from caldgemm.interfaces.device import Event, Events, Link
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.planning.tiling import Tile
from caldgemm.system.threads import Jobs

_FILL_BYTES = 1 << 30  # of a kept array go up between two checks for Ctrl-C


@dataclass(frozen=True)
class Upload:
    """An upload in progress: events for direct copies, and host jobs for staged ones."""

    events: Events = ()
    staging: Jobs | None = None

    def wait(self, link: Link) -> None:
        if self.staging is not None:
            self.staging.wait()
        link.wait(self.events)


@dataclass
class Writeback:
    """One finished tile on its way into C."""

    tile: Tile
    window: Sink
    sums: DeviceMatrix
    beta: float  # for the host to apply
    then: Callable[["Writeback", BaseException | None], None]
    is_transposed: bool = False  # a Destination that the host stores column by column
    touched: bool = False  # whether C may have changed


class Transfers:
    def __init__(
        self, resources: RunResources, recorder: Recorder, cancelled: Callable[[], bool]
    ) -> None:
        self._link, self._finisher = resources.link, resources.finisher
        self._copiers = resources.copiers
        self._recorder, self._cancelled = recorder, cancelled
        self._up, self._down = resources.up, resources.down
        self._awaiting_buffer = threading.Lock()  # as for a direction: only one mover spins
        self._counting = threading.Lock()
        self.copy_seconds = 0.0
        self.bytes_up = self.bytes_down = self.bytes_mapped = 0
        self.bytes_staged_up = self.bytes_staged_down = 0

    def upload(
        self, tile: Tile, window: Source, target: DeviceMatrix, direct: bool, after: Events = ()
    ) -> Upload:
        """Start copying a window to the device, once `after` has finished with the target."""
        size_bytes = window.size * DOUBLE_BYTES
        self.bytes_up += size_bytes
        if direct:
            event = self._link.upload(cast(Matrix, window), target, after)
            self._recorder.on_device("upload", tile, event, size_bytes)
            return Upload([event])
        self.bytes_staged_up += size_bytes
        parts = self._up.parts_of(window, target)
        jobs = [partial(self._stage_up, tile, part, place, after) for part, place in parts]
        return Upload(staging=self._up.movers.start(jobs))

    def fill(self, copy: KeptCopy, direct: bool) -> None:
        """Upload what a kept array's copy still lacks, and wait for it."""
        most_rows = ceil_div(_FILL_BYTES, copy.array.row_bytes)
        if (version := copy.array.version) != copy.version:
            copy.filled_rows, copy.version = 0, version
        while (top := copy.filled_rows) < copy.rows:
            self._check_running()
            window = copy.array.rows[top : top + most_rows]
            part = next(copy.parts_of(window))
            tile = Tile(0, 0, top, 0, *part.shape)
            self.upload(tile, window[: len(part)], part, direct).wait(self._link)
            copy.filled_rows += len(part)

    def assemble(
        self,
        tile: Tile,
        window: Source,
        kept_parts: Sequence[DeviceMatrix],
        target: DeviceMatrix,
        direct: bool,
        after: Events,
    ) -> Upload:
        """Start to put a window together, from any kept first rows and then from the host."""
        events, top, (height, width) = [], 0, window.shape
        for part in kept_parts:
            events.append(self._link.copy(part, target[top : top + len(part)], after))
            top += len(part)
        if top == height:
            return Upload(events)
        rest = self.upload(tile, window[top:height, 0:width], target[top:], direct, after)
        return Upload([*events, *rest.events], rest.staging)

    def download(self, writeback: Writeback, in_turn: bool) -> None:
        """Download a tile straight into C, by the device's copy engine.

        Certificates cross that engine too, in order. So a run that has them enqueues each
        download only `in_turn`, when the last has ended.
        """
        started = None if in_turn else self._start_download(writeback)
        self._finisher.start(
            [lambda: self._link.wait([started or self._start_download(writeback)])],
            then=partial(writeback.then, writeback),
        )

    def download_and_merge(self, writeback: Writeback) -> None:
        with self._counting:
            self.bytes_down += writeback.window.nbytes
        self.bytes_staged_down += writeback.window.nbytes
        jobs = [
            partial(self._stage_down, writeback, part, sums)
            for part, sums in self._down.parts_of(writeback.window, writeback.sums)
        ]
        self._down.movers.start(jobs, then=partial(writeback.then, writeback))

    def map_and_merge(self, writeback: Writeback) -> None:
        """Merge a tile from a buffer in host-visible memory, with no copy on the link."""
        self.bytes_mapped += writeback.window.nbytes
        work = partial(self._merge_mapped, writeback)
        self._finisher.start([work], then=partial(writeback.then, writeback))

    def _start_download(self, writeback: Writeback) -> Event:
        self._check_running()
        window = cast(Matrix, writeback.window)
        event = self._link.download(window, writeback.sums)
        writeback.touched = True
        with self._counting:
            self.bytes_down += window.nbytes
        self._recorder.on_device("download", writeback.tile, event, window.nbytes)
        return event

    def _stage_up(self, tile: Tile, part: Source, target: DeviceMatrix, after: Events) -> None:
        self._check_running()
        with self._up.chunk_for(part) as staged:
            self._copy("stage", tile, staged, part, beta=0.0)
            if after:  # here, so that the link's queue stays open to other chunks
                with self._awaiting_buffer:
                    self._link.wait(after)
            event = self._link.upload(staged, target)
            self._recorder.on_device("upload", tile, event, staged.nbytes)
            with self._up.awaiting:
                self._link.wait([event])

    def _stage_down(self, writeback: Writeback, part: Sink, sums: DeviceMatrix) -> None:
        self._check_running()
        with self._down.chunk_for(part) as staged:
            event = self._link.download(staged, sums)
            self._recorder.on_device("download", writeback.tile, event, staged.nbytes)
            with self._down.awaiting:
                self._link.wait([event])
            self._merge(writeback, part, staged)

    def _merge_mapped(self, writeback: Writeback) -> None:
        with self._link.mapped(writeback.sums) as result:
            self._merge(writeback, writeback.window, result)

    def _merge(self, writeback: Writeback, part: Sink, result: Matrix) -> None:
        self._check_running()
        writeback.touched = True
        if writeback.is_transposed:  # the copiers write along rows
            part, result = part.T, result.T
        self._copy("merge", writeback.tile, part, result, writeback.beta)

    def _copy(self, stage: Stage, tile: Tile, target: Sink, source: Source, beta: float) -> None:
        # Staging comes first, since the device waits for it.
        effort = self._copiers.merge(target, source, beta, urgent=stage == "stage")
        with self._counting:
            self.copy_seconds += effort.thread_seconds
        self._recorder.on_host(stage, tile, time.perf_counter() - effort.seconds, target.nbytes)

    def _check_running(self) -> None:
        if self._cancelled():
            raise InterruptedError
