"""The scheduler's targets: balance among unequal workers, and the price of a small budget."""

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import numpy as np
from harness import Arena, Referee, Timing, against, multiply, print_header, print_row, run_script
from simulation import simulate

from caldgemm import Config, Engine, Placement, host
from caldgemm.planning.facts import DeviceFacts, DeviceRates, Machine, Shape
from caldgemm.planning.planner import make_plan
from caldgemm.plugins import KernelFacts
from caldgemm.tuning.calibration import NOMINAL_HOST_RATES
from caldgemm.workload import Workload

PARTS = ("simulated", "pair", "gpu")
_TRIALS = 40


def simulated() -> None:
    """Random speeds, sizes and first assignments, through the real planner and dispatcher."""
    random = np.random.default_rng(0)
    print_header(["Devices", "Trials", "Worst excess, in tiles of the slowest (at most 1)"])
    for count in range(2, 9):
        worst = 0.0
        for trial in range(_TRIALS):
            speeds = random.uniform(2e12, 60e12, count).tolist()
            m, n, k = map(int, random.integers(20_000, 60_000, 3))
            config = Config(use_blas=False, dynamic=True, strips=bool(trial % 2), tile=4096)
            plan = make_plan(Shape(m, n, k), config, _imagined_machine(speeds))
            excess = simulate(plan, speeds).makespan_seconds - plan.shape.flops / sum(speeds)
            worst = max(worst, excess / (2 * 4096**2 * k / min(speeds)))
        print_row([count, _TRIALS, f"{worst:.2f} ({'meets' if worst <= 1 else 'MISSES'})"])


def balanced_pair(size: int) -> None:
    """BLAS on some cores and PoCL on as many others, alone and together."""
    cores = host.allowed_cores()
    if len(cores) >= 8:  # the upper half may be hardware threads of the lower, even unannounced
        cores = cores[: len(cores) // 2]
    half = len(cores) // 2
    if "POCL_AFFINITY" not in os.environ:
        # PoCL and OpenBLAS read these when they load, so the pair gets a process of its own.
        counts = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "OPENBLAS_NUM_THREADS")
        variables = dict.fromkeys(counts, str(half)) | {"POCL_AFFINITY": "1"}
        command = [sys.executable, __file__, "--only", "pair", "--pair-size", str(size)]
        subprocess.run(command, env=os.environ | variables, check=True)
        return
    # PoCL binds its threads to the first cores when it starts. BLAS's threads get the rest.
    import scipy.linalg  # noqa: F401

    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        if int(thread) != os.getpid():
            os.sched_setaffinity(int(thread), cores[half:])
    apart = Placement(avoid_cores=tuple(set(host.allowed_cores()) - set(cores[half:])))
    configs = {
        "BLAS": Config(devices="none", blas_threads=half),
        "PoCL": Config(devices="cpu", use_blas=False),
        "both": Config(devices="cpu", use_blas=True, blas_threads=half, placement=apart),
    }
    timings = _race(Workload(m=size, n=size, k=size, alpha=1.0, beta=0.0), configs, rounds=5)
    together = timings["both"].teraflops / (timings["BLAS"].teraflops + timings["PoCL"].teraflops)
    print_header([f"BLAS, {half} cores", f"PoCL, {half} cores", "Both", "To their sum"])
    print_row([*timings.values(), against(together, 0.85)])


def on_gpu(scale: int) -> None:
    alone, with_cpu = Config(devices="gpu", use_blas=False), Config(devices="gpu", use_blas=True)
    cramped = Config(devices="gpu", use_blas=False, device_memory=(4 << 30) // scale**2)
    workloads = [
        Workload(
            m=edge // scale, n=edge // scale, k=edge // scale, alpha=1.0, beta=0.0, pinned=pinned
        )
        for edge, pinned in ((8192, True), (16384, True), (32768, True), (16384, False))
    ]
    Engine(alone).close()  # without a GPU, this says so before the arenas are filled
    arenas = {pin: Arena([w for w in workloads if w.pinned == pin], pin) for pin in (True, False)}
    print_header(["Size", "Memory", "GPU alone", "With the CPU", "Ratio", "In 4 GiB", "Ratio"])
    for workload in workloads:
        largest = workload.m == 32768 // scale
        configs = {"alone": alone, "with": with_cpu} | ({"cramped": cramped} if largest else {})
        base, *others = _race(
            workload, configs, 3 if largest else 7, arenas[workload.pinned]
        ).values()
        cells: list[object] = [workload.m, "pinned" if workload.pinned else "plain", base]
        for timing, target in zip(others, (0.98, 0.85), strict=False):
            cells += [timing, against(base.seconds / timing.seconds, target)]
        print_row(cells + ["-"] * (7 - len(cells)))


def _race(
    workload: Workload, configs: dict[str, Config], rounds: int, arena: Arena | None = None
) -> dict[str, Timing]:
    operands = (arena or Arena([workload], workload.pinned)).operands(workload)
    with ExitStack() as stack:
        engines = {name: stack.enter_context(Engine(config)) for name, config in configs.items()}
        runs = {name: partial(multiply, engine, operands) for name, engine in engines.items()}
        return Referee(operands).race(runs, seconds_each=10.0, rounds=rounds)


def _imagined_machine(speeds: list[float]) -> Machine:
    """Links so fast that each device runs at its kernel's rate."""
    devices = tuple(
        DeviceFacts(
            name=f"gpu {number}",
            kernel=KernelFacts(name="imagined"),
            rates=DeviceRates(speed, upload=1e15, download=1e15, duplex=1e15),
            budget_bytes=80 << 30,
            max_allocation_bytes=20 << 30,
        )
        for number, speed in enumerate(speeds)
    )
    return Machine(devices=devices, threads=64, blas_threads=64, rates=NOMINAL_HOST_RATES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="parts to run")
    parser.add_argument("--pair-size", type=int, default=6144, help="n for BLAS and PoCL")
    parser.add_argument("--scale", type=int, default=1, help="divide the GPU's sizes by this")
    options = parser.parse_args()
    if "simulated" in options.only:
        simulated()
    if "pair" in options.only:
        balanced_pair(options.pair_size)
    if "gpu" in options.only:
        on_gpu(options.scale)


if __name__ == "__main__":
    run_script(main, without_gpu="--only simulated pair --pair-size 2048")
