"""Moving windows of host matrices to and from one device: directly, or staged by host threads.

An OpenCL command costs far more than handing a job to a thread. So a staged window crosses the
link in a few large chunks, each seen through by one mover thread, while several copier threads
fill or merge each chunk together.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import pyopencl as cl

from caldgemm.execution.copying import merge
from caldgemm.execution.station import Equipment
from caldgemm.execution.threads import Jobs, Pool
from caldgemm.execution.timeline import Recorder
from caldgemm.execution.watch import Stage
from caldgemm.opencl.link import Events
from caldgemm.planning.tiling import Tile
from caldgemm.views import DOUBLE_BYTES, Matrix, ceil_div, cuts

# What one copier takes at a time, in elements: 1 to 8 MiB. Each job costs a turn at the GIL.
_SMALLEST_JOB, _LARGEST_JOB = 1 << 17, 1 << 20


@dataclass(frozen=True)
class Upload:
    """A direct upload is an event to wait for. A staged one is over when its jobs are."""

    events: Events = ()
    staging: Jobs | None = None


@dataclass
class Writeback:
    """One finished tile on its way into C."""

    tile: Tile
    window: Matrix
    buffer: cl.Buffer
    pitch: int
    beta: float  # for the host to apply
    then: Callable[[Writeback, BaseException | None], None]
    touched: bool = False  # whether C may have changed


class _Direction:
    """Each way over the link has its own movers and chunks, so that neither starves the other."""

    def __init__(self, movers: Pool, chunks: Sequence[Matrix]) -> None:
        self.movers = movers
        # Drivers spin while they wait, so one mover does and the others sleep.
        self.awaiting = threading.Lock()
        self._chunk_elements = chunks[0].size if chunks else 0
        self._free: SimpleQueue[Matrix] = SimpleQueue()
        for chunk in chunks:
            self._free.put(chunk)

    def parts_of(self, window: Matrix, pitch: int) -> Iterator[tuple[Matrix, int]]:
        """Pieces that each fit a chunk, with their offsets on the device."""
        height, width = window.shape
        count = ceil_div(height, max(1, self._chunk_elements // width))
        for rows in cuts(height, ceil_div(height, count)):
            for columns in cuts(width, self._chunk_elements):
                yield window[rows, columns], rows.start * pitch + columns.start

    @contextmanager
    def chunk_for(self, part: Matrix) -> Iterator[Matrix]:
        chunk = self._free.get()
        try:
            yield chunk[: part.size].reshape(part.shape)
        finally:
            self._free.put(chunk)


class Transfers:
    def __init__(
        self,
        equipment: Equipment,
        operand_elements: int,
        recorder: Recorder,
        cancelled: Callable[[], bool],
    ) -> None:
        self._link, self._finisher = equipment.link, equipment.finisher
        self._copiers = equipment.copiers
        self._recorder, self._cancelled = recorder, cancelled
        half = len(equipment.staging) // 2
        self._up = _Direction(equipment.uploaders, equipment.staging[:half])
        self._down = _Direction(equipment.downloaders, equipment.staging[half:])
        # As large as still gives every copier a part of an operand.
        share = ceil_div(operand_elements, max(1, self._copiers.size))
        self._job_elements = min(max(share, _SMALLEST_JOB), _LARGEST_JOB)
        self._counting = threading.Lock()
        self.copy_seconds = 0.0
        self.bytes_up = self.bytes_down = self.bytes_mapped = 0
        self.bytes_staged_up = self.bytes_staged_down = 0

    def upload(
        self, tile: Tile, window: Matrix, buffer: cl.Buffer, pitch: int, direct: bool, after: Events
    ) -> Upload:
        """Start copying a window into a buffer, once `after` has finished with that buffer."""
        size_bytes = window.size * DOUBLE_BYTES
        self.bytes_up += size_bytes
        if direct:
            event = self._link.upload(window, buffer, 0, pitch, after)
            self._recorder.on_device("upload", tile, event, size_bytes)
            return Upload([event])
        self.bytes_staged_up += size_bytes
        jobs = [
            partial(self._stage_up, tile, part, buffer, offset, pitch, after)
            for part, offset in self._up.parts_of(window, pitch)
        ]
        return Upload(staging=self._up.movers.start(jobs))

    def download(self, writeback: Writeback) -> None:
        """Straight into C, by the device's copy engine."""
        window = writeback.window
        event = self._link.download(window, writeback.buffer, 0, writeback.pitch)
        writeback.touched = True
        self.bytes_down += window.nbytes
        self._recorder.on_device("download", writeback.tile, event, window.nbytes)
        wait = partial(self._link.wait, [event])
        self._finisher.start([wait], then=partial(writeback.then, writeback))

    def download_and_merge(self, writeback: Writeback) -> None:
        self.bytes_down += writeback.window.nbytes
        self.bytes_staged_down += writeback.window.nbytes
        jobs = [
            partial(self._stage_down, writeback, part, offset)
            for part, offset in self._down.parts_of(writeback.window, writeback.pitch)
        ]
        self._down.movers.start(jobs, then=partial(writeback.then, writeback))

    def map_and_merge(self, writeback: Writeback) -> None:
        """From a buffer in host-visible memory, with no copy on the link."""
        self.bytes_mapped += writeback.window.nbytes
        work = partial(self._merge_mapped, writeback)
        self._finisher.start([work], then=partial(writeback.then, writeback))

    def _stage_up(
        self, tile: Tile, part: Matrix, buffer: cl.Buffer, offset: int, pitch: int, after: Events
    ) -> None:
        self._check_running()
        with self._up.chunk_for(part) as staged:
            self._on_copiers("stage", tile, part, lambda rows: merge(staged[rows], part[rows]))
            event = self._link.upload(staged, buffer, offset, pitch, after)
            self._recorder.on_device("upload", tile, event, staged.nbytes)
            with self._up.awaiting:
                self._link.wait([event])

    def _stage_down(self, writeback: Writeback, part: Matrix, offset: int) -> None:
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

    def _merge(self, writeback: Writeback, part: Matrix, result: Matrix) -> None:
        def merge_rows(rows: slice) -> None:
            writeback.touched = True
            merge(part[rows], result[rows], writeback.beta)

        self._on_copiers("merge", writeback.tile, part, merge_rows)

    def _on_copiers(
        self, stage: Stage, tile: Tile, part: Matrix, copy: Callable[[slice], None]
    ) -> None:
        """Share the rows of `part` among the copiers, and wait."""
        height, width = part.shape

        def timed(rows: slice) -> None:
            self._check_running()
            start = time.perf_counter()
            copy(rows)
            with self._counting:
                self.copy_seconds += time.perf_counter() - start
            size_bytes = (rows.stop - rows.start) * width * DOUBLE_BYTES
            self._recorder.on_host(stage, tile, start, size_bytes)

        shares = list(cuts(height, ceil_div(height, ceil_div(part.size, self._job_elements))))
        if len(shares) == 1:
            timed(shares[0])
        else:
            jobs = [partial(timed, rows) for rows in shares]
            self._copiers.start(jobs, urgent=stage == "stage").wait()

    def _check_running(self) -> None:
        if self._cancelled():
            raise InterruptedError
