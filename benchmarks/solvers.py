"""The solvers in TFLOP/s. Each starts from a plain C-order array, and returns to the host."""

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np

from benchmarks.harness import peers, rows
from benchmarks.harness.bench import Bench, OnEngine
from benchmarks.harness.rows import Row, row
from benchmarks.harness.timing import Contender, Pace, Run, Timing
from caldgemm import Engine, linalg
from caldgemm.arrays import Matrix, cuts
from caldgemm.diagnostics.verification import EPSILON, fill_random
from caldgemm.routines.passes import mirror_lower
from caldgemm.system import topology
from caldgemm.system.threads import run_in_parallel

TABLE = "Solvers"
SOLVE_TARGETS = {8192: 1.2, 16384: 2.0, 32768: 2.5}  # against CuPy
NEIGHBOUR_TARGET = 0.95  # as fast, to within the noise
ROUTINES_ORDER, ROUTINE_TARGETS = 16384, {"lu_factor": 3.0, "cholesky": 4.0, "inv": 3.0}
MEMORY_ORDER, MEMORY_GIB, MEMORY_TARGET = 65536, 24, 0.65
ERROR_LIMIT = 30.0  # in units of n eps, as in LAPACK's tests
PACE = Pace(turn_seconds=0.5)

_ONCE = Pace(turns=1, samples=1)
_FLOPS_PER_CUBE = {"solve": 2 / 3, "lu_factor": 2 / 3, "cholesky": 1 / 3, "inv": 2.0}
_BAND_ROWS = 512


class Case:
    """A routine's random arguments, and the backward error of a result along one random vector."""

    def __init__(self, routine: str, n: int) -> None:
        self.routine, self.n, self.a = routine, n, fill_random(np.empty((n, n)), 0)
        if routine == "cholesky":  # symmetric, with a condition number of about 20
            mirror_lower(self.a, topology.allowed_cores())
            self.a.flat[:: n + 1] += 1.1 * 2 * np.sqrt(n / 3) + 2
        self.v = np.random.default_rng(1).standard_normal(n)
        self.arguments = (self.a, self.v) if routine == "solve" else (self.a,)
        self.flops = _FLOPS_PER_CUBE[routine] * n**3
        self._av = _times(self.a, self.v)

    def with_caldgemm(self, engine: Engine) -> Any:
        options = {"lower": True} if self.routine == "cholesky" else {}
        return getattr(linalg, self.routine)(*self.arguments, **options, engine=engine)

    @contextmanager
    def with_cupy(self, cupy: Any) -> Iterator[Run]:
        is_lu = self.routine == "lu_factor"
        module = importlib.import_module("cupyx.scipy.linalg") if is_lu else cupy.linalg
        download = partial(cupy.asnumpy, order="A")  # as it lies, with no transposition

        def run() -> Any:
            result = getattr(module, self.routine)(*map(cupy.asarray, self.arguments))
            return tuple(map(download, result)) if is_lu else download(result)

        yield run
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    def prepare(self) -> None:
        """Do nothing, since every result is a new array."""

    def error(self, result: Any) -> float:
        """|A v| / |v| stands for A's norm."""
        a, v, av = self.a, self.v, self._av
        if self.routine == "solve":
            residual = _norm(_times(a, result) - v) * _norm(v) / _norm(result)
        elif self.routine == "cholesky":
            residual = _norm(_times(result, _times(result.T, v)) - av)
        elif self.routine == "inv":  # a method keeps either X A - I or A X - I small
            xv = _times(result, v)
            sides = [_norm(_times(result, av) - v), _norm(_times(a, xv) - v)]
            residual = np.min(sides) * _norm(v) / _norm(xv)
        else:
            packed, pivots = result
            residual = _norm(_times(packed, _times(packed, v, "U"), "L") - av[pivoted_rows(pivots)])
        return float(residual / _norm(av) / (ERROR_LIMIT * self.n * EPSILON))


def pivoted_rows(pivots: Any) -> list[int]:
    """Return the order in which LAPACK's swaps leave the rows."""
    order = list(range(len(pivots)))
    for index, pivot in enumerate(pivots.tolist()):
        order[index], order[pivot] = order[pivot], order[index]
    return order


def measure(bench: Bench) -> Iterator[Row]:
    """The solvers beside CuPy, at odd orders, and within 24 GiB."""
    for order, target in SOLVE_TARGETS.items():
        n = bench.edge(order)
        yield (round_order := _against_cupy(bench, Case("solve", n), target))
        yield _neighbour(bench, Case("solve", (n - n // 100 - 2) | 1), round_order)
    for routine, target in ROUTINE_TARGETS.items():
        yield _against_cupy(bench, Case(routine, bench.edge(ROUTINES_ORDER)), target)
    yield _in_little_memory(bench, Case("lu_factor", bench.edge(MEMORY_ORDER)))


def _against_cupy(bench: Bench, case: Case, target: float) -> Row:
    ours = bench.on_engine(case.with_caldgemm)
    contenders: dict[str, Contender] = {"caldgemm": ours}
    if cupy := peers.library(peers.CUPY, bench.device):
        contenders[peers.CUPY] = partial(case.with_cupy, cupy)
    timings = bench.race(contenders, case, PACE)
    result = _row(TABLE, case, ours, timings["caldgemm"])
    result.cells[peers.CUPY] = rows.teraflops(case.flops, theirs := timings.get(peers.CUPY))
    result.cells["To CuPy"] = rows.speed_up(timings["caldgemm"], theirs).at_least(target)
    return result


def _neighbour(bench: Bench, case: Case, round_order: Row) -> Row:
    ours = bench.on_engine(case.with_caldgemm)
    result = _row(TABLE, case, ours, bench.race({"caldgemm": ours}, case, PACE)["caldgemm"])
    odd_rate, round_rate = (one.cells["caldgemm"].value for one in (result, round_order))
    assert odd_rate and round_rate
    gain = rows.ratio(odd_rate / round_rate)
    result.cells["To the round order"] = gain.at_least(NEIGHBOUR_TARGET)
    return result


def _in_little_memory(bench: Bench, case: Case) -> Row:
    limited = bench.on_engine(case.with_caldgemm, device_memory=bench.budget(MEMORY_GIB << 30))
    contenders = {"limited": limited, "unlimited": bench.on_engine(case.with_caldgemm)}
    ours, unlimited = bench.race(contenders, case, _ONCE).values()
    result = _row(f"Within {MEMORY_GIB} GiB", case, limited, ours)
    result.cells["With no limit"] = rows.teraflops(case.flops, unlimited)
    result.cells["Ratio"] = rows.speed_up(ours, unlimited).at_least(MEMORY_TARGET)
    return result


def _row(table: str, case: Case, ours: OnEngine, timing: Timing) -> Row:
    figures = {
        "Seconds": rows.duration(timing, 1),
        "caldgemm": rows.teraflops(case.flops, timing),
        "Emulated": rows.emulated(ours.report),
    }
    return row(table, {"Routine": f"`{case.routine}`", "n": case.n, **figures})


def _norm(vector: Matrix) -> float:
    return math.hypot(*vector)  # NumPy's calls BLAS, whose threads would spin on into a sample


def _times(matrix: Matrix, vector: Matrix, part: Literal["all", "L", "U"] = "all") -> Matrix:
    """Multiply on all cores, by a matrix or by one of the factors that it packs."""
    result, cores = np.empty(len(matrix)), topology.allowed_cores()
    dot = partial(np.einsum, "ij,j->i")  # no BLAS here either

    def multiply(band: slice) -> None:
        square, left, right = matrix[band, band], slice(band.start), slice(band.stop, None)
        if part != "all":
            square = np.triu(square) if part == "U" else np.tril(square, -1) + np.eye(len(square))
        result[band] = dot(square, vector[band])
        for side in {"all": (left, right), "L": (left,), "U": (right,)}[part]:
            result[band] += dot(matrix[band, side], vector[side])

    bands = [partial(multiply, band) for band in cuts(len(matrix), _BAND_ROWS)]
    run_in_parallel(bands, topology.thread_budget(cores), cores)
    return result
