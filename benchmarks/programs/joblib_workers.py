"""The seconds of each round of joblib's workers, which multiply, solve and check the results."""

import json
import multiprocessing
import sys
import time
from threading import Barrier

import joblib  # type: ignore[import-untyped]
import numpy as np

_TOLERANCE = 1e-7  # a random matrix's condition number can reach 10⁷
_BARRIER_SECONDS = 200


def work(size: int, rounds: int, seed: int, barrier: Barrier) -> list[float]:
    generator = np.random.default_rng(seed)
    a, v, seconds = generator.random((size, size)), generator.random(size), []
    a -= 0.5
    for number in range(rounds):
        if number < 2:  # the first round starts the engine
            barrier.wait(_BARRIER_SECONDS)
        start = time.perf_counter()
        square, x = a @ a, np.linalg.solve(a, v)
        seconds.append(time.perf_counter() - start)
        for found, expected in (square @ v, a @ (a @ v)), (a @ x, v):
            if not np.linalg.norm(found - expected) < _TOLERANCE * np.linalg.norm(expected):
                raise ArithmeticError(f"worker {seed} has a wrong result")
    return seconds


if __name__ == "__main__":
    size, workers, rounds = map(int, sys.argv[1:])
    with multiprocessing.Manager() as manager:
        barrier = manager.Barrier(workers)
        jobs = [joblib.delayed(work)(size, rounds, seed, barrier) for seed in range(workers)]
        print(json.dumps(joblib.Parallel(workers)(jobs)))
