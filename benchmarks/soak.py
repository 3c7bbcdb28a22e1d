"""Threads share engines for random shapes, layouts, data and settings; then comes one huge C."""

import math
import mmap
import random
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import caldgemm
from benchmarks.harness.bench import Bench
from benchmarks.harness.rows import Row, row
from benchmarks.harness.timing import BenchmarkError
from caldgemm.arrays import Matrix
from caldgemm.backends.selection import select
from caldgemm.diagnostics.verification import QuickCheck, fill_random

LARGEST_EDGE = 5000
HUGE_EDGE, HUGE_DEPTH = 46_400, 256  # C has just over 2**31 elements

_THREADS = (1, 1, 2, 8, 16)  # that share one engine
_CALLS_PER_THREAD = 6
_COUNTED = "Engines", "Shared", "Products", "Offloaded", "Emulated"
_LARGEST_EMULATED_ON_CPU = 96
_SWITCH = (False, True)
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "use_blas": (False, False, True),
    "gpu_ratio": (0.5, 0.9, 1.0),
    "tile": (200, 333, 512, 1024, 2000),
    "k_tile": (100, 257, 1024),
    "bbuffers": (1, 2, 5),
    "preallocate": (2, 4),
    "output": ("device", "host"),
    "balancing": ("count", "area", "speed"),
    "device_memory": (300 << 20, 1 << 30),
    "range_rounding": ("on", "force", "off"),
    "copy_threads": (1, 3),
    **dict.fromkeys(("dynamic", "gpu_c", "simple_queuing", "overlap", "small_tiles"), _SWITCH),
}


def measure(bench: Bench) -> Iterator[Row]:
    """Random products on many threads for --seconds, and then a C of 17 GB."""
    devices = bench.devices or "gpu"
    with warnings.catch_warnings():
        # A device that fails and is covered for would otherwise pass unseen.
        warnings.simplefilter("error", caldgemm.CaldgemmWarning)
        yield from soak(devices, bench.seconds, bench.edge(LARGEST_EDGE))
        yield from huge_c(devices, bench.edge(HUGE_EDGE), bench.edge(HUGE_DEPTH))


def random_matrix(choose: random.Random, rows: int, columns: int) -> Matrix:
    layout = choose.choice(("plain", "pinned", "pinned window", "window", "stepped", "swapped"))
    shape = (rows, 2 * columns) if layout == "stepped" else (rows + 2, columns + 3)
    shape = shape if "window" in layout or layout == "stepped" else (rows, columns)
    order: Any = choose.choice("CF")
    if "pinned" in layout:
        whole = caldgemm.empty(shape, order)
    else:
        whole = np.empty(shape, ">f8" if layout == "swapped" else float, order)
    data, seed = choose.choice(("uniform",) * 4 + ("normal", "graded")), choose.getrandbits(32)
    fill_random(whole, seed)
    if data == "normal":
        whole[...] = np.random.default_rng(seed).standard_normal(shape)
    elif data == "graded":  # which emulation can certify along one axis, but not along k
        along = choose.choice(((shape[0], 1), (1, shape[1])))
        whole *= 2.0 ** np.random.default_rng(seed).integers(-40, 40, along)
    return whole[::-1, ::2] if layout == "stepped" else whole[-rows:, -columns:]


def one_product(engine: caldgemm.Engine, choose: random.Random, largest: int) -> Counter[str]:
    """Verify a random product, and count it by who took part."""
    m, n, k = (choose.randint(1, choose.choice((40, largest, largest, largest))) for _ in "mnk")
    alpha, beta = choose.choice((1.0, -1.0, 0.3)), choose.choice((0.0, 1.0, -2.5))
    a, b, c = random_matrix(choose, m, k), random_matrix(choose, k, n), random_matrix(choose, m, n)
    if not beta:
        c[...] = np.nan
    check = QuickCheck(alpha, a, b, beta, c)
    with caldgemm.pinned(a, b, c) if choose.random() < 0.2 else nullcontext():
        if choose.random() < 0.2:
            future = engine.submit(alpha, a, b, beta, c, overwrite_c=True)
            future.result()
            report = future.report
        else:
            engine.dgemm(alpha, a, b, beta, c, overwrite_c=True)
            report = engine.last_report
    if not (verdict := check.check(c)).passed:
        layouts = [(x.shape, x.strides, x.dtype) for x in (a, b, c)]
        raise BenchmarkError(f"wrong: {engine.config}, {alpha=}, {beta=}, {layouts}: {verdict}")
    assert report is not None
    emulated = any(worker.emulated_flops for worker in report.workers)
    return Counter(Products=1, Offloaded=int(report.bytes_to_device > 0), Emulated=int(emulated))


def one_thread(engine: caldgemm.Engine, largest: int, seed: int) -> Counter[str]:
    choose = random.Random(seed)
    return sum((one_product(engine, choose, largest) for _ in range(_CALLS_PER_THREAD)), Counter())


def soak(devices: str, seconds: float, largest: int) -> Iterator[Row]:
    """Give the totals and the process's resources after each quarter of the time."""
    choose, start = random.Random(0), time.monotonic()
    has_cpu = any(device.type == "cpu" for device in select(devices))
    counts: Counter[str] = Counter()
    for quarter in range(1, 5):
        while (elapsed := time.monotonic() - start) < quarter / 4 * seconds or not counts:
            counts.update(one_engine(devices, choose, largest, has_cpu))
        totals = {name: counts[name] for name in _COUNTED}
        yield row("Soak, all verified", {"Seconds": round(elapsed), **totals, **_resources()})


def one_engine(devices: str, choose: random.Random, largest: int, has_cpu: bool) -> Counter[str]:
    chosen = {name: choose.choice(v) for name, v in _SETTINGS.items() if choose.random() < 0.4}
    emulation, threads = choose.choice((None, False, True)), choose.choice(_THREADS)
    edge = max(1, largest // math.isqrt(threads))  # so that memory stays about the same
    edge = min(edge, _LARGEST_EMULATED_ON_CPU) if emulation and has_cpu else edge
    config = caldgemm.Config(devices=devices, emulation=emulation, **chosen)
    with caldgemm.Engine(config) as engine, ThreadPoolExecutor(threads) as pool:
        seeds = [choose.getrandbits(32) for _ in range(threads)]
        counts = Counter(Engines=1, Shared=int(threads > 1))
        return sum(pool.map(partial(one_thread, engine, edge), seeds), counts)


def huge_c(devices: str, edge: int, k: int) -> Iterator[Row]:
    a, b, c = (
        fill_random(np.empty(shape), seed)
        for seed, shape in enumerate(((edge, k), (k, edge), (edge, edge)))
    )
    check = QuickCheck(-1.0, a, b, 1.0)
    with caldgemm.Engine(caldgemm.Config(devices=devices, use_blas=False)) as engine:
        for memory, pins in (("plain", nullcontext()), ("pinned", caldgemm.pinned(a, b, c))):
            check.rebase(c)
            with pins:
                engine.dgemm(-1.0, a, b, 1.0, c, overwrite_c=True)
            if not (verdict := check.check(c)).passed:
                raise BenchmarkError(f"wrong with {c.size} {memory} elements in C: {verdict}")
            yield row("A huge C, verified", {"Memory": memory, "Elements": c.size})


def _resources() -> dict[str, int]:
    return {
        "Resident MiB": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20,
        "Threads": threading.active_count(),
        "Descriptors": len(list(Path("/proc/self/fd").iterdir())),
    }
