"""This times CUDA against OpenCL from host to host. They take turns, and each run is verified."""

import argparse
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from harness import Arena, Referee, Timing, against, multiply, print_header, print_row, run_script
from host_to_host import memory_of, product

import caldgemm
from caldgemm.arrays import Matrix
from caldgemm.backends.selection import select
from caldgemm.config import BACKENDS
from caldgemm.diagnostics.workload import Workload
from caldgemm.execution.device_state import memory_budget

_TARGET = 0.97


def workloads(scale: int) -> dict[str, Workload]:
    cubes = {str(size): product(size, size, size, scale) for size in (2048, 16384, 32768)}
    return cubes | {"update": replace(product(32768, 32768, 1920, scale), alpha=-1.0, beta=1.0)}


def take_turns(
    referee: Referee, runs: Mapping[str, Callable[[], Matrix]], seconds: float
) -> dict[str, Timing]:
    """After a warm-up each, run them in turn until each has two samples and has had its time."""
    for name, run in runs.items():
        referee.time(name, run)
    timings = {name: Timing(referee.operands.flops) for name in runs}
    while any(len(one.samples) < 2 or sum(one.samples) < seconds for one in timings.values()):
        for name, run in runs.items():
            timings[name].samples.append(referee.time(name, run))
    return timings


def compare(
    name: str, workload: Workload, arena: Arena, config: caldgemm.Config, seconds: float
) -> None:
    operands = arena.operands(workload)
    with ExitStack() as stack:
        engines = {
            str(backend): stack.enter_context(caldgemm.Engine(replace(config, backend=backend)))
            for backend in BACKENDS
        }
        runs = {backend: partial(multiply, engine, operands) for backend, engine in engines.items()}
        timings = take_turns(Referee(operands), runs, seconds)
        for backend, engine in engines.items():
            assert engine.last_report is not None
            worker = engine.last_report.workers[0]
            if worker.backend != backend or not worker.flops:
                raise SystemExit(f"{name} did not run on {backend}: {engine.last_report}")
    opencl, cuda = timings["opencl"], timings["cuda"]
    ratio = against(opencl.seconds / cuda.seconds, _TARGET)
    print_row([name, memory_of(workload), opencl, cuda, ratio])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(workloads(1))}; default: all")
    parser.add_argument("--device", default="nvidia:gpu:0", help="a device filter")
    parser.add_argument("--scale", type=int, default=1, help="divides every size")
    parser.add_argument("--seconds", type=float, default=1.5, help="of products, for each figure")
    options = parser.parse_args()
    known = workloads(options.scale)
    if unknown := set(options.cases) - known.keys():
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    chosen = {name: known[name] for name in options.cases or known}
    # Both engines hold their buffers at once, so each gets half of the usual budget.
    (device,) = select(options.device, backend="cuda")
    budget = memory_budget(device, caldgemm.Config()) // 2
    config = caldgemm.Config(devices=options.device, use_blas=False, device_memory=budget)
    arena = Arena(chosen.values(), pinned=False)
    print_header([device.name, "Memory", "OpenCL, TFLOP/s", "CUDA", "CUDA over OpenCL"])
    for pinned in (True, False):
        with caldgemm.pinned(arena.memory) if pinned else nullcontext():
            for name, workload in chosen.items():
                compare(name, replace(workload, pinned=pinned), arena, config, options.seconds)


if __name__ == "__main__":
    run_script(main, without_gpu="another machine: this needs an NVIDIA card and caldgemm[cuda13]")
