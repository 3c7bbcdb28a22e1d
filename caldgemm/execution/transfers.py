"""Moving windows of host matrices to and from one device: directly, or staged by host threads."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import numpy as np
import pyopencl as cl

from caldgemm.execution.station import Equipment
from caldgemm.execution.threads import Jobs
from caldgemm.execution.timeline import Recorder
from caldgemm.opencl.link import Events
from caldgemm.planning.tiling import Tile
from caldgemm.views import DOUBLE_BYTES, Matrix, ceil_div, cuts, merge

# Smaller chunks cost more in Python than sharing them among threads saves.
_SMALLEST_CHUNK_ELEMENTS = (2 << 20) // DOUBLE_BYTES


@dataclass
class Upload:
    """Its events are all there once the copy threads, if any, are done."""

    events: list[cl.Event] = field(default_factory=list)
    staging: Jobs | None = None

    @property
    def enqueued(self) -> bool:
        return self.staging is None or self.staging.done

    def await_enqueued(self) -> Events:
        if self.staging is not None:
            self.staging.wait()
        return self.events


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


@dataclass
class _Chunk:
    memory: Matrix
    upload: cl.Event | None = None  # which may still be reading it


class Transfers:
    def __init__(
        self, equipment: Equipment, recorder: Recorder, cancelled: Callable[[], bool]
    ) -> None:
        self._link, self._copiers = equipment.link, equipment.copiers
        self._finisher = equipment.finisher
        self._recorder, self._cancelled = recorder, cancelled
        self._chunk_elements = equipment.staging[0].size if equipment.staging else 1 << 20
        self._chunks: SimpleQueue[_Chunk] = SimpleQueue()
        for memory in equipment.staging:
            self._chunks.put(_Chunk(memory))
        self._counting = threading.Lock()
        self.bytes_up = self.bytes_down = self.bytes_mapped = self.bytes_staged = 0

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
        # A chunk that queued behind `after` would hold up a copy thread instead of this one.
        self._link.wait(after)
        self._count_staged(size_bytes)
        upload = Upload()
        jobs = [
            partial(self._stage_up, tile, part, buffer, offset, pitch, upload.events)
            for part, offset in self._parts(window, pitch)
        ]
        upload.staging = self._copiers.start(jobs, urgent=True)
        return upload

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
        self._count_staged(writeback.window.nbytes)
        jobs = [
            partial(self._stage_down, writeback, part, offset)
            for part, offset in self._parts(writeback.window, writeback.pitch)
        ]
        self._copiers.start(jobs, then=partial(writeback.then, writeback))

    def map_and_merge(self, writeback: Writeback) -> None:
        """From a buffer in host-visible memory, with no copy on the link."""
        self.bytes_mapped += writeback.window.nbytes
        work = partial(self._merge_mapped, writeback)
        self._finisher.start([work], then=partial(writeback.then, writeback))

    def _stage_up(
        self,
        tile: Tile,
        part: Matrix,
        buffer: cl.Buffer,
        offset: int,
        pitch: int,
        events: list[cl.Event],
    ) -> None:
        if self._cancelled():
            return
        chunk = self._chunks.get()
        try:
            staged = self._vacate(chunk, part)
            start = time.perf_counter()
            np.copyto(staged, part, casting="unsafe")
            self._recorder.on_host("stage", tile, start, staged.nbytes)
            chunk.upload = self._link.upload(staged, buffer, offset, pitch)
            events.append(chunk.upload)
            self._recorder.on_device("upload", tile, chunk.upload, staged.nbytes)
        finally:
            self._chunks.put(chunk)

    def _stage_down(self, writeback: Writeback, part: Matrix, offset: int) -> None:
        if self._cancelled():
            raise InterruptedError
        chunk = self._chunks.get()
        try:
            staged = self._vacate(chunk, part)
            event = self._link.download(staged, writeback.buffer, offset, writeback.pitch)
            self._recorder.on_device("download", writeback.tile, event, staged.nbytes)
            self._link.wait([event])
            self._merge(writeback, part, staged)
        finally:
            self._chunks.put(chunk)

    def _merge_mapped(self, writeback: Writeback) -> None:
        window = writeback.window
        with self._link.mapped(writeback.buffer, window.shape[0], writeback.pitch) as result:
            rows_each = ceil_div(self._part_elements(window), window.shape[1])
            jobs = [
                partial(self._merge, writeback, window[rows], result[rows, : window.shape[1]])
                for rows in cuts(window.shape[0], rows_each)
            ]
            self._copiers.start(jobs).wait()

    def _merge(self, writeback: Writeback, part: Matrix, result: Matrix) -> None:
        writeback.touched = True
        start = time.perf_counter()
        merge(part, result, writeback.beta)
        self._recorder.on_host("merge", writeback.tile, start, part.nbytes)

    def _vacate(self, chunk: _Chunk, part: Matrix) -> Matrix:
        """The chunk in the shape of `part`, once the link has finished with it."""
        earlier, chunk.upload = chunk.upload, None
        if earlier is not None:
            self._link.wait([earlier])
        return chunk.memory[: part.size].reshape(part.shape)

    def _part_elements(self, window: Matrix) -> int:
        shared = max(ceil_div(window.size, self._copiers.size), _SMALLEST_CHUNK_ELEMENTS)
        return min(shared, self._chunk_elements)

    def _parts(self, window: Matrix, pitch: int) -> Iterator[tuple[Matrix, int]]:
        """Pieces that each fit a chunk, with their offsets on the device."""
        elements = self._part_elements(window)
        for rows in cuts(window.shape[0], max(1, elements // window.shape[1])):
            for columns in cuts(window.shape[1], elements):
                yield window[rows, columns], rows.start * pitch + columns.start

    def _count_staged(self, size_bytes: int) -> None:
        with self._counting:
            self.bytes_staged += size_bytes
