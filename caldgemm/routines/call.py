"""A routine's call divides its work between the engine and the host, and leaves one report."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from caldgemm.arrays import Matrix, ceil_div
from caldgemm.config import Config, forces_planning
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.engine import Engine
from caldgemm.engine.adaptive_planner import shape_of
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.engine import run_routine
from caldgemm.engine.scheduler import Scheduler
from caldgemm.errors import ThreadStartError
from caldgemm.execution.arguments import imagined_shape
from caldgemm.execution.problem import Problem
from caldgemm.planning.plan import Plan
from caldgemm.routines.host import Host
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.threads import Jobs, ThreadPool

T = TypeVar("T")
# Given an update that failed and its error, this finishes the update or raises.
Recover = Callable[[Exception, Problem], None]

# Wider panels give the CPU more flops, and narrower ones send the matrix over the link more often.
_WIDEST_PANEL = 1024
# A smaller matrix has this many panels, or as few as two if they would be narrower than the next.
_FEWEST_PANELS = 4
_NARROWEST_PANEL = 32
# Below this order the panels take about as long as LAPACK needs for the whole matrix.
_SMALLEST_FACTORED_ORDER = 6144


class Step(NamedTuple):
    """A step eliminates one panel. What trails it is the next panel, and then the rest."""

    panel: slice
    ahead: slice
    rest: slice


class Call:
    """A call runs updates on the calling thread, where Ctrl-C stops them, and panels beside it."""

    def __init__(
        self, scheduler: Scheduler, log: CallLog, config: Config, recover: Recover | None
    ) -> None:
        self._scheduler, self._log, self._recover = scheduler, log, recover
        self._planner = planner = scheduler.planner
        self.cores = planner.cores
        self._is_forced = forces_planning(config)
        threads = min(planner.threads, RUNTIME.without_fork(BLAS_THREADS.current))
        self.host = Host(config.blas_threads or threads, self.cores)
        self._panel_thread = ThreadPool("caldgemm-panel", cores=self.cores)
        self._panel: Jobs | None = None

    def pays_to_multiply(self, problem: Problem) -> bool:
        """Say whether a device would take part in a product. Settings that cannot work raise."""
        return bool(self._plan(problem).devices)

    def pays_to_factor(self, rows: int, columns: int) -> bool:
        """Say whether a device would take the update halfway through a large factorisation."""
        order = min(rows, columns)
        if rows * columns * order < _SMALLEST_FACTORED_ORDER**3 and not self._is_forced:
            return False
        half = ceil_div(order, 2)
        return self._pays_to_update(rows - half, columns - half, _panel_width(order))

    def pays_to_solve(self, order: int, right_sides: int) -> bool:
        """Say whether a device would take the update halfway through a triangular solve."""
        return self._pays_to_update(order // 2, right_sides, _panel_width(order))

    def steps(self, order: int, backwards: bool = False) -> list[Step]:
        width = _panel_width(order)

        def span(start: int, stop: int) -> slice:
            start, stop = min(start, order), min(stop, order)
            return slice(order - stop, order - start) if backwards else slice(start, stop)

        return [
            Step(span(end - width, end), span(end, end + width), span(end + width, order))
            for end in range(width, order + width, width)
        ]

    def look_ahead(self, panel: Callable[[], T], update: Callable[[], object]) -> T:
        """Run the next panel beside the rest of this step's update, and return its result."""
        results: list[T] = []
        try:
            self._panel = self._panel_thread.start([lambda: results.append(panel())])
        except ThreadStartError:
            update()
            return panel()
        update()
        self._panel.wait()
        self._panel = None
        return results[0]

    def subtract(self, c: Matrix, a: Matrix, b: Matrix, lower: bool = False) -> None:
        """Set c = c - a b. With `lower`, b is a's transpose and only that triangle changes."""
        if not c.size or self._planner.is_small((1 if lower else 2) * c.size * len(b)):
            self.host.subtract(c, a, b, lower)
        else:
            self.multiply(Problem.of(-1.0, a, b, 1.0, c, triangle="lower" if lower else None))

    def multiply(self, problem: Problem) -> None:
        try:
            # BLAS's limit on threads is the process's, and a panel holds it at one.
            if self._panel is not None and self._plan(problem).workers[-1].kind == "blas":
                self._panel.wait()
            self._scheduler.compute(problem, self._log)
        except Exception as error:
            if self._recover is None:
                raise
            self._recover(error, problem)

    def end(self) -> None:
        """Stop the host's work, of which some is left after an error or Ctrl-C, and report it."""
        self.host.stop.value = True
        try:
            self._panel_thread.close()
        finally:
            self.host.close()
        self._log.workers += self.host.reports()
        self._log.notes += self.host.notes

    def _plan(self, problem: Problem) -> Plan:
        with self._log.setting_up():
            return self._scheduler.plan(shape_of(problem, [False] * 3), self._log)

    def _pays_to_update(self, m: int, n: int, k: int) -> bool:
        if self._planner.is_small(2 * m * n * k):
            return False
        shape = imagined_shape(m, n, k, 1.0, False, False, False, "F")
        return bool(self._scheduler.plan(shape, self._log).devices)


def _panel_width(order: int) -> int:
    wanted = max(ceil_div(order, _FEWEST_PANELS), min(ceil_div(order, 2), _NARROWEST_PANEL))
    return max(1, min(wanted, _WIDEST_PANEL))


def run(engine: Engine, routine: Callable[[Call], T], recover: Recover | None = None) -> T:
    """Run a routine as one call of the engine. Nothing is still writing when this ends."""

    def admitted(scheduler: Scheduler, log: CallLog) -> T:
        call = Call(scheduler, log, engine.config, recover)
        try:
            return routine(call)
        finally:
            call.end()

    return run_routine(engine, admitted)
