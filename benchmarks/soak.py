"""Random shapes, layouts and settings for a while, every result verified; then one huge C."""

import argparse
import random
import threading
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from harness import run_script

import caldgemm
from caldgemm.arrays import Matrix
from caldgemm.diagnostics.verification import QuickCheck, fill_random

_CALLS_PER_ENGINE = 6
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
    fill_random(whole, choose.getrandbits(32))
    return whole[::-1, ::2] if layout == "stepped" else whole[-rows:, -columns:]


def one_product(engine: caldgemm.Engine, choose: random.Random, largest: int) -> bool:
    """Returns whether a device took part."""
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
    return report is not None and report.bytes_to_device > 0


def soak(devices: str, seconds: float, seed: int, largest: int) -> None:
    choose, start = random.Random(seed), time.monotonic()
    products = offloaded = engines = 0
    halfway = None
    while (elapsed := time.monotonic() - start) < seconds:
        if elapsed > seconds / 2:
            halfway = halfway or _resources()
        chosen = {name: choose.choice(v) for name, v in _SETTINGS.items() if choose.random() < 0.4}
        with caldgemm.Engine(caldgemm.Config(devices=devices, **chosen)) as engine:
            offloaded += sum(one_product(engine, choose, largest) for _ in range(_CALLS_PER_ENGINE))
        products, engines = products + _CALLS_PER_ENGINE, engines + 1
    print(f"{products} products on {engines} engines, {offloaded} with a device: all verified")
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
