"""How much faster unchanged scripts run under `caldgemm run`, from start to exit.

    python benchmarks/whole_programs.py [--scale S] [--only NAME ...] [options of caldgemm run]

The times include making the data and starting the engine. A small run first fills caldgemm's cache.
Exits with 1 if results differ or no device was used, or if a full size misses the target.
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
# Each takes about 20 s alone on 16 Xeon cores.
FULL_SIZES = {"covariance": 18000, "ridge_regression": 14000, "linear_system": 22000}
TARGET_SPEEDUP = 3.0
TOLERANCE = 1e-6  # a random system's condition number can reach 10⁸
_WARM_UP_SIZE = 6000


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


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--scale", type=float, default=1.0, help="divide every size by this")
    parser.add_argument("--only", nargs="+", choices=FULL_SIZES, default=list(FULL_SIZES))
    options, run_options = parser.parse_known_args()
    if not 0 < options.scale <= min(FULL_SIZES.values()) / 2:
        parser.error("--scale must be positive, and leave every size at least 2")
    if not run_options and not has_gpu():
        parser.error("there is no GPU; try --scale 32 --min-size 64 --no-blas --devices cpu")

    launcher = [sys.executable, "-m", "caldgemm", "run", "--stats", *run_options, "--"]
    print_header(["Program", "Size", "Alone, s", "Under `caldgemm run`, s", "Ratio"])
    passed, messages = True, []
    for name in options.only:
        size = round(FULL_SIZES[name] / options.scale)
        if size > _WARM_UP_SIZE:
            run_example(launcher, name, _WARM_UP_SIZE)
        offloaded, alone = run_example(launcher, name, size), run_example([], name, size)
        if not re.search(r"devices did [1-9]", offloaded.messages):
            sys.exit(f"{name} used no device:\n{offloaded.messages}")
        pairs = zip(offloaded.results, alone.results, strict=True)
        if not alone.results or not all(math.isclose(*pair, rel_tol=TOLERANCE) for pair in pairs):
            sys.exit(f"{name} printed {offloaded.results}, but alone it printed {alone.results}")
        speedup = alone.seconds / offloaded.seconds
        verdict = against(speedup, TARGET_SPEEDUP) if options.scale == 1 else f"{speedup:.2f}×"
        passed &= options.scale != 1 or speedup >= TARGET_SPEEDUP
        print_row([name, size, f"{alone.seconds:.1f}", f"{offloaded.seconds:.1f}", verdict])
        messages.append(f"\n{name}:\n{offloaded.messages}")
    print(*messages, sep="", end="")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
