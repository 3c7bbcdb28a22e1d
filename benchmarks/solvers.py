"""The solvers on plain arrays with default settings, beside CuPy, with every result verified.

    python benchmarks/solvers.py [--only PART ...] [--scale X] [--devices FILTER]

solve      three orders against CuPy, and beside each an order that is not round
routines   lu_factor, cholesky and inv against CuPy
backends   solve on OpenCL against CUDA
memory     lu_factor within 24 GiB against no limit; it needs 64 GiB of host memory

Every contender starts from a C-order array in host memory, and returns its result there.
Exits with 1 if a result is wrong, or if at full scale a target is missed or cannot be measured.
"""

import argparse
import importlib
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from harness import Timing, against, has_gpu, print_header, print_row, run_script
from numpy.linalg import norm
from peers import library

import caldgemm
from caldgemm import linalg
from caldgemm.api import default_engine
from caldgemm.arrays import Matrix, cuts
from caldgemm.diagnostics.verification import EPSILON, fill_random
from caldgemm.routines.passes import mirror_lower
from caldgemm.system import topology
from caldgemm.system.threads import run_in_parallel

SOLVE_TARGETS = {8192: 1.2, 16384: 2.0, 32768: 2.5}
NEIGHBOUR_TARGET = 0.95  # as fast, to within the noise
ROUTINES_ORDER, ROUTINE_TARGETS = 16384, {"lu_factor": 3.0, "cholesky": 4.0, "inv": 3.0}
BACKENDS_ORDER, BACKENDS_TARGET = 32768, 0.5
MEMORY_ORDER, MEMORY_BYTES, MEMORY_TARGET = 65536, 24 << 30, 0.65
ERROR_LIMIT = 30.0  # in units of n eps, as in LAPACK's tests

_FLOPS_PER_CUBE = {"solve": 2 / 3, "lu_factor": 2 / 3, "cholesky": 1 / 3, "inv": 2.0}
_SAMPLES, _SAMPLING_SECONDS = 3, 2.0  # whichever is reached first
_BAND_ROWS = 512
_SMALLEST_SCALE = 0.004


def times(matrix: Matrix, vector: Matrix, part: Literal["all", "L", "U"] = "all") -> Matrix:
    """Multiply on all cores, by a matrix or by one of the factors that it packs."""
    result, cores = np.empty(len(matrix)), topology.allowed_cores()
    dot = partial(np.einsum, "ij,j->i")  # BLAS's threads would spin on into the next sample

    def multiply(rows: slice) -> None:
        square, left, right = matrix[rows, rows], slice(rows.start), slice(rows.stop, None)
        if part != "all":
            square = np.triu(square) if part == "U" else np.tril(square, -1) + np.eye(len(square))
        result[rows] = dot(square, vector[rows])
        for side in {"all": (left, right), "L": (left,), "U": (right,)}[part]:
            result[rows] += dot(matrix[rows, side], vector[side])

    bands = [partial(multiply, rows) for rows in cuts(len(matrix), _BAND_ROWS)]
    run_in_parallel(bands, topology.thread_budget(cores), cores)
    return result


class Case:
    """A routine's random arguments, and the backward error of a result along one random vector."""

    def __init__(self, routine: str, n: int) -> None:
        self.routine, self.n, self.a = routine, n, fill_random(np.empty((n, n)), 0)
        if routine == "cholesky":  # symmetric, with a condition number of about 20
            mirror_lower(self.a, topology.allowed_cores())
            self.a.flat[:: n + 1] += 1.1 * 2 * np.sqrt(n / 3) + 2
        self.v = np.random.default_rng(1).standard_normal(n)
        self.arguments = (self.a, self.v) if routine == "solve" else (self.a,)
        self._av = times(self.a, self.v)

    def error(self, result: Any) -> float:
        """Return it in units of n eps. |A v| / |v| stands for A's norm."""
        a, v, av = self.a, self.v, self._av
        if self.routine == "solve":
            residual = norm(times(a, result) - v) * norm(v) / norm(result)
        elif self.routine == "cholesky":
            residual = norm(times(result, times(result.T, v)) - av)
        elif self.routine == "inv":  # a method keeps either X A - I or A X - I small
            xv = times(result, v)
            sides = [norm(times(result, av) - v), norm(times(a, xv) - v)]
            residual = np.min(sides) * norm(v) / norm(xv)
        else:
            (packed, pivots), swapped = result, av.copy()
            for row, pivot in enumerate(pivots):
                swapped[row], swapped[pivot] = swapped[pivot], swapped[row]
            residual = norm(times(packed, times(packed, v, "U"), "L") - swapped)
        return float(residual / norm(av) / (self.n * EPSILON))


class Figure(NamedTuple):
    timing: Timing
    error: float
    emulated: str = ""


def measure(case: Case, name: str, compute: Callable[[], Any]) -> Figure:
    """Time a few calls after a warm-up, and verify every one."""
    timing, errors = Timing(int(_FLOPS_PER_CUBE[case.routine] * case.n**3)), list[float]()
    while len(timing.samples) < _SAMPLES and sum(timing.samples) < _SAMPLING_SECONDS:
        start = time.perf_counter()
        result = compute()
        if errors:
            timing.samples.append(time.perf_counter() - start)
        errors.append(case.error(result))
        del result  # the host may have no room for two
        if not errors[-1] < ERROR_LIMIT:
            raise SystemExit(f"{name}'s {case.routine} at {case.n} errs by {errors[-1]:.3g} n eps")
    return Figure(timing, max(errors))


def with_cupy(case: Case) -> Figure | None:
    if (cupy := library("cupy")) is None:
        return None
    is_lu = case.routine == "lu_factor"
    module = importlib.import_module("cupyx.scipy.linalg") if is_lu else cupy.linalg
    download = partial(cupy.asnumpy, order="A")  # as it lies, with no transposition

    def compute() -> Any:
        result = getattr(module, case.routine)(*map(cupy.asarray, case.arguments))
        return tuple(map(download, result)) if is_lu else download(result)

    figure = measure(case, "CuPy", compute)
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    return figure


def with_caldgemm(case: Case, devices: str | None, **settings: Any) -> Figure:
    """Measure on the default engine, unless devices or settings are named."""
    options: dict[str, Any] = {"lower": True} if case.routine == "cholesky" else {}
    compute = partial(getattr(linalg, case.routine), *case.arguments, **options)
    if devices is None and not settings:
        figure, report = measure(case, "caldgemm", compute), default_engine().last_report
    else:
        config = caldgemm.Config(devices=devices or "gpu", use_blas=False, **settings)
        with caldgemm.Engine(config) as engine:
            figure = measure(case, "caldgemm", partial(compute, engine=engine))
            report = engine.last_report
    if report is None or not any(worker.backend for worker in report.workers):
        return figure._replace(emulated="ran on LAPACK")
    emulated = sum(worker.emulated_flops for worker in report.workers)
    return figure._replace(emulated=f"{emulated / report.flops:.0%}")


class Row(NamedTuple):
    case: str
    n: int
    ours: Figure | None
    peer: str
    theirs: Figure | None
    target: float

    def show(self) -> bool:
        """Print the row, and say whether it meets its target."""
        ours, theirs = self.ours, self.theirs
        ratio = ours.timing.teraflops / theirs.timing.teraflops if ours and theirs else 0.0
        verdict = against(ratio, self.target) if ratio else "not measured"
        left = self.case, self.n, *_cells(ours), ours.emulated if ours else ""
        print_row([*left, self.peer, *_cells(theirs), verdict])
        return ratio >= self.target


def _cells(figure: Figure | None) -> list[str]:
    if figure is None:
        return [""] * 3
    return [str(figure.timing), f"{figure.timing.seconds:.3f}", f"{figure.error:.2g}"]


def solve(scale: float, devices: str | None) -> Iterator[Row]:
    for order, target in SOLVE_TARGETS.items():
        case = Case("solve", n := round(order * scale))
        ours = with_caldgemm(case, devices)
        yield Row("solve", n, ours, "CuPy", with_cupy(case), target)
        case = Case("solve", (n - n // 100 - 2) | 1)
        yield Row("solve", case.n, with_caldgemm(case, devices), f"n = {n}", ours, NEIGHBOUR_TARGET)


def routines(scale: float, devices: str | None) -> Iterator[Row]:
    for routine, target in ROUTINE_TARGETS.items():
        case = Case(routine, round(ROUTINES_ORDER * scale))
        yield Row(routine, case.n, with_caldgemm(case, devices), "CuPy", with_cupy(case), target)


def backends(scale: float, devices: str | None) -> Iterator[Row]:
    case = Case("solve", round(BACKENDS_ORDER * scale))

    def on(backend: str) -> Figure | None:
        try:
            return with_caldgemm(case, devices, backend=backend)
        except caldgemm.CaldgemmError as error:
            print(f"The back end {backend} is not measured: {error}", file=sys.stderr)
            return None

    yield Row("solve on OpenCL", case.n, on("opencl"), "CUDA", on("cuda"), BACKENDS_TARGET)


def memory(scale: float, devices: str | None) -> Iterator[Row]:
    case, budget = Case("lu_factor", round(MEMORY_ORDER * scale)), round(MEMORY_BYTES * scale**2)
    limited, free = (with_caldgemm(case, devices, device_memory=one) for one in (budget, None))
    name = f"lu_factor within {budget / 2**30:.2g} GiB"
    yield Row(name, case.n, limited, "no limit", free, MEMORY_TARGET)


PARTS = {part.__name__: part for part in (solve, routines, backends, memory)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on every order")
    parser.add_argument("--devices", help="a filter; these devices then take every call")
    options = parser.parse_args()
    if not _SMALLEST_SCALE <= options.scale <= 1:
        parser.error(f"--scale must be from {_SMALLEST_SCALE:.2g} to 1")
    if not options.devices and not has_gpu():
        parser.error("there is no GPU; try --scale 0.01 --devices cpu")
    figures = "TFLOP/s", "Seconds", "Error / (n eps)"
    print_header(["Case", "n", *figures, "Emulated", "Against", *figures, "Ratio"])
    rows = (row for name in options.only for row in PARTS[name](options.scale, options.devices))
    verdicts = [row.show() for row in rows]
    return int(options.scale == 1 and not all(verdicts))


if __name__ == "__main__":
    run_script(main, "--scale 0.01 --devices cpu")
