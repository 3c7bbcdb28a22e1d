"""A process's first product, with an empty cache and with a full one, beside NumPy's.

Each figure comes from a fresh process with default settings, and each result is verified. The empty
cache includes NVIDIA's own. The full one is what the largest product and its set-up have left.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np
from harness import against, print_header, print_row, run_script

import caldgemm
from caldgemm.api import default_engine
from caldgemm.diagnostics.verification import QuickCheck, fill_random

EDGES = 2048, 4096, 8192, 16384
MOST_RATIO, SLACK_SECONDS, LEAST_GAIN = 1.25, 0.1, 8.0
_CHILD = "child"


class Call(NamedTuple):
    seconds: float
    device_share: float
    exit_seconds: float  # from the script's last line to the end of the process


def first_product(library: str, edge: str, fills_cache: str) -> None:
    """In a fresh process, print the first call's seconds, the devices' share, and the time."""
    n, multiply = int(edge), caldgemm.matmul if library == "caldgemm" else np.matmul
    a, b = (fill_random(np.empty((n, n)), seed) for seed in (1, 2))
    check = QuickCheck(1.0, a, b)
    start = time.perf_counter()
    c = multiply(a, b)
    seconds, share = time.perf_counter() - start, 0.0
    if not (verdict := check.check(c)).passed:
        raise SystemExit(f"{library} gave a wrong result: {verdict}")
    if library == "caldgemm" and (report := default_engine().last_report):
        share = sum(one.flops for one in report.workers if one.kind != "blas") / report.flops
    if fills_cache:
        default_engine().plan(n, n, n)  # which waits for all that the call has left undone
    del a, b, c, check
    print(json.dumps([seconds, share, time.time()]))


def in_new_process(library: str, edge: int, cache: str, fills_cache: bool = False) -> Call:
    command = [sys.executable, __file__, _CHILD, library, str(edge), "yes" * fills_cache]
    caches = {"CALDGEMM_CACHE_DIR": cache, "CUDA_CACHE_PATH": f"{cache}/nvidia"}
    child = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=False)
    if child.returncode:
        raise SystemExit(f"{library} at {edge} ended with status {child.returncode}")
    seconds, share, ended = json.loads(child.stdout)
    return Call(seconds, share, time.time() - ended)


def judged(call: Call, numpy_seconds: float) -> tuple[str, bool]:
    is_met = call.seconds <= MOST_RATIO * numpy_seconds + SLACK_SECONDS
    return f"{call.seconds:.3f} ({'meets' if is_met else 'MISSES'})", is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of every edge; default: 1")
    edges = [max(1, round(parser.parse_args().scale * edge)) for edge in EDGES]
    print("Seconds of a process's first product. The last two columns give cold; warm.")
    print_header(["n", "NumPy", "Limit", "Cold", "Warm", "On devices", "Exit, s"])
    is_met, gain = True, 0.0
    with tempfile.TemporaryDirectory() as full:
        for edge in reversed(edges):
            is_largest = edge == edges[-1]
            numpy_seconds = in_new_process("numpy", edge, full).seconds
            with tempfile.TemporaryDirectory() as empty:
                cold = in_new_process("caldgemm", edge, full if is_largest else empty, is_largest)
            warm = in_new_process("caldgemm", edge, full)
            texts, verdicts = zip(
                *(judged(one, numpy_seconds) for one in (cold, warm)), strict=True
            )
            is_met &= all(verdicts)
            gain = gain or numpy_seconds / warm.seconds
            limit = MOST_RATIO * numpy_seconds + SLACK_SECONDS
            shares = f"{cold.device_share:.0%}; {warm.device_share:.0%}"
            exits = f"{cold.exit_seconds:.2f}; {warm.exit_seconds:.2f}"
            print_row([edge, f"{numpy_seconds:.3f}", f"{limit:.3f}", *texts, shares, exits])
    print(f"\nWarm at {edges[-1]}, against NumPy's speed: {against(gain, LEAST_GAIN)}")
    return int(not is_met or gain < LEAST_GAIN)


if __name__ == "__main__":
    if sys.argv[1:2] == [_CHILD]:
        first_product(*sys.argv[2:])
    else:
        run_script(main, "--scale 0.1")
