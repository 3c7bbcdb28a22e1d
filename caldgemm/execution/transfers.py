"""Transfers move windows of host matrices to and from a device: directly, or staged by threads.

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
from caldgemm.cpu.views import Source, Target
from caldgemm.execution.kept import KeptCopy, Part
from caldgemm.execution.resources import RunResources
from caldgemm.execution.watch import Recorder, Stage
from caldgemm.interfaces.device import Buffer, Event, Events
from caldgemm.planning.tiling import Tile
from caldgemm.system.threads import Jobs

_FILL_BYTES = 1 << 30  # of a kept array go up between two checks for Ctrl-C


@dataclass(frozen=True)
class Upload:
    """An upload in progress has events for direct copies, and host jobs for staged ones."""

    events: Events = ()
    staging: Jobs | None = None


@dataclass
class Writeback:
    """A writeback is one finished tile on its way into C."""

    tile: Tile
    window: Target
    buffer: Buffer
    pitch: int
    beta: float  # for the host to apply
    then: Callable[["Writeback", BaseException | None], None]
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
        self,
        tile: Tile,
        window: Source,
        buffer: Buffer,
        pitch: int,
        direct: bool,
        after: Events,
        start: int = 0,
    ) -> Upload:
        """Start copying a window into a buffer, once `after` has finished with that buffer."""
        size_bytes = window.size * DOUBLE_BYTES
        self.bytes_up += size_bytes
        if direct:
            event = self._link.upload(cast(Matrix, window), buffer, start, pitch, after)
            self._recorder.on_device("upload", tile, event, size_bytes)
            return Upload([event])
        self.bytes_staged_up += size_bytes
        jobs = [
            partial(self._stage_up, tile, part, buffer, start + offset, pitch, after)
            for part, offset in self._up.parts_of(window, pitch)
        ]
        return Upload(staging=self._up.movers.start(jobs))

    def fill(self, copy: KeptCopy, direct: bool) -> None:
        """Upload what a kept array's copy still lacks, and wait for it."""
        most_rows = ceil_div(_FILL_BYTES, copy.array.row_bytes)
        if (version := copy.array.version) != copy.version:
            copy.filled_rows, copy.version = 0, version
        while (top := copy.filled_rows) < copy.rows:
            self._check_running()
            window = copy.array.rows[top : top + most_rows]
            rows, buffer, start = next(copy.parts_of(window))
            tile = Tile(0, 0, top, 0, rows.stop, copy.pitch)
            upload = self.upload(tile, window[rows], buffer, copy.pitch, direct, (), start)
            if upload.staging is not None:
                upload.staging.wait()
            self._link.wait(upload.events)
            copy.filled_rows += rows.stop

    def assemble(
        self,
        tile: Tile,
        window: Matrix,
        parts: Sequence[Part],
        pitch: int,
        buffer: Buffer,
        direct: bool,
        after: Events,
    ) -> Upload:
        """Start to make a window dense in a buffer, from its kept parts and then from the host."""
        height, width = window.shape
        events = [
            self._link.copy(
                source, start, pitch, window[rows].shape, buffer, rows.start * width, after
            )
            for rows, source, start in parts
        ]
        if (top := parts[-1].rows.stop) == height:
            return Upload(events)
        rest = self.upload(tile, window[top:], buffer, width, direct, after, top * width)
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
            partial(self._stage_down, writeback, part, offset)
            for part, offset in self._down.parts_of(writeback.window, writeback.pitch)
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
        event = self._link.download(window, writeback.buffer, 0, writeback.pitch)
        writeback.touched = True
        with self._counting:
            self.bytes_down += window.nbytes
        self._recorder.on_device("download", writeback.tile, event, window.nbytes)
        return event

    def _stage_up(
        self, tile: Tile, part: Source, buffer: Buffer, offset: int, pitch: int, after: Events
    ) -> None:
        self._check_running()
        with self._up.chunk_for(part) as staged:
            self._copy("stage", tile, staged, part, beta=0.0)
            if after:  # here, so that the link's queue stays open to other chunks
                with self._awaiting_buffer:
                    self._link.wait(after)
            event = self._link.upload(staged, buffer, offset, pitch)
            self._recorder.on_device("upload", tile, event, staged.nbytes)
            with self._up.awaiting:
                self._link.wait([event])

    def _stage_down(self, writeback: Writeback, part: Target, offset: int) -> None:
        self._check_running()
        with self._down.chunk_for(part) as staged:
            event = self._link.download(staged, writeback.buffer, offset, writeback.pitch)
            self._recorder.on_device("download", writeback.tile, event, staged.nbytes)
            with self._down.awaiting:
                self._link.wait([event])
            self._merge(writeback, part, staged)

    def _merge_mapped(self, writeback: Writeback) -> None:
        rows, columns = writeback.window.shape
        with self._link.mapped(writeback.buffer, rows, writeback.pitch) as result:
            self._merge(writeback, writeback.window, result[:, :columns])

    def _merge(self, writeback: Writeback, part: Target, result: Matrix) -> None:
        self._check_running()
        writeback.touched = True
        self._copy("merge", writeback.tile, part, result, writeback.beta)

    def _copy(self, stage: Stage, tile: Tile, target: Target, source: Source, beta: float) -> None:
        # Staging comes first, since the device waits for it.
        effort = self._copiers.merge(target, source, beta, urgent=stage == "stage")
        with self._counting:
            self.copy_seconds += effort.thread_seconds
        self._recorder.on_host(stage, tile, time.perf_counter() - effort.seconds, target.nbytes)

    def _check_running(self) -> None:
        if self._cancelled():
            raise InterruptedError
