"""A routine's call divides its work between the engine and LAPACK, and leaves one report."""

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from caldgemm.arrays import Matrix, Uplo, ceil_div, cuts
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.engine import Engine
from caldgemm.engine.adaptive_planner import shape_of
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.engine import run_routine
from caldgemm.engine.scheduler import Scheduler
from caldgemm.errors import CaldgemmError, ThreadStartError
from caldgemm.execution.problem import Problem, imagined_problem
from caldgemm.planning.blas_pieces import PIECE_FLOPS_PER_THREAD
from caldgemm.report import BLAS_NAME, WorkerReport
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.threads import ThreadPool

T = TypeVar("T")
# Given an update that failed and its error, this finishes the update or raises.
Recover = Callable[[Exception, Problem], None]

# Wider panels give the CPU more flops, and narrower ones send the matrix over the link more often.
_WIDEST_PANEL = 1024
# A smaller matrix has at least this many panels, or two if they would be narrower than the next.
_FEWEST_PANELS = 4
_NARROWEST_PANEL = 32
# A LAPACK call cannot be interrupted, and runs at about half of DGEMM's rate.
_LAPACK_FLOPS_PER_THREAD = PIECE_FLOPS_PER_THREAD // 2


class Step(NamedTuple):
    """A step eliminates one panel. What trails it is the next panel, and then the rest."""

    panel: slice
    trailing: slice
    ahead: slice
    rest: slice


class Call:
    def __init__(
        self, scheduler: Scheduler, log: CallLog, blas_threads: int | None, recover: Recover | None
    ) -> None:
        self._scheduler, self._log, self._recover = scheduler, log, recover
        self.cores = scheduler.planner.cores
        self._threads = blas_threads or min(
            scheduler.planner.threads, RUNTIME.without_fork(BLAS_THREADS.current)
        )
        self._look_ahead = ThreadPool("caldgemm-panel", cores=self.cores)
        self._is_over = False

    def pays_to_multiply(self, problem: Problem) -> bool:
        """Say whether a device would take part in a product. Settings that cannot work raise."""
        with self._log.setting_up():
            plan = self._scheduler.preparation(self._log).plan(shape_of(problem, [False] * 3))
        return bool(plan.devices)

    def pays_to_factor(self, rows: int, columns: int) -> bool:
        """Say whether a device would still take the update halfway through a factorisation."""
        order = min(rows, columns)
        half = ceil_div(order, 2)
        return self._pays_to_update(rows - half, columns - half, self._width(order, rows))

    def pays_to_solve(self, order: int, right_sides: int) -> bool:
        """Say the same of a triangular solve."""
        return self._pays_to_update(order // 2, right_sides, self._width(order, order))

    def steps(self, order: int, rows: int = 0, backwards: bool = False) -> list[Step]:
        """Cut the diagonal into panels, which are `rows` high if they are not square."""
        width = self._width(order, max(order, rows))

        def span(start: int, stop: int) -> slice:
            start, stop = min(start, order), min(stop, order)
            return slice(order - stop, order - start) if backwards else slice(start, stop)

        return [
            Step(span(end - width, end), span(end, order), span(end, far), span(far, order))
            for end in range(width, order + width, width)
            for far in [end + width]
        ]

    def column_pieces(self, columns: int, flops_each: int) -> Iterator[slice]:
        """Cut columns into pieces that LAPACK finishes soon enough for Ctrl-C."""
        return cuts(columns, max(1, self._threads * _LAPACK_FLOPS_PER_THREAD // flops_each))

    def on_host(self, flops: int, function: Callable[..., T], *arguments: object) -> T:
        """Call LAPACK, and count its work as the BLAS worker's."""
        if self._is_over:
            raise CaldgemmError("the call has ended")
        start, threads = time.perf_counter(), self._threads
        result = BLAS_THREADS.call_with(threads, RUNTIME.without_fork, function, *arguments)
        seconds = time.perf_counter() - start
        self._log.workers.append(
            WorkerReport(name=BLAS_NAME, kind="blas", flops=flops, seconds=seconds, threads=threads)
        )
        return result

    def multiply(self, problem: Problem) -> None:
        try:
            self._scheduler.compute(problem, self._log)
        except Exception as error:
            if self._recover is None:
                raise
            self._recover(error, problem)

    def subtract(self, c: Matrix, a: Matrix, b: Matrix, triangle: Uplo | None = None) -> None:
        """Set c = c - a b on the engine, in one triangle of c or in all of it."""
        if c.size:
            self.multiply(Problem.of(-1.0, a, b, 1.0, c, triangle=triangle))

    def subtract_during(
        self,
        panel: Callable[[], T],
        c: Matrix,
        a: Matrix,
        b: Matrix,
        triangle: Uplo | None = None,
    ) -> T:
        """Subtract while the next panel runs on another thread, and return the panel's result."""
        results: list[T] = []
        jobs = None
        # A small product runs on BLAS, which would only take the panel's cores.
        if c.size and not self._scheduler.planner.is_small(2 * c.size * len(b)):
            try:
                jobs = self._look_ahead.start([lambda: results.append(panel())])
            except ThreadStartError:
                jobs = None
        self.subtract(c, a, b, triangle)
        if jobs is None:
            return panel()
        jobs.wait()
        return results[0]

    def end(self) -> None:
        """Wait for a panel that is still running after an error or Ctrl-C."""
        self._is_over = True
        self._look_ahead.close()

    def _width(self, order: int, rows: int) -> int:
        wanted = max(ceil_div(order, _FEWEST_PANELS), min(ceil_div(order, 2), _NARROWEST_PANEL))
        prompt = math.isqrt(self._threads * _LAPACK_FLOPS_PER_THREAD // max(1, rows))
        return max(1, min(wanted, prompt, _WIDEST_PANEL))

    def _pays_to_update(self, m: int, n: int, k: int) -> bool:
        if self._scheduler.planner.is_small(2 * m * n * k):
            return False
        return self.pays_to_multiply(imagined_problem(m, n, k, 1.0, False, False, "F"))


def run(engine: Engine, routine: Callable[[Call], T], recover: Recover | None = None) -> T:
    """Run a routine as one call of the engine. Nothing is still writing when this ends."""

    def admitted(scheduler: Scheduler, log: CallLog) -> T:
        call = Call(scheduler, log, engine.config.blas_threads, recover)
        try:
            return routine(call)
        finally:
            call.end()

    return run_routine(engine, admitted)
