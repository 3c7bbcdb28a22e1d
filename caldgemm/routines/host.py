"""The host takes a routine's panels, as single-threaded BLAS and LAPACK calls on many cores.

A threaded BLAS would not do. Its threads spin while they wait for each other and long after each
call, so they and the copiers, which feed the devices at the same time, would hold each other up.
"""

import ctypes
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from caldgemm.arrays import Matrix, ceil_div, cuts, round_up
from caldgemm.cpu import blas
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.errors import CaldgemmError, ThreadStartError
from caldgemm.planning.blas_pieces import PIECE_FLOPS_PER_THREAD
from caldgemm.report import BLAS_NAME, WorkerReport
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.threads import ThreadPool

T = TypeVar("T")

# Less work than this is not worth waking a thread for.
_SMALLEST_PIECE_FLOPS = 1 << 22
# A piece cannot be interrupted, and may share its core.
_LARGEST_PIECE_FLOPS = PIECE_FLOPS_PER_THREAD // 4
_PIECE_MULTIPLE = 8  # doubles in a line of the cache
_FLOPS_PER_LOAD = 16  # a thin product waits for memory about this long for each element
# OpenBLAS has buffers for a limited number of callers, and lu_panel.c has room for 64.
_MOST_THREADS = 32


class Host:
    """A host holds one call's threads, and counts their work."""

    def __init__(self, threads: int, cores: Collection[int]) -> None:
        self.threads = min(threads, _MOST_THREADS)
        self.stop = ctypes.c_bool(False)  # once this is set, no piece begins
        self.notes: set[str] = set()
        self._pool = ThreadPool("caldgemm-lapack", self.threads, cores)
        self._work: list[tuple[int, float]] = []  # flops and seconds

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

        if c.size and b.size:
            flops = (1 if lower else 2) * b.size
            self.share(len(c), flops, subtract_rows, max(2 * b.size, _FLOPS_PER_LOAD * len(b)))

    def share(
        self, count: int, flops_each: int, function: Callable[[slice], object], cost_each: int = 0
    ) -> None:
        """Call a function on slices of the rows or columns, side by side.

        `cost_each` is the time that one takes, in flops, if that is more than its own flops.
        """
        cost = max(1, flops_each, cost_each)
        even = round_up(ceil_div(count, self.threads), _PIECE_MULTIPLE)
        length = min(max(even, _SMALLEST_PIECE_FLOPS // cost), _LARGEST_PIECE_FLOPS // cost)
        pieces = [partial(function, cut) for cut in cuts(count, max(1, length))]
        self.run_all(count * flops_each, pieces[::-1])  # a triangle's last rows take longest

    def run_all(self, flops: int, pieces: Sequence[Callable[[], object]]) -> None:
        """Run the pieces side by side, or on this thread if no other can start."""
        waiting, threads = iter(pieces), min(len(pieces), self.threads)

        def work() -> None:
            for piece in waiting:
                self._limited(piece, 1)

        def share_work() -> None:
            if threads > 1:
                with suppress(ThreadStartError):
                    self._pool.start([work] * threads).wait()
            work()

        self.counted(flops, share_work)

    def run(self, flops: int, function: Callable[[], T], threads: int = 1) -> T:
        return self.counted(flops, partial(self._limited, function, threads))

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
        threads = self.threads
        return [
            WorkerReport(name=BLAS_NAME, kind="blas", flops=flops, seconds=seconds, threads=threads)
        ]

    def close(self) -> None:
        self._pool.close()

    def _limited(self, function: Callable[[], T], threads: int) -> T:
        if self.stop:
            raise CaldgemmError("the call has ended")
        return BLAS_THREADS.call_with(threads, lambda: RUNTIME.without_fork(function))
