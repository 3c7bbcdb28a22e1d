"""The host takes a routine's panels, as single-threaded BLAS and LAPACK calls on many cores.

A threaded BLAS would not do. Its threads spin while they wait for each other and long after each
call, so they and the copiers, which feed the devices at the same time, would hold each other up.
"""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from caldgemm.arrays import Matrix, ceil_div, cuts, round_up
from caldgemm.cpu import blas
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.errors import CaldgemmError, ThreadStartError
from caldgemm.planning.blas_pieces import PIECE_FLOPS_PER_THREAD
from caldgemm.report import BLAS_NAME, WorkerReport
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.threads import ThreadPool

T = TypeVar("T")

# LAPACK factors a block of this many flops on one core. A larger one is halved.
LEAF_FLOPS = 1 << 25
# Less work than this is not worth waking a thread for.
_SMALLEST_PIECE_FLOPS = 1 << 22
# A piece cannot be interrupted, and may share its core.
_LARGEST_PIECE_FLOPS = PIECE_FLOPS_PER_THREAD // 4
_PIECE_MULTIPLE = 8  # doubles in a line of the cache
_FLOPS_PER_LOAD = 16  # a thin product waits for memory about this long for each element
# OpenBLAS has buffers for a limited number of callers.
_MOST_THREADS = 32


class Step(NamedTuple):
    """A step eliminates one panel. What trails it is the next panel, and then the rest."""

    panel: slice
    ahead: slice
    rest: slice


def steps_of(order: int, width: int, backwards: bool = False) -> list[Step]:
    def span(start: int, stop: int) -> slice:
        start, stop = min(start, order), min(stop, order)
        return slice(order - stop, order - start) if backwards else slice(start, stop)

    return [
        Step(span(end - width, end), span(end, end + width), span(end + width, order))
        for end in range(width, order + width, width)
    ]


class Host:
    """The host has the methods of a `Call`, so a routine can factor its own panels, by halves."""

    def __init__(self, threads: int, cores: Collection[int]) -> None:
        self.host, self._threads = self, min(threads, _MOST_THREADS)
        # A panel and an update may each share out their work, and neither waits for the other's.
        self._pool = ThreadPool("caldgemm-lapack", 2 * self._threads, cores)
        self._work: list[tuple[int, float]] = []  # flops and seconds
        self.is_stopped = False

    def steps(self, order: int) -> list[Step]:
        return steps_of(order, max(1, ceil_div(order, 2)))

    def look_ahead(self, panel: Callable[[], T], update: Callable[[], object]) -> T:
        update()
        return panel()

    def subtract(self, c: Matrix, a: Matrix, b: Matrix, lower: bool = False) -> None:
        """Set c = c - a b. With `lower`, b is a's transpose and only that triangle changes."""
        if not lower and len(c) < c.shape[1]:
            c, a, b = c.T, b.T, a.T

        def subtract_rows(rows: slice) -> None:
            columns = slice(0, rows.start if lower else c.shape[1])
            if columns.stop:
                blas.gemm(-1.0, a[rows], b[:, columns], 1.0, c[rows, columns])
            if lower:
                blas.syrk(-1.0, a[rows], 1.0, c[rows, rows], "lower")

        if c.size:
            flops = (1 if lower else 2) * b.size
            self.share(len(c), flops, subtract_rows, max(2 * b.size, _FLOPS_PER_LOAD * len(b)))

    def share(
        self, count: int, flops_each: int, function: Callable[[slice], object], cost_each: int = 0
    ) -> None:
        """Call a function on slices of the rows or columns, side by side.

        `cost_each` is the time that one takes, in flops, if that is more than its own flops.
        """
        cost = max(1, flops_each, cost_each)
        even = round_up(ceil_div(count, self._threads), _PIECE_MULTIPLE)
        length = min(max(even, _SMALLEST_PIECE_FLOPS // cost), _LARGEST_PIECE_FLOPS // cost)
        pieces = [partial(self._on_one_core, function, cut) for cut in cuts(count, max(1, length))]
        self.counted(count * flops_each, partial(self._run_all, pieces))

    def run(self, flops: int, function: Callable[[Matrix], T], block: Matrix) -> T:
        return self.counted(flops, partial(self._on_one_core, function, block))

    def counted(self, flops: int, function: Callable[[], T]) -> T:
        """Call a function, and add its work to the report."""
        start = time.perf_counter()
        result = function()
        self._work.append((flops, time.perf_counter() - start))
        return result

    def reports(self) -> list[WorkerReport]:
        if not self._work:
            return []
        flops, seconds = sum(one for one, _ in self._work), sum(one for _, one in self._work)
        threads = self._threads
        return [
            WorkerReport(name=BLAS_NAME, kind="blas", flops=flops, seconds=seconds, threads=threads)
        ]

    def close(self) -> None:
        self._pool.close()

    def _run_all(self, pieces: Sequence[Callable[[], object]]) -> None:
        waiting, threads = iter(pieces), min(len(pieces), self._threads)

        def work() -> None:
            for piece in waiting:
                piece()

        if threads > 1:
            with suppress(ThreadStartError):
                self._pool.start([work] * threads).wait()
        work()

    def _on_one_core(self, function: Callable[..., T], argument: object) -> T:
        if self.is_stopped:
            raise CaldgemmError("the call has ended")
        return BLAS_THREADS.call_with(1, lambda: RUNTIME.without_fork(function, argument))
