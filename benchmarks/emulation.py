"""The default engine beside the same engine with emulation off, from host memory to host memory.

Rates are in TFLOP/s: the median, and half the range of the runs. Every timed result is verified.
The row 49152 needs 55 GiB of host memory.
"""

import argparse
import math
from dataclasses import replace
from functools import partial

import numpy as np
from harness import (
    Arena,
    Referee,
    Timing,
    against,
    fill_normal,
    multiply,
    print_header,
    print_row,
    run_script,
)
from host_to_host import cases, memory_of, product

from caldgemm import Config, Engine
from caldgemm.cpu.elementwise import for_row_chunks
from caldgemm.diagnostics.energy import EnergyMeter
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine.engine import device_states_of
from caldgemm.execution.problem import Operands

# Ratios on plain memory, and on pinned.
_TARGETS = {"16384": (1.25, 1.35), "32768": (1.65,) * 2, "49152": (1.75,) * 2, "odd": (1.55,) * 2}
_NO_LOSS, _REJECTED_TARGET = 0.98, 0.93
_MOST_ROUNDS, _SECONDS_EACH = 50, 3.0
_GRADING = 1e6  # spans the scales of A's columns, whose inverses scale B's rows
_METERED_SECONDS = 1.0  # ten advances of the GPU's energy counter
_ROWS = ("8192", "16384", "32768", "49152", "odd", "update", "deep", "tall", "graded", "outliers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_ROWS, default=_ROWS, help="rows to run")
    parser.add_argument(
        "--scale", type=int, default=1, help="divide every size by this, to try the script"
    )
    parser.add_argument("--energy", action="store_true", help="add the joules of each product")
    options = parser.parse_args()
    scale = options.scale
    known = {case.name: case.workload for case in cases(scale)}
    known["49152"] = product(49152, 49152, 49152, scale)
    known["odd"] = product(30001, 33013, 31007, scale)
    known |= dict.fromkeys(_REJECTED, known["16384"])
    energy = ["Default, J", "Native, J"] * options.energy
    print_header(["Case", "Memory", "Default", "Emulated", "Native", "Ratio", *energy])
    for pinned in (True, False):
        names = [name for name in _ROWS if name in options.only]
        rows = {name: known[name] for name in names if pinned or name not in _REJECTED}
        if not rows:
            continue
        arena = Arena(rows.values(), pinned, fill=fill_normal)
        for name, workload in rows.items():
            operands = arena.operands(workload)
            target = _TARGETS[name][pinned] if name in _TARGETS else _NO_LOSS
            if spoil := _REJECTED.get(name):  # these rows come last
                fill_normal(operands.a, seed=1)
                fill_normal(operands.b, seed=2)
                spoil(operands)
                target = _REJECTED_TARGET
            _race(name, replace(workload, pinned=pinned), operands, target, options.energy)
        del arena, operands


def _race(name: str, workload: Workload, operands: Operands, target: float, energy: bool) -> None:
    referee = Referee(operands)
    with Engine() as default, Engine(Config(emulation=False)) as native:
        timings = {engine: Timing(operands.flops) for engine in (default, native)}
        plans = [
            one.plan(*operands.sizes, operands.beta, pinned=workload.pinned) for one in timings
        ]
        budget = min((state.budget_bytes for state in device_states_of(default)), default=0)
        joules: dict[Engine, str] = {}
        both_fit = sum(plan.peak_device_bytes for plan in plans) <= budget
        for turn in range(_MOST_ROUNDS):
            for engine in list(timings)[:: -1 if turn % 2 else 1]:
                run = partial(multiply, engine, operands)
                if not (turn and both_fit):
                    run()  # makes the buffers, and heats the device
                samples = [referee.time(name, run)]
                while not both_fit and sum(samples) < _SECONDS_EACH / 2:
                    samples.append(referee.time(name, run))
                timings[engine].samples += samples
                if energy and engine not in joules:
                    joules[engine] = _joules(engine, operands, timings[engine].seconds)
                for state in () if both_fit else device_states_of(engine):
                    state.feeder.call(state.free_buffers)
            if turn % 2 and sum(timings[native].samples) > _SECONDS_EACH:
                break
        report = default.last_report
    assert report is not None
    share = sum(worker.emulated_flops for worker in report.workers) / report.flops
    ours, theirs = timings.values()
    ratio = against(theirs.seconds / ours.seconds, target)
    print_row([name, memory_of(workload), ours, f"{share:.0%}", theirs, ratio, *joules.values()])


def _joules(engine: Engine, operands: Operands, seconds_each: float) -> str:
    """Meter products that follow each other without a pause, and return the mean."""
    assert engine.last_report is not None
    meter = EnergyMeter([worker.name for worker in engine.last_report.workers])
    calls = math.ceil(_METERED_SECONDS / seconds_each)
    meter.start()
    for _ in range(calls):
        multiply(engine, operands)
    joules = meter.stop()
    return "no counter" if joules is None else f"{joules / calls:.0f}"


def _grade(operands: Operands) -> None:
    """Scale along k, which leaves the product as it is but fails every certificate."""
    a, b = operands.a, operands.b
    scale = _GRADING ** np.random.default_rng(0).random(a.shape[1])
    for_row_chunks(a, lambda rows: np.multiply(a[rows], scale, out=a[rows]))
    for_row_chunks(b, lambda rows: np.divide(b[rows], scale[rows, None], out=b[rows]))


def _add_outliers(operands: Operands) -> None:
    """Let outliers meet zeros in every step, too rarely for the host's samples to see them."""
    operands.a[1::256, ::256], operands.b[::256, 1::256] = 1e12, 0.0


# These make data of which every step is rejected.
_REJECTED = {"outliers": _add_outliers, "graded": _grade}


if __name__ == "__main__":
    run_script(main, without_gpu="--scale 64, which runs on BLAS")
