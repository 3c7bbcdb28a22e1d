"""Threads share engines for random shapes, layouts, data and settings; then comes one huge C."""

import argparse
import math
import random
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import run_script

import caldgemm
from caldgemm.arrays import Matrix
from caldgemm.backends.selection import select
from caldgemm.diagnostics.verification import QuickCheck, fill_random

_THREADS = (1, 1, 2, 8, 16)  # that share one engine
_CALLS_PER_THREAD = 6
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
        raise SystemExit(f"wrong: {engine.config}, {alpha=}, {beta=}, {layouts}: {verdict}")
    assert report is not None
    emulated = any(worker.emulated_flops for worker in report.workers)
    return Counter(products=1, offloaded=report.bytes_to_device > 0, emulated=emulated)


def one_thread(engine: caldgemm.Engine, largest: int, seed: int) -> Counter[str]:
    choose = random.Random(seed)
    return sum((one_product(engine, choose, largest) for _ in range(_CALLS_PER_THREAD)), Counter())


def soak(devices: str, seconds: float, seed: int, largest: int) -> None:
    choose, start = random.Random(seed), time.monotonic()
    has_cpu = any(device.type == "cpu" for device in select(devices))
    counts: Counter[str] = Counter()
    halfway = None
    while (elapsed := time.monotonic() - start) < seconds:
        if elapsed > seconds / 2:
            halfway = halfway or _resources()
        chosen = {name: choose.choice(v) for name, v in _SETTINGS.items() if choose.random() < 0.4}
        emulation, threads = choose.choice((None, False, True)), choose.choice(_THREADS)
        edge = max(1, largest // math.isqrt(threads))  # so that memory stays about the same
        edge = min(edge, _LARGEST_EMULATED_ON_CPU) if emulation and has_cpu else edge
        config = caldgemm.Config(devices=devices, emulation=emulation, **chosen)
        with caldgemm.Engine(config) as engine, ThreadPoolExecutor(threads) as pool:
            seeds = [choose.getrandbits(32) for _ in range(threads)]
            counts = sum(pool.map(partial(one_thread, engine, edge), seeds), counts)
        counts.update(engines=1, shared=threads > 1)
    print(
        f"{counts['products']} products on {counts['engines']} engines ({counts['shared']} shared "
        f"by threads), {counts['offloaded']} with a device, {counts['emulated']} emulated: "
        "all verified"
    )
    print(f"halfway: {halfway}\nat the end: {_resources()}")


def huge_c(devices: str) -> None:
    edge, k = 46_400, 256  # 2.15e9 elements, just over 2**31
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
                raise SystemExit(f"wrong with {c.size} {memory} elements in C: {verdict}")
            print(f"C of {c.size} elements, {memory}: verified")


def _resources() -> str:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096 >> 20
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    return f"{resident} MiB, {threading.active_count()} threads, {descriptors} descriptors"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="gpu")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--largest", type=int, default=5000, help="of m, n and k")
    parser.add_argument("--no-huge", action="store_true", help="skip the C of 17 GB")
    options = parser.parse_args()
    # A device that fails and is covered for would otherwise pass unseen.
    warnings.simplefilter("error", caldgemm.CaldgemmWarning)
    soak(options.devices, options.seconds, options.seed, options.largest)
    if not options.no_huge:
        huge_c(options.devices)


if __name__ == "__main__":
    run_script(main, without_gpu="--devices cpu --largest 600 --no-huge")
