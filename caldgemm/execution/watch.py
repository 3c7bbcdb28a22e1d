"""Looking into calls as they run: their progress, their plans and a timeline of their work."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Tile

Stage = Literal["stage", "upload", "pack", "multiply", "download", "merge", "blas"]


class Span(NamedTuple):
    """One operation. Times are `time.perf_counter`'s; a device's come from its events."""

    worker: str
    stage: Stage
    start: float
    end: float
    tile: Tile  # on whose behalf
    amount: int  # flops for multiply and blas, and otherwise bytes


def busy_seconds(spans: Iterable[Span]) -> float:
    """Summed over the workers. A worker's spans that run side by side count once."""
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
    progress: Callable[[int], None] | None = None  # given each finished tile's flops, on any thread
    spans: list[Span] = field(default_factory=list)
    plans: list[Plan] = field(default_factory=list)


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


def current_watch() -> Watch | None:
    return _watch.get()


@contextmanager
def watching(watch: Watch) -> Iterator[Watch]:
    """Calls that this thread makes or submits in the block report to `watch`."""
    token = _watch.set(watch)
    try:
        yield watch
    finally:
        _watch.reset(token)
