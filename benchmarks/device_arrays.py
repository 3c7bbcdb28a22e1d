"""Operands that lie on the card, with default settings, beside their library's own routines.

    python benchmarks/device_arrays.py [--library torch|cupy] [--scale X]

The contenders take turns, and each call is timed until the card is idle. Every turn's result is
verified along a random vector. Exits with 1 if one is wrong, or at full scale misses its target.
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from harness import against, print_header, print_row, run_script
from peers import library

import caldgemm
from caldgemm import linalg
from caldgemm.diagnostics.verification import EPSILON
from caldgemm.libraries import Library, library_of

PRODUCT_TARGETS = {8192: 1.35, 16384: 1.5, 32768: 1.65}
SMALL_ORDERS, SMALL_RATIO, SMALL_SECONDS = (64, 128, 256, 512, 1024, 2048, 3000, 4096), 1.05, 20e-6
SOLVER_ORDER, SOLVER_TARGET = 32768, 1.35
# At its power cap a GPU's clock follows the last second's work, so large products take long turns.
_TURN_SECONDS, _SMALL_TURN_SECONDS, _ROUNDS = 0.4, 0.02, 3


class Bench:
    def __init__(self, name: str, xp: Any, device: str = "cuda") -> None:
        self._name, self.xp, self._device = name, xp, device
        self.place: Library = library_of(self.random(1))  # type: ignore[assignment]

    def random(self, *shape: int) -> Any:
        if self._name == "cupy":
            return self.xp.random.standard_normal(shape)
        return self.xp.randn(shape, dtype=self.xp.float64, device=self._device)

    def free(self) -> None:
        if self._name == "cupy":
            self.xp.get_default_memory_pool().free_all_blocks()
        else:
            self.xp.cuda.empty_cache()

    def lu_factor(self, a: Any) -> Any:
        if self._name == "cupy":
            return importlib.import_module("cupyx.scipy.linalg").lu_factor(a, check_finite=False)
        return self.place.getrf(a)

    def race(
        self, runs: list[Callable[[], Any]], error: Callable[[Any], float], turn_seconds: float
    ) -> list[float]:
        """Return each contender's median seconds. The first turn is a warm-up."""
        samples: list[list[float]] = [[] for _ in runs]
        for round_number in range(1 + _ROUNDS):
            for run, own in zip(runs, samples, strict=True):
                turn: list[float] = []
                while sum(turn) < turn_seconds:
                    result = None
                    self.place.synchronize()
                    start = time.perf_counter()
                    result = run()
                    self.place.synchronize()
                    turn.append(time.perf_counter() - start)
                own += turn * bool(round_number)
                if not error(result) < 1:
                    raise SystemExit(f"{run} errs by {error(result):.3g} n eps")
        return list(map(statistics.median, samples))

    def residual(self, found: Any, expected: Any) -> float:
        """Return it in units of n eps."""
        norm = self.xp.linalg.norm
        return float(norm(found - expected) / norm(expected)) / (len(found) * EPSILON)

    def product(self, n: int, turn_seconds: float) -> list[float]:
        a, b, v = self.random(n, n), self.random(n, n), self.random(n)
        runs: list[Any] = [partial(matmul, a, b) for matmul in (caldgemm.matmul, self.xp.matmul)]
        return self.race(runs, lambda c: self.residual(c @ v, a @ (b @ v)), turn_seconds)

    def lu(self, n: int) -> list[float]:
        a, v, xp = self.random(n, n), self.random(n), self.xp

        def error(result: Any) -> float:
            (lu, pivots), rows = result, list(range(n))
            for row, pivot in enumerate(pivots.tolist()):
                rows[row], rows[pivot] = rows[pivot], rows[row]
            upper = xp.triu(lu) @ v
            return self.residual(xp.tril(lu, -1) @ upper + upper, (a @ v)[rows])

        runs: list[Any] = [partial(linalg.lu_factor, a), partial(self.lu_factor, a)]
        return self.race(runs, error, _TURN_SECONDS)

    def cholesky(self, n: int) -> list[float]:
        a, v = self.random(n, n), self.random(n)
        a = self.place.copy(a + a.T)
        a.reshape(-1)[:: n + 1] += 3.1 * n**0.5 + 3  # the condition number is about 20
        runs: list[Any] = [partial(linalg.cholesky, a, True), partial(self.xp.linalg.cholesky, a)]
        return self.race(runs, lambda x: self.residual(x @ (x.T @ v), a @ v), _TURN_SECONDS)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--library", choices=["torch", "cupy"], default="torch")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on every order")
    options = parser.parse_args()
    if (xp := library(options.library)) is None:
        parser.error(f"{options.library} is missing, or sees no GPU")
    bench, verdicts = Bench(options.library, xp), []

    print_header(["Product", "caldgemm, µs", f"{options.library} {xp.__version__}, µs", "Target"])
    for order in SMALL_ORDERS:
        ours, theirs = bench.product(n := max(8, round(order * options.scale)), _SMALL_TURN_SECONDS)
        verdicts.append(ours <= SMALL_RATIO * theirs + SMALL_SECONDS)
        verdict = "meets" if verdicts[-1] else "MISSES"
        print_row([n, f"{1e6 * ours:.0f}", f"{1e6 * theirs:.0f}", verdict])

    print_header(["Case", "n", "caldgemm, TFLOP/s", f"{options.library}, TFLOP/s", "Ratio"])
    product = partial(bench.product, turn_seconds=_TURN_SECONDS)
    cases: list[Any] = [("matmul", product, 2, *row) for row in PRODUCT_TARGETS.items()]
    cases += [("lu_factor", bench.lu, 2 / 3, SOLVER_ORDER, SOLVER_TARGET)]
    cases += [("cholesky", bench.cholesky, 1 / 3, SOLVER_ORDER, SOLVER_TARGET)]
    for name, measure, flops_per_cube, order, target in cases:
        bench.free()
        ours, theirs = measure(n := max(8, round(order * options.scale)))
        rates = (f"{flops_per_cube * n**3 / seconds / 1e12:.3g}" for seconds in (ours, theirs))
        print_row([name, n, *rates, against(theirs / ours, target)])
        verdicts.append(theirs / ours >= target)
    return int(options.scale == 1 and not all(verdicts))


if __name__ == "__main__":
    run_script(main, without_gpu="solvers.py, since this script needs one")
