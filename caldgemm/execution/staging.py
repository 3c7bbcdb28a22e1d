"""The way of unpinned memory to and from one device, through pinned chunks and host threads."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from caldgemm.arrays import Matrix, ceil_div, cuts, round_up
from caldgemm.cpu.copiers import Copiers
from caldgemm.cpu.views import Sink, Source
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.planning.model import chunks_each_way
from caldgemm.system.threads import ThreadPool

Window = TypeVar("Window", Source, Sink)


class Direction:
    """One way of the link, with its own movers and chunks, so that neither starves the other."""

    def __init__(self, movers: ThreadPool, chunks: Sequence[Matrix]) -> None:
        self.movers = movers
        # Drivers spin while they wait, so one mover does and the others sleep.
        self.awaiting = threading.Lock()
        self._chunk_elements = chunks[0].size if chunks else 0
        self._free: SimpleQueue[Matrix] = SimpleQueue()
        for chunk in chunks:
            self._free.put(chunk)

    def parts_of(
        self, window: Window, on_device: DeviceMatrix
    ) -> Iterator[tuple[Window, DeviceMatrix]]:
        """Yield parts of the window that each fit a chunk, with their places on the device."""
        height, width = window.shape
        unit = 1 if isinstance(window, np.ndarray) else 2  # a view is cut between complex numbers
        most_columns = self._chunk_elements // min(unit, height)
        most_columns = width if width <= most_columns else most_columns // unit * unit
        count = ceil_div(height, max(unit, self._chunk_elements // width // unit * unit))
        for rows in cuts(height, round_up(ceil_div(height, count), unit)):
            for columns in cuts(width, most_columns):
                yield window[rows, columns], on_device[rows, columns]

    @contextmanager
    def chunk_for(self, part: Source | Sink) -> Iterator[Matrix]:
        chunk = self._free.get()
        try:
            yield chunk[: part.size].reshape(part.shape)
        finally:
            self._free.put(chunk)


class StagingThreads:
    """The copiers, and a mover for each chunk."""

    def __init__(self, copy_threads: int, cores: Sequence[int] = ()) -> None:
        self.copiers = Copiers(copy_threads, cores)
        self._uploaders = ThreadPool("caldgemm-upload", chunks_each_way(copy_threads), cores)
        self._downloaders = ThreadPool("caldgemm-download", chunks_each_way(copy_threads), cores)

    def directions(self, chunks: Sequence[Matrix]) -> tuple[Direction, Direction]:
        """Return the upload and download directions, with half of the chunks each."""
        return Direction(self._uploaders, chunks[::2]), Direction(self._downloaders, chunks[1::2])

    def close(self) -> None:
        for threads in (self._uploaders, self._downloaders, self.copiers):
            threads.close()
