"""The Linpack benchmark: HPL's problem, timing rule, flop count and residual test."""

import functools
import math
import threading
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, Matrix
from caldgemm.cpu.elementwise import for_row_chunks
from caldgemm.engine import Engine
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.engine import run_routine
from caldgemm.engine.scheduler import Scheduler
from caldgemm.errors import ConfigError
from caldgemm.execution.resident_run import ResidentRun
from caldgemm.planning.solvers import LEAF_COLUMNS, SolverPlan, System
from caldgemm.report import Report
from caldgemm.routines import lapack
from caldgemm.routines.arguments import Argument
from caldgemm.routines.call import run
from caldgemm.routines.device_site import DeviceSite
from caldgemm.routines.factors import LU
from caldgemm.system import memory

RESIDUAL_LIMIT = 16.0
_UNIT_ROUNDOFF = 2.0**-53  # HPL's eps
_SEED = 100

# The default order's limits: the matrix's shares of memory, and the time.
_HOST_SHARE, _DEVICE_SHARE, _SECONDS = 0.8, 0.75, 60.0
_ORDER_STEP = 256
# A GPU's is large enough for its deepest products to be emulated.
_WARM_UP_ORDERS = {"cpu": 512, "gpu": 8192}
_LAPACK_TRIAL_SECONDS = 0.25


@dataclass(frozen=True)
class Result:
    n: int
    seconds: float
    residual: float
    report: Report

    @property
    def gflops(self) -> float:
        return hpl_flops(self.n) / self.seconds / 1e9

    @property
    def passed(self) -> bool:
        return self.residual < RESIDUAL_LIMIT

    @property
    def emulated_share(self) -> float:
        emulated = sum(worker.emulated_flops for worker in self.report.workers)
        return emulated / max(1, self.report.flops)


class Linpack:
    """A x = b, with elements uniform in [-0.5, 0.5) that depend on the order alone."""

    def __init__(self, n: int) -> None:
        require_memory(n)
        self.n, self._a = n, _random_matrix(n, n)
        self._b = _fill_columns(np.empty((1, n)), first=n).T
        self._x = self._b.copy()

    def solve(self, engine: Engine) -> float:
        """Factor and solve, and return the seconds. A may be overwritten, so do it only once."""
        a, x = Argument("a", self._a, self._a), Argument("b", self._x, self._x)
        start = perf_counter()
        run(engine, lambda call: call.solve(LU(a, are_wanted=False), x))
        return perf_counter() - start

    def residual(self) -> float:
        """Return |A x - b| / (eps (|A| |x| + |b|) n) in the infinity norm, with A made again."""
        x, b = self._x[:, 0], self._b[:, 0]
        sums: dict[int, Matrix] = defaultdict(lambda: np.zeros((2, self.n)))  # by thread

        def add(columns: slice) -> None:
            block = _fill_columns(self._a.T[columns], columns.start)
            product, magnitudes = sums[threading.get_ident()]
            with np.errstate(all="ignore"):
                # Unlike BLAS, einsum starts no threads of its own.
                product += np.einsum("ji,j->i", block, x[columns])
            magnitudes += np.abs(block, out=block).sum(axis=0)

        for_row_chunks(self._a.T, add)
        with np.errstate(all="ignore"):
            product, magnitudes = np.sum(list(sums.values()), axis=0)
            scale = magnitudes.max() * np.abs(x).max() + np.abs(b).max()
            return float(np.abs(product - b).max() / (_UNIT_ROUNDOFF * scale * self.n))


def hpl_flops(n: int) -> float:
    return 2 / 3 * n**3 + 3 / 2 * n**2


def require_memory(n: int) -> None:
    memory.require_memory(DOUBLE_BYTES * n * (n + 2), "-n")


def default_order(engine: Engine) -> int:
    """Return the largest order that the host and the device hold, and that ends soon."""
    host_bytes = _HOST_SHARE * memory.available_bytes()

    def is_too_large(n: int) -> bool:
        try:
            plan = run_routine(
                engine, lambda scheduler, log: scheduler.plan_solver(_system(n), log)
            )
        except ConfigError:  # not even block columns fit
            return True
        return not _suits(n, plan, host_bytes)

    orders = range(_ORDER_STEP, math.isqrt(int(host_bytes) // DOUBLE_BYTES), _ORDER_STEP)
    return _ORDER_STEP * max(1, bisect_left(orders, True, key=is_too_large))


def _suits(n: int, plan: SolverPlan | None, host_bytes: float) -> bool:
    if plan is None:
        return hpl_flops(n) <= _SECONDS * _lapack_flops_per_second()
    device, matrix_bytes = plan.device, DOUBLE_BYTES * n**2
    return (
        plan.width == n
        and matrix_bytes <= _DEVICE_SHARE * device.budget_bytes
        and matrix_bytes + plan.peak_device_bytes * device.shares_host_memory <= host_bytes
        and plan.seconds <= _SECONDS
    )


def prepare(engine: Engine, n: int) -> bool:
    """Build, calibrate, allocate and warm up for this order, and say whether a device takes it."""

    def rehearse(scheduler: Scheduler, log: CallLog) -> bool:
        # As calls of their own, these small ones would get other buffers, or go to LAPACK.
        def under_the_real_plan(resident: ResidentRun) -> None:
            site, cores = DeviceSite(resident, (n, n)), scheduler.planner.cores
            order = min(n, _WARM_UP_ORDERS["cpu" if resident.plan.device.is_cpu else "gpu"])
            tall = _random_matrix(n, min(n, LEAF_COLUMNS))  # each height has a leaf of its own
            LU(Argument("a", tall, tall), are_wanted=False).factor(site, cores)
            a, x = _random_matrix(order, order), np.ones((order, 1))
            (lu := LU(Argument("a", a, a), are_wanted=False)).factor(site, cores)
            lu.solve(site, Argument("b", x, x))

        return scheduler.solve(lambda: _system(n), under_the_real_plan, log)

    if not (is_on_device := run_routine(engine, rehearse)):
        _lapack_seconds(min(n, _WARM_UP_ORDERS["cpu"]))  # which starts its threads
    return is_on_device


def _system(n: int) -> System:
    return LU(Argument("a", np.broadcast_to(0.0, (n, n)))).system(right_sides=1)


@functools.cache
def _lapack_flops_per_second() -> float:
    order = _WARM_UP_ORDERS["cpu"]
    _lapack_seconds(order)
    while (seconds := _lapack_seconds(order)) < _LAPACK_TRIAL_SECONDS:
        order += order // 2
    return hpl_flops(order) / seconds


def _lapack_seconds(order: int) -> float:
    a, start = _random_matrix(order, order), perf_counter()
    lapack.getrf(a)
    return perf_counter() - start


def _random_matrix(rows: int, columns: int) -> Matrix:
    transpose = np.empty((columns, rows))
    for_row_chunks(transpose, lambda chunk: _fill_columns(transpose[chunk], chunk.start))
    return transpose.T


def _fill_columns(transpose: Matrix, first: int) -> Matrix:
    """Fill a chunk of columns from a stream of its own, so that any core can make it again."""
    np.random.default_rng((_SEED, first)).random(out=transpose)
    transpose -= 0.5
    return transpose
