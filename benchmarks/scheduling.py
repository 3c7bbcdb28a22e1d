"""The scheduler's targets: balance among unequal workers, and the price of a small budget."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from harness import Arena, Referee, against, multiply, print_header, print_row, run_script
from simulation import simulate

from caldgemm import Config, Engine, Placement
from caldgemm.arrays import Matrix
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine.calibration import NOMINAL_HOST_RATES
from caldgemm.execution.problem import Operands
from caldgemm.planning.facts import DeviceFacts, DeviceRates, Machine, Shape
from caldgemm.planning.planner import make_plan
from caldgemm.plugins import KernelFacts
from caldgemm.system import topology

PARTS = ("simulated", "pair", "gpu")
_TRIALS = 40
_SECONDS_EACH = 10.0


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
    """BLAS on some cores and PoCL on as many others: alone, scheduled, and split by hand."""
    cores = topology.allowed_cores()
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
    apart = Placement(avoid_cores=tuple(set(topology.allowed_cores()) - set(cores[half:])))
    configs = {
        "BLAS": Config(devices="none", blas_threads=half, placement=apart),
        "PoCL": Config(devices="cpu", use_blas=False),
        "both": Config(devices="cpu", use_blas=True, blas_threads=half, placement=apart),
    }
    workload = Workload(m=size, n=size, k=size, alpha=1.0, beta=0.0)
    operands = Arena([workload], pinned=False).operands(workload)
    with _engines(configs) as engines:
        by_hand = partial(_split_by_hand, engines["BLAS"], engines["PoCL"], operands)
        runs = _runs(engines, operands) | {"by hand": by_hand}
        blas, pocl, both, split = Referee(operands).race(runs, _SECONDS_EACH).values()
    summed = blas.teraflops + pocl.teraflops
    alone = [f"BLAS, {half} cores", f"PoCL, {half} cores"]
    print_header([*alone, "Both", "To their sum", "Split by hand", "To their sum"])
    verdict = against(both.teraflops / summed, 0.85)
    print_row([blas, pocl, both, verdict, split, f"{split.teraflops / summed:.2f}×"])


def _split_by_hand(blas: Engine, pocl: Engine, operands: Operands) -> Matrix:
    """One cut by the rates alone, and no scheduler: this shows whether the cores add up at all."""
    on_blas, on_pocl = (alone.gflops for alone in (blas.last_report, pocl.last_report) if alone)
    cut = 64 * round(len(operands.c) * on_blas / (on_blas + on_pocl) / 64)
    parts = [
        engine.submit(1.0, operands.a[rows], operands.b, 0.0, operands.c[rows], overwrite_c=True)
        for engine, rows in ((blas, slice(cut)), (pocl, slice(cut, None)))
    ]
    for part in parts:
        part.result()
    return operands.c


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
        operands = arenas[workload.pinned].operands(workload)
        with _engines(configs) as engines:
            # A shared host moves a short call by several percent, and the aim is within two.
            rounds = 3 if largest else 25
            timings = Referee(operands).race(_runs(engines, operands), _SECONDS_EACH, rounds)
        base, *others = timings.values()
        cells: list[object] = [workload.m, "pinned" if workload.pinned else "plain", base]
        for timing, target in zip(others, (0.98, 0.85), strict=False):
            cells += [timing, against(base.seconds / timing.seconds, target)]
        print_row(cells + ["-"] * (7 - len(cells)))


@contextmanager
def _engines(configs: dict[str, Config]) -> Iterator[dict[str, Engine]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(Engine(config)) for name, config in configs.items()}


def _runs(engines: dict[str, Engine], operands: Operands) -> dict[str, Callable[[], Matrix]]:
    return {name: partial(multiply, engine, operands) for name, engine in engines.items()}


def _imagined_machine(speeds: list[float]) -> Machine:
    """Links so fast that each device runs at its kernel's rate."""
    devices = tuple(
        DeviceFacts(
            name=f"gpu {number}",
            kernel=KernelFacts(name="imagined"),
            rates=DeviceRates(speed, upload=1e15, download=1e15, duplex=1e15),
            budget_bytes=80 << 30,
            max_allocation_bytes=20 << 30,
            is_named=True,  # so that even the slowest takes part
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
