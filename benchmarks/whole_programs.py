"""How much faster unchanged scripts run under `caldgemm run`, from start to exit.

    python benchmarks/whole_programs.py [--size N] [--only NAME ...] [options of caldgemm run]

Each size is adjusted until the script takes about 20 s alone.
The times include making the data and starting the engine. A small run first fills caldgemm's cache.
"Offloaded" is the seconds in offloaded calls; the rest of a run is the program's own work.
Exits with 1 if results differ or no device was used, or if a chosen size misses the target.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness import against, has_gpu, print_header, print_row

ROOT = Path(__file__).parents[1]
PROGRAMS = ("covariance", "ridge_regression", "linear_system")
SECONDS_ALONE = 20.0
TARGET_SPEEDUP = 3.0
TOLERANCE = 1e-6  # a random system's condition number can reach 10⁸
_WARM_UP_SIZE = 7000
_MOST_RESIZINGS = 3
_GROWTH = 2.5  # a script's time grows as this power of its size: between its copies and its flops


class Outcome(NamedTuple):
    seconds: float
    results: list[float]  # the number that ends each line of output
    messages: str


def run_example(launcher: Sequence[str], name: str, size: int) -> Outcome:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [*launcher, sys.executable, str(ROOT / "examples" / f"{name}.py"), str(size)]
    start = time.perf_counter()
    process = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"{name} failed with status {process.returncode}:\n{process.stderr}")
    results = [float(line.split()[-1]) for line in process.stdout.splitlines()]
    return Outcome(seconds, results, process.stderr)


def run_alone(name: str, size: int | None) -> tuple[int, Outcome]:
    """Run at the given size, or find one that takes about SECONDS_ALONE."""
    resizings = 0 if size else _MOST_RESIZINGS
    size = size or _WARM_UP_SIZE
    alone = run_example([], name, size)
    for _ in range(resizings):
        if math.isclose(alone.seconds, SECONDS_ALONE, rel_tol=0.15):
            break
        size = int(round(size * (SECONDS_ALONE / alone.seconds) ** (1 / _GROWTH), -2))
        alone = run_example([], name, size)
    return size, alone


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--size", type=int, help="for every script; there is then no target")
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    options, run_options = parser.parse_known_args()
    if options.size is not None and options.size < 2:
        parser.error("--size must be at least 2")
    if not run_options and not has_gpu():
        parser.error("there is no GPU; try --size 500 --min-size 64 --no-blas --devices cpu")

    launcher = [sys.executable, "-m", "caldgemm", "run", "--stats", *run_options, "--"]
    print_header(["Program", "Size", "Alone, s", "Under `caldgemm run`, s", "Offloaded", "Ratio"])
    passed, messages = True, []
    for name in options.only:
        size, alone = run_alone(name, options.size)
        if size > _WARM_UP_SIZE:
            run_example(launcher, name, _WARM_UP_SIZE)
        offloaded = run_example(launcher, name, size)
        if not re.search(r"devices did [1-9]", offloaded.messages):
            sys.exit(f"{name} used no device:\n{offloaded.messages}")
        pairs = zip(offloaded.results, alone.results, strict=True)
        if not alone.results or not all(math.isclose(*pair, rel_tol=TOLERANCE) for pair in pairs):
            sys.exit(f"{name} printed {offloaded.results}, but alone it printed {alone.results}")
        speedup = alone.seconds / offloaded.seconds
        verdict = f"{speedup:.2f}×" if options.size else against(speedup, TARGET_SPEEDUP)
        passed &= bool(options.size) or speedup >= TARGET_SPEEDUP
        in_calls = sum(map(float, re.findall(r"\(\S+ flops in (\S+) s", offloaded.messages)))
        seconds = (f"{one:.1f}" for one in (alone.seconds, offloaded.seconds, in_calls))
        print_row([name, size, *seconds, verdict])
        messages.append(f"\n{name}:\n{offloaded.messages}")
    print(*messages, sep="", end="")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
