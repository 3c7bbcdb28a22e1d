"""LU and Cholesky on plain arrays, beside SciPy and PyTorch, with the residual of each.

    python benchmarks/solvers.py [--size N] [--orders C F] [--devices FILTER]

Every contender gets the same array, leaves it unchanged and returns its factors in host memory.
Exits with 1 if a residual is over twice SciPy's, or if the full size misses the target.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from harness import against, has_gpu, print_header, print_row, run_script
from peers import library

import caldgemm
from caldgemm import linalg
from caldgemm.arrays import Matrix, cuts
from caldgemm.diagnostics.verification import fill_random
from caldgemm.routines.passes import mirror_lower
from caldgemm.system.topology import allowed_cores

FULL_SIZE = 16384
TARGET_SPEEDUP = 3.0
RESIDUAL_LIMIT = 2.0
_PROBES = 4
_SHORT_SUM = 64


class Factors(NamedTuple):
    """A[rows] = L U, with both triangles in one array. For Cholesky, U is L's transpose."""

    packed: Matrix
    pivots: Matrix | None = None


def product(matrix: Matrix, vectors: Matrix, triangle: str = "") -> Matrix:
    """Multiply, with only short sums in float64, so that the check adds little error of its own."""
    result = np.zeros(vectors.shape, np.longdouble)
    for depths in cuts(len(vectors), _SHORT_SUM):
        part, square = vectors[depths].astype(np.float64), matrix[depths, depths]
        if triangle == "upper":
            square = np.triu(square)
        elif triangle:
            square = np.tril(square)
            if triangle == "unit lower":
                np.fill_diagonal(square, 1.0)
        result[depths] += square @ part
        if "lower" not in triangle:
            result[: depths.start] += matrix[: depths.start, depths] @ part
        if triangle != "upper":
            result[depths.stop :] += matrix[depths.stop :, depths] @ part
    return result


class Residual:
    """This estimates ‖P A - L U‖ / (eps ‖A‖) in the Frobenius norm, from random vectors."""

    def __init__(self, a: Matrix) -> None:
        self._probes = np.random.default_rng(1).standard_normal((len(a), _PROBES))
        self._expected = product(a, self._probes)

    def __call__(self, factors: Factors) -> float:
        packed, pivots = factors
        rows = np.arange(len(packed))
        if pivots is None:
            found = product(packed, product(packed.T, self._probes, "upper"), "lower")
        else:
            found = product(packed, product(packed, self._probes, "upper"), "unit lower")
            for row, pivot in enumerate(pivots):
                rows[row], rows[pivot] = rows[pivot], rows[row]
        error = np.linalg.norm(found - self._expected[rows]) / np.linalg.norm(self._expected)
        return float(error / np.finfo(np.float64).eps)


def definite(size: int) -> Matrix:
    """Return a random symmetric matrix, shifted until its condition number is about 20."""
    a = fill_random(np.empty((size, size)), 0)
    mirror_lower(a, allowed_cores())
    a.flat[:: size + 1] += 1.1 * 2 * np.sqrt(size / 3) + 2
    return a


def contenders(name: str, engines: dict[str, caldgemm.Engine]) -> dict[str, Callable[..., Factors]]:
    def with_module(module: Any, **named: Any) -> Callable[[Matrix], Factors]:
        if name == "LU":
            return lambda a: Factors(*module.lu_factor(a, **named))
        return lambda a: Factors(module.cholesky(a, lower=True, **named))

    def with_torch(a: Matrix) -> Factors:
        on_device = torch.from_numpy(a).cuda()
        if name == "Cholesky":
            return Factors(torch.linalg.cholesky(on_device).cpu().numpy())
        packed, pivots = torch.linalg.lu_factor(on_device)
        return Factors(packed.cpu().numpy(), pivots.cpu().numpy() - 1)

    found = {label: with_module(linalg, engine=engine) for label, engine in engines.items()}
    found["SciPy"] = with_module(scipy.linalg)
    return found | ({"PyTorch": with_torch} if (torch := library("torch")) else {})


def measure(
    factor: Callable[[Matrix], Factors], a: Matrix, residual: Residual, repeats: int
) -> tuple[float, float]:
    """Return the median seconds and the worst residual. With repeats, a warm-up comes first."""
    samples, residuals = [], []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        factors = factor(a)
        samples.append(time.perf_counter() - start)
        residuals.append(residual(factors))
        del factors
    return statistics.median(samples[bool(repeats) :]), float(np.max(residuals))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--size", type=int, default=FULL_SIZE, help="the matrices' order")
    parser.add_argument("--orders", nargs="+", choices="CF", default="CF", help="of storage")
    parser.add_argument("--repeats", type=int, default=3, help="warm calls; the median counts")
    parser.add_argument("--devices", help="a filter; these devices then take every update")
    options = parser.parse_args()
    if min(options.size, options.repeats) < 1:
        parser.error("--size and --repeats must be positive")
    if not options.devices and not has_gpu():
        parser.error("there is no GPU; try --size 1024 --devices cpu")
    settings = {"devices": options.devices, "use_blas": False} if options.devices else {}
    engines = {
        "caldgemm": caldgemm.Engine(caldgemm.Config(**settings)),
        "caldgemm, emulation=True": caldgemm.Engine(caldgemm.Config(emulation=True, **settings)),
    }
    print_header(["Case", "Order", "Library", "Seconds", "To SciPy", "Residual", "To SciPy's"])
    passed = True
    for name in "LU", "Cholesky":
        size = options.size
        matrix = fill_random(np.empty((size, size)), 0) if name == "LU" else definite(size)
        for order in options.orders:
            a = matrix if order == "C" else matrix.T
            residual = Residual(a)
            repeats = {"caldgemm": options.repeats, "SciPy": 0}  # which has nothing to set up
            results = {
                label: measure(factor, a, residual, repeats.get(label, 1))
                for label, factor in contenders(name, engines).items()
            }
            their_seconds, their_error = results["SciPy"]
            for label, (seconds, error) in results.items():
                speedup, excess = their_seconds / seconds, error / their_error
                verdict = f"{speedup:.2f}×"
                if label == "caldgemm" and size == FULL_SIZE:
                    verdict = against(speedup, TARGET_SPEEDUP)
                    passed &= speedup >= TARGET_SPEEDUP
                passed &= label not in engines or excess <= RESIDUAL_LIMIT
                cells = f"{seconds:.2f}", verdict, f"{error:.3g}", f"{excess:.2f}×"
                print_row([name, order, label, *cells])
    return int(not passed)


if __name__ == "__main__":
    run_script(main, "--size 1024 --devices cpu")
