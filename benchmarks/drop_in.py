"""How much faster single calls of an unchanged program are under `caldgemm run`, once warm.

    python benchmarks/drop_in.py [--size N] [--only CASE ...] [options of caldgemm run]

The program alone makes each call once, and every offloaded result is compared with that one.
Exits with 1 if a result differs or was not offloaded, or if the full size misses a target.
"""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from harness import against, has_gpu, print_header, print_row
from programs import caldgemm_run, run_python
from unchanged_calls import CASES

FULL_SIZE = 12000
PRODUCT = "numpy.matmul"
SOLVERS = [case for case in CASES if case != PRODUCT]
TARGET_EACH, TARGET_MEDIAN, TARGET_PRODUCT = 8.0, 15.0, 20.0
MOST_START_SECONDS = 0.020
TOLERANCE = 1e-7  # of a result's norm; a random matrix's condition number can reach 10⁷
_PROGRAM = Path(__file__).with_name("unchanged_calls.py")
_STARTS = """
import subprocess, sys, timeit
print(min(timeit.repeat(lambda: subprocess.run([sys.executable, "-c", ""]), number=1, repeat=10)))
"""

Samples = Sequence[tuple[float, list[float]]]


def verify(case: str, ours: Samples, alone: Samples) -> None:
    [(_, expected)] = alone
    for _, found in ours:
        error = np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)
        if not error <= TOLERANCE:
            sys.exit(f"{case} differs from the program's own result by {error:.1e} of its norm")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--size", type=int, default=FULL_SIZE, help="the matrices' edge")
    parser.add_argument("--repeats", type=int, default=3, help="warm calls; the median counts")
    parser.add_argument(
        "--only", nargs="+", choices=CASES, default=SOLVERS, help="default: solvers"
    )
    options, run_options = parser.parse_known_args()
    size, repeats, cases = options.size, options.repeats, list(dict.fromkeys(options.only))
    if size < 2 or repeats < 1:
        parser.error("--size must be at least 2, and --repeats at least 1")
    if not run_options and not has_gpu():
        parser.error("there is no GPU; try --size 300 --min-size 64 --no-blas")

    launcher = caldgemm_run(run_options)
    process = run_python(launcher, _PROGRAM, size, 1 + repeats, *cases)
    print(process.stderr, end="", flush=True)
    taken = re.findall(r"(\d+) (?:\w+ calls?, offloaded before|dgemm calls?, off)", process.stderr)
    if sum(map(int, taken)) < repeats * len(cases):
        sys.exit("not every call was offloaded; without a GPU, try --min-size 64 --no-blas")
    ours = json.loads(process.stdout)
    alone = json.loads(run_python([], _PROGRAM, size, 1, *cases).stdout)

    misses = []

    def verdict(ratio: float, target: float) -> str:
        misses.append(size == FULL_SIZE and ratio < target)
        return against(ratio, target) if size == FULL_SIZE else f"{ratio:.2f}×"

    print_header([f"Call at {size}, verified", "Alone, s", "First, s", "Warm, s", "Ratio"])
    ratios = {}
    for case in cases:
        verify(case, ours[case], alone[case])
        (first, *later), [(own, _)] = [seconds for seconds, _ in ours[case]], alone[case]
        ratios[case] = own / (warm := statistics.median(later))
        ratio = verdict(ratios[case], TARGET_PRODUCT if case == PRODUCT else TARGET_EACH)
        print_row([case, f"{own:.3f}", f"{first:.3f}", f"{warm:.3f}", ratio])
    if ratios.keys() >= {*SOLVERS}:
        median = statistics.median(ratios[case] for case in SOLVERS)
        print_row(["the solvers' median", "", "", "", verdict(median, TARGET_MEDIAN)])

    under, plain = (float(run_python(one, "-c", _STARTS).stdout) for one in (launcher, []))
    delay = under - plain
    print(f"\nPython starts {1e3 * delay:.1f} ms later (at most {1e3 * MOST_START_SECONDS:.0f} ms)")
    return int(any(misses) or (size == FULL_SIZE and delay > MOST_START_SECONDS))


if __name__ == "__main__":
    sys.exit(main())
