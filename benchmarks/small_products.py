"""Small products beside NumPy, and the cost of a process's first call."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
from harness import print_header, print_row

import caldgemm
from caldgemm.arrays import Matrix
from caldgemm.diagnostics.verification import QuickCheck, fill_random

SIZES = (16, 32, 64, 128, 256, 512, 768, 896, 1024, 1280, 1536, 2048, 3072, 4096)
_SECONDS_EACH = 0.15
_FIRST_CALL = """
import time, numpy, caldgemm
a = numpy.random.default_rng(0).random(({size}, {size}))
start = time.perf_counter()
c = caldgemm.matmul(a, a)
print(time.perf_counter() - start)
assert numpy.allclose(c @ a[0], a @ (a @ a[0]), rtol=1e-11)
"""


def race_numpy(largest: int) -> None:
    print_header(
        ["n", "NumPy, µs", "caldgemm", "Runs on", "NumPy again", "With no GPU", "1.1× + 10 µs"]
    )
    crossover = None
    with caldgemm.Engine() as default, caldgemm.Engine(caldgemm.Config(devices="none")) as no_gpu:
        for size in (size for size in SIZES if size <= largest):
            a, b = (fill_random(np.empty((size, size)), seed) for seed in (1, 2))
            # In pairs: a BLAS call that follows a device's turn is not like one that follows BLAS.
            numpy, ours = _medians([np.matmul, default.matmul], a, b)
            again, on_cpu = _medians([np.matmul, no_gpu.matmul], a, b)
            offloaded = bool(default.plan(size, size, size).devices)
            crossover = (crossover or size) if offloaded else None
            meets = ours <= 1.1 * numpy + 10 and on_cpu <= 1.1 * again + 10
            times = [f"{microseconds:.0f}" for microseconds in (numpy, ours, again, on_cpu)]
            where = "device" if offloaded else "BLAS"
            print_row([size, *times[:2], where, *times[2:], "meets" if meets else "MISSES"])
    print(
        f"\nThe device takes over from n = {crossover}." if crossover else "\nNo size is offloaded."
    )


def first_call(size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("CALDGEMM_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH"), folder)
        command = [sys.executable, "-c", _FIRST_CALL.format(size=size)]
        cold, warm = (
            float(subprocess.check_output(command, env=os.environ | caches)) for _ in "12"
        )
    print(
        f"First call at n = {size}: {cold:.2f} s with a cold cache, {warm:.2f} s with a warm one."
    )


def _medians(
    functions: list[Callable[[Matrix, Matrix], Matrix]], a: Matrix, b: Matrix
) -> list[float]:
    """Microseconds for each function, taking turns."""
    check = QuickCheck(1.0, a, b)
    for function in functions:
        if not check.check(function(a, b)).passed:
            raise SystemExit(f"{function} gave a wrong result at n = {len(a)}")
    samples: list[list[float]] = [[] for _ in functions]
    while len(samples[0]) < 7 or sum(samples[0]) < _SECONDS_EACH:
        for function, times in zip(functions, samples, strict=True):
            start = time.perf_counter()
            function(a, b)
            times.append(time.perf_counter() - start)
    return [statistics.median(times) * 1e6 for times in samples]
