"""How much faster an unchanged NumPy script multiplies under `caldgemm run`, once warm.

    python benchmarks/drop_in.py [--size N] [options of caldgemm run]

Exits with 1 if a product is wrong or was not offloaded, or if the full size misses the target.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import has_gpu

FULL_SIZE = 16384
TARGET_SPEEDUP = 20.0

_SCRIPT = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np

def fill(rows):
    np.random.default_rng().random(out=rows)
    rows -= 0.5

size, repeats = map(int, sys.argv[1:])
a, b = np.empty((size, size)), np.empty((size, size))
list(ThreadPoolExecutor().map(fill, np.array_split(a, 16) + np.array_split(b, 16)))
a[:256, :256] @ b[:256, :256]  # starts BLAS's threads

products, seconds = [], []
for _ in range(repeats):
    start = time.perf_counter()
    products.append(a @ b)
    seconds.append(time.perf_counter() - start)
"""
# The script has ended, and taken its times, before it hears of caldgemm.
_VERIFY = """
import json
from caldgemm.diagnostics.verification import QuickCheck

quick = QuickCheck(1.0, a, b)
if not all(quick.check(c).passed for c in products):
    sys.exit("a product is wrong")
print(json.dumps(seconds))
"""


def time_script(launcher: Sequence[str], size: int, repeats: int) -> tuple[list[float], str]:
    """The seconds of each verified product, and what the script's process said on stderr."""
    path = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    result = subprocess.run(
        [*launcher, sys.executable, "-c", _SCRIPT + _VERIFY, str(size), str(repeats)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(f"the script failed with status {result.returncode}:\n{result.stderr}")
    return json.loads(result.stdout), result.stderr


def show(label: str, size: int, seconds: float) -> None:
    print(f"{label:32}{seconds:9.3f} s{2 * size**3 / seconds / 1e9:10.0f} GFLOP/s", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--size", type=int, default=FULL_SIZE, help="the matrices' edge")
    parser.add_argument("--repeats", type=int, default=3, help="warm products; the median counts")
    options, run_options = parser.parse_known_args()
    size, repeats = options.size, options.repeats
    if min(size, repeats) < 1:
        parser.error("--size and --repeats must be positive")

    if not run_options and not has_gpu():
        parser.error("there is no GPU; try --size 1024 --min-size 512 --no-blas")

    launcher = [sys.executable, "-m", "caldgemm", "run", "--stats", *run_options, "--"]
    (first, *warm), messages = time_script(launcher, size, 1 + repeats)
    print(messages, end="")
    offloaded = re.search(r"offloaded (\d+) of \d+ dgemm", messages)
    if not offloaded or int(offloaded[1]) <= repeats:
        sys.exit("not every product was offloaded; without a GPU, try --min-size 512 --no-blas")
    show("caldgemm run, first product", size, first)
    for seconds in warm:
        show("caldgemm run, warm", size, seconds)

    [alone], _ = time_script([], size, 1)
    show("NumPy alone", size, alone)
    speedup = alone / statistics.median(warm)
    print(f"speed-up {speedup:.1f}x, verified (target at {FULL_SIZE}: {TARGET_SPEEDUP:.0f}x)")
    return int(size == FULL_SIZE and speedup < TARGET_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
