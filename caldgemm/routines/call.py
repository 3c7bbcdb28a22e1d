"""A routine's call: it gives its work to a device or to the host, and leaves one report."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.config import Config
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.engine import Engine
from caldgemm.engine.adaptive_planner import shape_of
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.engine import run_routine
from caldgemm.engine.kept_blocks import KEPT_BLOCKS
from caldgemm.engine.scheduler import Scheduler
from caldgemm.errors import DeviceError, PartialResultError
from caldgemm.execution.problem import Problem
from caldgemm.planning.solvers import System
from caldgemm.report import BLAS_NAME, WorkerReport
from caldgemm.routines.arguments import Argument
from caldgemm.routines.condition import PROBES
from caldgemm.routines.device_site import DeviceSite
from caldgemm.routines.factors import Factors, Site, Triangular
from caldgemm.routines.host_site import HostSite
from caldgemm.system.lifecycle import RUNTIME

T = TypeVar("T")
# Given an error, this raises or lets the host go on. For a product, it finishes that itself.
Recover = Callable[[Exception, Problem | None], None]


class Call:
    def __init__(
        self, scheduler: Scheduler, log: CallLog, config: Config, recover: Recover | None
    ) -> None:
        self._scheduler, self._log, self._config, self._recover = scheduler, log, config, recover
        self.cores = scheduler.planner.cores
        self._arguments: list[Argument] = []  # those that can be lost

    @property
    def lacks_devices(self) -> bool:
        """Whether the drivers have started, and offer no device that works."""
        device_set = self._scheduler.device_set
        return device_set.is_ready() and not device_set.states()

    def pays_to_multiply(self, problem: Problem) -> bool:
        """Say whether a device would take part in a product. Settings that cannot work raise."""
        with self._log.setting_up():
            return bool(self._scheduler.plan(shape_of(problem), self._log).devices)

    def pays_to_solve(self, factors: Factors, right_sides: int = 0) -> bool:
        """Say whether a device would take a solver's work. Settings that cannot work raise."""
        with self._log.setting_up():
            return self._scheduler.plan_solver(factors.system(right_sides), self._log) is not None

    def multiply(self, problem: Problem) -> None:
        try:
            self._scheduler.compute(problem, self._log)
        except Exception as error:
            if self._recover is None:
                raise
            self._recover(error, problem)

    def solve(
        self,
        factors: Factors,
        b: Argument | None = None,
        transposed: bool = False,
        with_condition: bool = False,
        vet: Callable[[], None] | None = None,
    ) -> float | None:
        """Factor what is not factored yet and, unless `info` is set, divide any B by it.

        `with_condition` asks for the reciprocal condition number, which needs the norms. `vet` runs
        after the factorisation, on any thread, and may raise before B is written.
        """
        arguments = [factors.a, *filter(None, [b])]
        self._arguments += [argument for argument in arguments if argument.is_in_place]
        found: list[float] = []

        def job(site: Site) -> None:
            try:
                factors.factor(site, self.cores)
                if vet is not None:
                    vet()
                if with_condition and not factors.info and not found:
                    found.append(factors.reciprocal_condition(site, transposed))
                if b is not None and not factors.info:
                    factors.solve(site, b, transposed)
            finally:
                factors.leave_site()

        def what_is_left() -> System:
            if any(argument.is_damaged for argument in arguments):
                raise DeviceError("; ".join(self._log.warnings))
            return factors.system(max(b.shape[1] - b.done if b else 0, PROBES * with_condition))

        if 0 in factors.a.shape or (factors.is_factored and not (b and b.shape[1])):
            return None
        try:
            if not self._on_device(what_is_left, job, arguments):
                threads = self._config.blas_threads or RUNTIME.without_fork(BLAS_THREADS.current)
                on_host = partial(BLAS_THREADS.call_with, threads, job, HostSite(self.cores))
                self.on_host(what_is_left().flops, on_host)
        finally:
            for argument in arguments:
                if argument.is_overwritten or not argument.is_in_place:
                    KEPT_BLOCKS.note_write(argument.target)
        return found[0] if found else None

    def invert_definite(self, factor: Matrix, inverse: Matrix) -> None:
        """Put inverse(L L') = W' W, with W = inverse(L), into a lower triangle, even L's."""
        w = np.empty(factor.shape, order="F")
        self.solve(Triangular(factor, lower=True), Argument("w", None, w))
        self.multiply(Problem.of(1.0, w.T, w, 0.0, inverse, triangle="lower"))

    def on_host(self, flops: int, function: Callable[[], T]) -> T:
        """Call BLAS or LAPACK, and add that work to the report."""
        start = time.perf_counter()
        result = RUNTIME.without_fork(function)
        seconds = time.perf_counter() - start
        self._log.workers.append(
            WorkerReport(name=BLAS_NAME, kind="blas", flops=flops, seconds=seconds)
        )
        return result

    def will_overwrite(self, name: str, matrix: Matrix) -> None:
        """Announce that the routine itself writes to an argument, which an error then loses."""
        self._arguments.append(Argument(name, matrix, matrix, is_overwritten=True))
        KEPT_BLOCKS.note_write(matrix)

    def loss(self, cause: Exception) -> PartialResultError | None:
        """Return the error that names the arguments which a failed call has overwritten, if any."""
        if not (lost := [argument for argument in self._arguments if argument.is_overwritten]):
            return None
        names = " and ".join(dict.fromkeys(argument.name for argument in lost))
        rows, columns = lost[0].shape
        message = f"{names} {'are' if ' ' in names else 'is'} partly overwritten"
        whole = slice(0, rows), slice(0, columns)
        return PartialResultError(f"{message}, and cannot be recovered: {cause!r}", damaged=[whole])

    def _on_device(
        self,
        what_is_left: Callable[[], System],
        job: Callable[[Site], None],
        arguments: list[Argument],
    ) -> bool:
        try:
            return self._scheduler.solve(
                what_is_left, lambda run: job(DeviceSite(run, arguments[0].shape)), self._log
            )
        except Exception as error:
            if self._recover is None or any(argument.is_damaged for argument in arguments):
                raise
            self._recover(error, None)
            return False


def run(engine: Engine, routine: Callable[[Call], T], recover: Recover | None = None) -> T:
    """Run a routine as one call of the engine. Nothing is still writing when this ends.

    Any error but LinAlgError becomes a PartialResultError once an argument has been overwritten.
    """

    def admitted(scheduler: Scheduler, log: CallLog) -> T:
        call = Call(scheduler, log, engine.config, recover)
        try:
            return routine(call)
        except Exception as error:
            if isinstance(error, np.linalg.LinAlgError) or not (loss := call.loss(error)):
                raise
            raise loss from error

    return run_routine(engine, admitted)
