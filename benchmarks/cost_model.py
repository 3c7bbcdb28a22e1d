"""The planner's chosen plan, timed against its own estimate and against its best few rivals.

The rivals are the model's next best tilings, on either kernel, and the plan that each correcting
constant's removal would choose. So one run also shows which constants move the figure.
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from harness import Arena, Referee, fill_normal, multiply, print_header, print_row, run_script

import caldgemm
from caldgemm.arrays import Matrix
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine import adaptive_planner
from caldgemm.engine.engine import run_routine
from caldgemm.engine.preparation import Preparation
from caldgemm.execution.problem import Operands
from caldgemm.execution.watch import Watch, watching
from caldgemm.planning import search
from caldgemm.planning.facts import Shape
from caldgemm.planning.plan import Plan

MEDIAN_TARGET, WORST_TARGET = 0.05, 0.15
GRID = [  # m, n, k and beta, each on plain arrays and on pinned ones
    *((edge, edge, edge, 0.0) for edge in (1500, 2048, 3001, 4096, 6000, 8192, 12000, 16384)),
    (8192, 8192, 8192, 1.0),
    (16384, 16384, 1024, 1.0),
    (16384, 16384, 4096, 1.0),
    (2048, 2048, 65536, 0.0),
    (65536, 2048, 2048, 0.0),
    (4096, 20000, 8192, 0.0),
]
# Each correcting constant of caldgemm.planning, and the value at which it has no effect.
NEUTRAL = {
    "emulation._LEAST_SAVING": 0.0,
    "search._LINK_WEIGHT": 0.0,
    "model._SHORT_RUN_COST": 1.0,
    "model.SHORT_ROW_COST": 1.0,
    "model.ROW_BYTES": 0,
    "routes._EXPOSED_SHARE": 0.0,
}
CHOSEN = "chosen"
_LEAST_TURNS, _MOST_TURNS = 2, 9


class Result(NamedTuple):
    """One shape's plans by the labels that lead to them, and the seconds of each distinct one."""

    work: Workload
    plans: dict[str, Plan]
    samples: dict[str, list[float]]  # by description

    def seconds(self, label: str) -> float:
        return statistics.median(self.samples[describe(self.plans[label])])

    def loss(self, label: str = CHOSEN) -> float:
        """Return how much slower this plan is than the best one."""
        return self.seconds(label) / min(map(self.seconds, self.plans)) - 1


def describe(plan: Plan) -> str:
    """Name a plan by all that changes its run."""
    if not plan.devices:
        return "BLAS"
    tiling, device = plan.tiling, plan.devices[0]
    words = ["int8" if plan.emulates else "fp64"]
    words += [f"{tiling.tile_rows}x{tiling.tile_columns}x{tiling.k_tile}"]
    words += ["short" if plan.is_short else f"{device.walk} {'/'.join(map(str, device.slots))}"]
    words += [f"merge {device.routes.host_share:g}"] * plan.shape.reads_c
    return " ".join(words + ["with BLAS"] * plan.has_blas)


@contextmanager
def planning_with(changes: Mapping[str, object]) -> Iterator[None]:
    with ExitStack() as patches:
        for name, value in changes.items():
            patches.enter_context(mock.patch(f"caldgemm.planning.{name}", value))
        for cached in adaptive_planner._cached_plan, search.best_tiling:
            cached.cache_clear()
            patches.callback(cached.cache_clear)
        yield


def plans_for(engine: caldgemm.Engine, shape: Shape, rivals: int) -> dict[str, Plan]:
    def plan(changes: Mapping[str, object]) -> Plan:
        with planning_with(changes):
            return run_routine(engine, lambda scheduler, log: scheduler.plan(shape, log))

    plans = {CHOSEN: plan({})} | {name: plan({name: value}) for name, value in NEUTRAL.items()}
    others, candidates = [], search._candidates
    for emulates in False, True:
        taken: list[object] = []

        def untaken(*arguments: Any, taken: list[object] = taken) -> list[Any]:
            found = candidates(*arguments)
            return [tiling for tiling in found if tiling not in taken] or found

        forced: dict[str, object] = {}
        forced |= {"emulation._saves_enough": lambda *_, verdict=emulates: verdict}
        forced |= {"planner._blas_alone_wins": lambda *_: False, "search._candidates": untaken}
        for rank in range(rivals + (emulates == plans[CHOSEN].emulates)):
            if (rival := plan(forced)).emulates != emulates:
                break
            taken.append(rival.tiling)
            others.append((rank > 0, rival.seconds, rival))  # each kernel's best comes first
    distinct = {describe(one): one for *_, one in sorted(others, key=lambda other: other[:2])}
    distinct.pop(describe(plans[CHOSEN]), None)
    best = list(distinct.values())[:rivals]
    return plans | {f"rival {rank}": one for rank, one in enumerate(best, 1)}


def measure(
    engine: caldgemm.Engine, arena: Arena, work: Workload, rivals: int, deadline: float
) -> Result:
    """Verify each plan, and then time them in turn, twice or as often as there is time for."""
    operands = arena.operands(work)
    with watching(Watch(is_warm_up=True)) as watch:
        multiply(engine, operands)
    plans, referee = plans_for(engine, watch.plans[0].shape, rivals), Referee(operands)
    distinct = {describe(plan): plan for plan in plans.values()}
    for name, plan in distinct.items():
        referee.time(name, partial(run_plan, engine, operands, plan))
    samples: dict[str, list[float]] = {name: [] for name in distinct}
    for turn in range(_MOST_TURNS):
        if turn >= _LEAST_TURNS and time.monotonic() > deadline:
            break
        for name, plan in distinct.items():
            run_plan(engine, operands, plan)
            report = engine.last_report
            assert report is not None
            samples[name].append(report.seconds - report.setup_seconds)  # less any new buffers
    return Result(work, plans, samples)


def run_plan(engine: caldgemm.Engine, operands: Operands, plan: Plan) -> Matrix:
    with (
        mock.patch.object(Preparation, "plan", return_value=plan),
        watching(Watch(is_warm_up=True)),
    ):
        engine._resources.scheduler._last_short.clear()
        return multiply(engine, operands)


def print_result(result: Result) -> None:
    work, best = result.work, min(result.plans, key=result.seconds)
    seconds, chosen = result.seconds(CHOSEN), result.plans[CHOSEN]
    sizes = f"{work.m}x{work.n}x{work.k}{' beta' * bool(work.beta)}{' pinned' * work.pinned}"
    better = describe(result.plans[best]) if result.loss() else ""
    error, loss = f"{chosen.seconds / seconds - 1:+.0%}", f"{result.loss():.1%}"
    print_row(
        [sizes, describe(chosen), f"{seconds * 1e3:.1f}", error, len(result.samples), loss, better]
    )


def print_constants(results: list[Result]) -> None:
    print_header(["Without", "Plans changed", "Their time", "Median loss", "Worst loss"])
    for name in NEUTRAL:
        changed = [
            one for one in results if describe(one.plans[name]) != describe(one.plans[CHOSEN])
        ]
        ratios = ", ".join(f"{one.seconds(name) / one.seconds(CHOSEN) - 1:+.0%}" for one in changed)
        losses = [one.loss(name) for one in results]
        print_row(
            [name, len(changed), ratios, f"{statistics.median(losses):.1%}", f"{max(losses):.1%}"]
        )


def raw_rows(results: list[Result]) -> Iterator[dict[str, Any]]:
    for result in results:
        for name, samples in result.samples.items():
            labels = [label for label, plan in result.plans.items() if describe(plan) == name]
            row = {"name": name, "labels": labels, "samples": samples}
            yield asdict(result.work) | row | {"plan": result.plans[labels[0]].to_dict()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", metavar="FILTER", default="gpu", help="default: gpu")
    parser.add_argument("--scale", type=float, default=1.0, help="of every edge; default: 1")
    parser.add_argument("--rivals", type=int, default=3, help="for each shape; default: 3")
    parser.add_argument("--seconds", type=float, default=55, help="to aim for; default: 55")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every plan and timing")
    options = parser.parse_args()
    if options.rivals < 1:
        parser.error("--rivals must be at least 1")
    sizes = [([max(1, round(options.scale * edge)) for edge in mnk], beta) for *mnk, beta in GRID]
    grid = [Workload(m=m, n=n, k=k, alpha=1.0, beta=beta) for (m, n, k), beta in sizes]
    results: list[Result] = []
    start, seconds_each = time.monotonic(), options.seconds / (2 * len(grid))
    # BLAS would take every product that is small enough for a CPU device.
    use_blas = False if "cpu" in options.devices else None
    with caldgemm.Engine(caldgemm.Config(devices=options.devices, use_blas=use_blas)) as engine:
        print_header(["Shape", "Chosen", "ms", "Estimate", "Plans", "Loss", "Best, if another"])
        for pinned in False, True:
            arena = Arena(grid, pinned, fill_normal)
            for work in grid:
                deadline = start + seconds_each * (len(results) + 1)
                case = replace(work, pinned=pinned)
                results.append(measure(engine, arena, case, options.rivals, deadline))
                print_result(results[-1])
                if options.json:  # at once, so that a run which is cut short leaves its rows
                    options.json.write_text(json.dumps(list(raw_rows(results)), indent=1))
            del arena
    print_constants(results)
    losses = [result.loss() for result in results]
    figures = {
        "median": (statistics.median(losses), MEDIAN_TARGET),
        "worst": (max(losses), WORST_TARGET),
    }
    print()
    for name, (loss, target) in figures.items():
        verdict = "meets" if loss <= target else "MISSES"
        print(f"Loss to the best rival, {name}: {loss:.1%} ({verdict} {target:.0%})")
    return int(any(loss > target for loss, target in figures.values()))


if __name__ == "__main__":
    run_script(main, "--devices cpu --scale 0.03")
