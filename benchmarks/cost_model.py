"""The planner's chosen plan, timed against its own estimate and against its best few rivals.

The rivals are the model's next best tilings, on either kernel, and the plan that each correcting
constant's removal would choose. So one run also shows which constants move the figure.
"""

import statistics
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import caldgemm
from benchmarks.harness import rows
from benchmarks.harness.bench import Bench
from benchmarks.harness.operands import Arena, Product, ProductReferee, cube
from benchmarks.harness.rows import Cell, Row, row
from benchmarks.harness.timing import Pace, Run, Timing
from caldgemm.engine import adaptive_planner
from caldgemm.engine.engine import run_routine
from caldgemm.engine.preparation import Preparation
from caldgemm.execution.problem import Operands
from caldgemm.execution.watch import Watch, watching
from caldgemm.planning import search
from caldgemm.planning.facts import Shape
from caldgemm.planning.plan import Plan

MEDIAN_TARGET, WORST_TARGET = 0.05, 0.15
GRID = [  # each on plain arrays and on pinned ones
    *map(cube, (1500, 2048, 3001, 4096, 6000, 8192, 12000, 16384)),
    Product(8192, 8192, 8192, beta=1.0),
    Product(16384, 16384, 1024, beta=1.0),
    Product(16384, 16384, 4096, beta=1.0),
    Product(16384, 16384, 16384, beta=1.0),
    Product(2048, 2048, 65536),
    Product(65536, 2048, 2048),
    Product(4096, 20000, 8192),
]
# Each correcting constant of caldgemm.planning, and the value at which it has no effect.
NEUTRAL = {
    "model._EMULATED_RUN_SECONDS": 0.0,
    "model._EXPOSED_PYTHON_SHARE": 0.0,
    "model._SHORT_RUN_COST": 1.0,
    "model.ROW_BYTES": 0,
}
CHOSEN = "chosen"
RIVALS = 3
_PACE = Pace(samples=4, turn_seconds=0.03)


class Result(NamedTuple):
    """One shape's plans by the labels that lead to them, and the timing of each distinct one."""

    plans: dict[str, Plan]
    timings: dict[str, Timing]  # by description

    def seconds(self, label: str) -> float:
        return self.timings[describe(self.plans[label])].seconds

    def loss(self, label: str = CHOSEN) -> float:
        """Return how much slower this plan is than the best one."""
        return self.seconds(label) / min(map(self.seconds, self.plans)) - 1


def measure(bench: Bench) -> Iterator[Row]:
    """The planner's choice, against its estimate and its best rivals."""
    results = []
    with caldgemm.Engine(bench.config()) as engine:
        for pinned in False, True:
            arena = Arena(bench, GRID, pinned)
            for operands in map(arena.operands, GRID):
                results.append(_race_plans(bench, engine, operands))
                yield _shape_row(operands, arena.memory, results[-1])
    for name in NEUTRAL:
        yield _constant_row(name, results)
    median, worst = _losses(results, CHOSEN)
    losses = {"Median": median.at_most(MEDIAN_TARGET), "Worst": worst.at_most(WORST_TARGET)}
    yield row("Loss to the best rival", {"Shapes": len(results), **losses})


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


def plans_for(engine: caldgemm.Engine, shape: Shape) -> dict[str, Plan]:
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
        forced |= {"emulation._is_faster": lambda *_, verdict=emulates: verdict}
        forced |= {"planner._blas_alone_wins": lambda *_: False, "search._candidates": untaken}
        for rank in range(RIVALS + (emulates == plans[CHOSEN].emulates)):
            if (rival := plan(forced)).emulates != emulates:
                break
            taken.append(rival.tiling)
            others.append((rank > 0, rival.seconds, rival))  # each kernel's best comes first
    distinct = {describe(one): one for *_, one in sorted(others, key=lambda other: other[:2])}
    distinct.pop(describe(plans[CHOSEN]), None)
    best = list(distinct.values())[:RIVALS]
    return plans | {f"rival {rank}": one for rank, one in enumerate(best, 1)}


def _race_plans(bench: Bench, engine: caldgemm.Engine, operands: Operands) -> Result:
    # Unlike matmul, dgemm makes a plan even for a product that it would leave to BLAS.
    arguments = operands.alpha, operands.a, operands.b, operands.beta, operands.c
    run = partial(engine.dgemm, *arguments, overwrite_c=True)

    @contextmanager
    def following(plan: Plan) -> Iterator[Run]:
        engine._resources.scheduler._last_short.clear()
        with mock.patch.object(Preparation, "plan", lambda *_, **__: plan):
            yield run
        engine._resources.scheduler._last_short.clear()

    with watching(Watch(is_warm_up=True)) as watch:  # so that the planner learns nothing
        run()
        plans = plans_for(engine, watch.plans[0].shape)
        contenders = {describe(plan): partial(following, plan) for plan in plans.values()}
        return Result(plans, bench.race(contenders, ProductReferee(operands), _PACE))


def _shape_row(operands: Operands, memory: str, result: Result) -> Row:
    chosen, best = result.plans[CHOSEN], result.plans[min(result.plans, key=result.seconds)]
    cells: dict[str, Cell | str | int] = {
        "Shape": " × ".join(map(str, operands.sizes)) + ", beta 1" * bool(operands.beta),
        "Memory": memory,
        "Chosen": describe(chosen),
        "ms": rows.duration(result.timings[describe(chosen)], 1e3),
        "Estimate": rows.number(chosen.seconds / result.seconds(CHOSEN) - 1, "+.0%"),
        "Plans": len(result.timings),
        "Loss": rows.number(result.loss(), ".1%"),
        "Best, if another": describe(best) if result.loss() else "",
    }
    details = []
    for name, timing in result.timings.items():
        labels = [label for label, plan in result.plans.items() if describe(plan) == name]
        plan = result.plans[labels[0]].to_dict()
        details.append({"name": name, "labels": labels, "samples": timing.samples, "plan": plan})
    return row("The chosen plans", cells, details)


def _constant_row(name: str, results: list[Result]) -> Row:
    changed = [one for one in results if describe(one.plans[name]) != describe(one.plans[CHOSEN])]
    times = ", ".join(f"{one.seconds(name) / one.seconds(CHOSEN) - 1:+.0%}" for one in changed)
    median, worst = _losses(results, name)
    effect: dict[str, str | int] = {"Plans changed": len(changed), "Their time": times}
    losses = {"Median loss": median, "Worst loss": worst}
    return row("The correcting constants", {"Without": name, **effect, **losses})


def _losses(results: list[Result], label: str) -> tuple[Cell, Cell]:
    losses = [one.loss(label) for one in results]
    return rows.number(statistics.median(losses), ".1%"), rows.number(max(losses), ".1%")
