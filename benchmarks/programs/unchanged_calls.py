"""The seconds and results of NumPy's and SciPy's calls, in a program that knows no caldgemm."""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import scipy.linalg

# Each takes a general matrix, a definite one and a vector.
CASES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "numpy.solve": lambda a, definite, b: np.linalg.solve(a, b),
    "numpy.inv": lambda a, definite, b: np.linalg.inv(a),
    "numpy.cholesky": lambda a, definite, b: np.linalg.cholesky(definite),
    "numpy.slogdet": lambda a, definite, b: np.linalg.slogdet(a),
    "scipy.solve": lambda a, definite, b: scipy.linalg.solve(a, b),
    "scipy.inv": lambda a, definite, b: scipy.linalg.inv(a),
    "scipy.cho_factor": lambda a, definite, b: scipy.linalg.cho_factor(definite)[0],
    "numpy.matmul": lambda a, definite, b: a @ definite,
}
_PARTS = 16


def operands(size: int) -> tuple[Any, Any, Any]:
    def fill(rows: Any, seed: int) -> None:
        np.random.default_rng(seed).random(out=rows)
        rows -= 0.5

    a = np.empty((size, size))
    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, np.array_split(a, _PARTS), range(_PARTS)))
    definite = scipy.linalg.toeplitz(np.r_[4 * size**0.5, a[0, 1:]])
    return a, definite, np.random.default_rng(_PARTS).standard_normal(size)


def measure(case: str, a: Any, definite: Any, b: Any) -> tuple[float, list[float]]:
    """Return the seconds of one call, and a vector that depends on all of its result."""
    start = time.perf_counter()
    result = CASES[case](a, definite, b)
    seconds = time.perf_counter() - start
    return seconds, list(result @ b if np.ndim(result) == 2 else result)


if __name__ == "__main__":
    size, repeats, pause_seconds = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    data = operands(size)
    samples = {case: [measure(case, *data)] for case in CASES}
    time.sleep(pause_seconds)
    for case in CASES:
        samples[case] += [measure(case, *data) for _ in range(repeats)]
    print(json.dumps(samples))
