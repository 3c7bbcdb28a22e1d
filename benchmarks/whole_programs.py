"""How much faster unchanged scripts run under `caldgemm run`, from start to exit.

    python benchmarks/whole_programs.py [--size N] [--only NAME ...] [options of caldgemm run]

A short run alone suggests a size at which the script takes about 20 s. An untimed run then fills
caldgemm's cache. The times include making the data and starting the engine.
"Offloaded" is the seconds in offloaded calls; the rest of a run is the program's own work.
Exits with 1 if results differ or no device was used, or if a chosen size misses the target.
"""

import argparse
import math
import re
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from harness import against, has_gpu, print_header, print_row
from programs import ROOT, caldgemm_run, run_python

TARGETS = {"covariance": 3, "ridge_regression": 3, "linear_system": 4, "gaussian_process": 4}
SECONDS_ALONE = 20.0
TOLERANCE = 1e-6  # a random system's condition number can reach 10⁸
_TRIAL_SIZE = 10000
_GROWTH = 2.6  # a script's time grows as this power of its size: between its copies and its flops


class Outcome(NamedTuple):
    seconds: float
    results: list[float]  # the number that ends each line of output
    messages: str


def run_example(launcher: Sequence[str], name: str, size: int) -> Outcome:
    start = time.perf_counter()
    process = run_python(launcher, ROOT / "examples" / f"{name}.py", size)
    seconds = time.perf_counter() - start
    results = [float(line.split()[-1]) for line in process.stdout.splitlines()]
    return Outcome(seconds, results, process.stderr)


def size_for(name: str) -> int:
    seconds = run_example([], name, _TRIAL_SIZE).seconds
    return int(round(_TRIAL_SIZE * (SECONDS_ALONE / seconds) ** (1 / _GROWTH), -2))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--size", type=int, help="for every script; there is then no target")
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=TARGETS)
    options, run_options = parser.parse_known_args()
    if options.size is not None and options.size < 2:
        parser.error("--size must be at least 2")
    if not run_options and not has_gpu():
        parser.error("there is no GPU; try --size 500 --min-size 64 --no-blas --devices cpu")

    launcher = caldgemm_run(run_options)
    waiting_launcher = caldgemm_run([*run_options, "--no-blas"])  # so that all kernels get built
    print_header(["Program", "Size", "Alone, s", "Under `caldgemm run`, s", "Offloaded", "Ratio"])
    passed, messages = True, []
    for name in options.only:
        size = options.size or size_for(name)
        alone = run_example([], name, size)
        run_example(waiting_launcher, name, size)
        offloaded = run_example(launcher, name, size)
        if not re.search(r"devices did [1-9]", offloaded.messages):
            sys.exit(f"{name} used no device:\n{offloaded.messages}")
        pairs = zip(offloaded.results, alone.results, strict=True)
        if not alone.results or not all(math.isclose(*pair, rel_tol=TOLERANCE) for pair in pairs):
            sys.exit(f"{name} printed {offloaded.results}, but alone it printed {alone.results}")
        speedup = alone.seconds / offloaded.seconds
        verdict = f"{speedup:.2f}×" if options.size else against(speedup, TARGETS[name])
        passed &= bool(options.size) or speedup >= TARGETS[name]
        in_calls = sum(map(float, re.findall(r"\(\S+ flops in (\S+) s", offloaded.messages)))
        seconds = (f"{one:.1f}" for one in (alone.seconds, offloaded.seconds, in_calls))
        print_row([name, size, *seconds, verdict])
        messages.append(f"\n{name}:\n{offloaded.messages}")
    print(*messages, sep="", end="")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
