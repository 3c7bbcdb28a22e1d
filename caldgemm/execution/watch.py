"""Observation of calls as they run: their progress, their plans and a timeline of their work."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from caldgemm.interfaces.device import Event, Link
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Tile

Stage = Literal["stage", "upload", "pack", "multiply", "emulate", "download", "merge", "blas"]
ARITHMETIC: tuple[Stage, ...] = ("multiply", "emulate", "blas")


class Span(NamedTuple):
    """One operation. Times are `time.perf_counter`'s; a device's come from its events."""

    worker: str
    stage: Stage
    start: float
    end: float
    tile: Tile  # on whose behalf
    amount: int  # flops for arithmetic, and otherwise bytes


def busy_seconds(spans: Iterable[Span]) -> float:
    """Sum the workers' busy time. A worker's spans that run side by side count once."""
    seconds = 0.0
    reached: dict[str, float] = {}
    for span in sorted(spans, key=lambda span: span.start):
        start = max(span.start, reached.get(span.worker, span.start))
        if span.end > start:
            seconds += span.end - start
            reached[span.worker] = span.end
    return seconds


@dataclass
class Watch:
    timed: bool = False  # whether to record spans
    is_warm_up: bool = False  # if so, the planner learns nothing from the calls
    progress: Callable[[int], None] | None = None  # given each finished tile's flops, on any thread
    spans: list[Span] = field(default_factory=list)
    plans: list[Plan] = field(default_factory=list)


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


def current_watch() -> Watch | None:
    return _watch.get()


@contextmanager
def watching(watch: Watch) -> Iterator[Watch]:
    """Make the calls that this thread makes or submits in the block report to `watch`."""
    token = _watch.set(watch)
    try:
        yield watch
    finally:
        _watch.reset(token)


class Recorder:
    """One worker's spans, if the watch is timed."""

    def __init__(self, worker: str, watch: Watch | None) -> None:
        self._worker = worker
        self._spans = watch.spans if watch is not None and watch.timed else None
        self._events: list[tuple[Stage, Tile, Event, int]] = []

    def on_host(self, stage: Stage, tile: Tile, start: float, amount: int) -> None:
        """Record a host operation that ends now."""
        if self._spans is not None:
            self._spans.append(Span(self._worker, stage, start, time.perf_counter(), tile, amount))

    def on_device(self, stage: Stage, tile: Tile, event: Event, amount: int) -> None:
        if self._spans is not None:
            self._events.append((stage, tile, event, amount))

    def finish(self, link: Link) -> None:
        """Read the events' times, once all are complete."""
        if self._spans is None:
            return
        times = link.times([event for _, _, event, _ in self._events])
        for (stage, tile, _, amount), (start, end) in zip(self._events, times, strict=True):
            self._spans.append(Span(self._worker, stage, start, end, tile, amount))
