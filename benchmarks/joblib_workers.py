"""Whether joblib's workers, under `caldgemm run` with no option, share one card fairly.

    python benchmarks/joblib_workers.py [--size N] [--workers N] [options of caldgemm run]

The workers begin together. Each multiplies and solves for some rounds, and checks every result.
Exits with 1 if a result is wrong, anything warns, or a worker starves: its later rounds were not
offloaded, or took over twice as long as another's.
"""

import argparse
import json
import re
import statistics
import sys

from harness import has_gpu, print_header, print_row
from programs import caldgemm_run, run_python

MOST_SPREAD = 2.0
_PROGRAM = """
import json, multiprocessing, sys, time
import joblib, numpy as np

size, workers, rounds = map(int, sys.argv[1:])

def work(seed, barrier):
    generator = np.random.default_rng(seed)
    a, v, seconds = generator.random((size, size)), generator.random(size), []
    a -= 0.5
    for number in range(1 + rounds):
        if number < 2:  # the first round starts the engine
            barrier.wait(300)
        start = time.perf_counter()
        square, x = a @ a, np.linalg.solve(a, v)
        seconds.append(time.perf_counter() - start)
        for found, expected in (square @ v, a @ (a @ v)), (a @ x, v):
            assert np.linalg.norm(found - expected) < 1e-7 * np.linalg.norm(expected), "wrong"
    return seconds

with multiprocessing.Manager() as manager:
    barrier = manager.Barrier(workers)
    jobs = [joblib.delayed(work)(seed, barrier) for seed in range(workers)]
    print(json.dumps(joblib.Parallel(workers)(jobs)))
"""


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--size", type=int, default=16384, help="the matrices' edge")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3, help="after the first")
    options, run_options = parser.parse_known_args()
    if min(options.size, options.workers) < 2 or options.rounds < 1:
        parser.error("--size and --workers must be at least 2, and --rounds at least 1")
    if not run_options and not has_gpu():
        parser.error("there is no GPU; try --size 300 --min-size 64 --no-blas")

    sizes = options.size, options.workers, options.rounds
    process = run_python(caldgemm_run(run_options), "-c", _PROGRAM, *sizes)
    print(process.stderr, end="")
    print_header(["Worker, verified", "First round, s", "Later rounds, s"])
    means = []
    for worker, (first, *later) in enumerate(json.loads(process.stdout)):
        means.append(statistics.mean(later))
        print_row([worker, f"{first:.2f}", f"{means[-1]:.2f}"])
    spread = max(means) / min(means)
    print(f"\nThe slowest takes {spread:.2f}× the time of the fastest (at most {MOST_SPREAD:g}×)")

    offloaded = re.findall(r"offloaded (\d+) of \d+ (?:dgemm|dgesv) calls", process.stderr)
    if sum(map(int, offloaded)) < 2 * options.rounds * options.workers:
        sys.exit("not every call of the later rounds was offloaded")
    return int(spread > MOST_SPREAD or "warning" in process.stderr.lower())


if __name__ == "__main__":
    sys.exit(main())
