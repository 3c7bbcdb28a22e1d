"""Recording a device worker's operations for a timed Watch."""

import time

import pyopencl as cl

from caldgemm.backends.opencl.link import Link
from caldgemm.execution.watch import Span, Stage, Watch
from caldgemm.planning.tiling import Tile


class Recorder:
    """Does nothing unless the watch is timed."""

    def __init__(self, worker: str, watch: Watch | None) -> None:
        self._worker = worker
        self._spans = watch.spans if watch is not None and watch.timed else None
        self._events: list[tuple[Stage, Tile, cl.Event, int]] = []

    def on_host(self, stage: Stage, tile: Tile, start: float, amount: int) -> None:
        """An operation that ends now."""
        if self._spans is not None:
            self._spans.append(Span(self._worker, stage, start, time.perf_counter(), tile, amount))

    def on_device(self, stage: Stage, tile: Tile, event: cl.Event, amount: int) -> None:
        if self._spans is not None:
            self._events.append((stage, tile, event, amount))

    def finish(self, link: Link) -> None:
        """Read the events' times, once all are complete."""
        if self._spans is None:
            return
        offset = link.clock_offset()
        for stage, tile, event, amount in self._events:
            start, end = (offset + 1e-9 * at for at in (event.profile.start, event.profile.end))
            self._spans.append(Span(self._worker, stage, start, end, tile, amount))
