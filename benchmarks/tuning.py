"""The tuning guide's tables, with no profile in force.

Speeds are relative to a table's first row, since other parts give the rates themselves.
"""

import pickle
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from benchmarks import kernels
from benchmarks.harness import rows
from benchmarks.harness.bench import Bench, OnEngine
from benchmarks.harness.operands import Arena, Product, ProductReferee, cube, multiply
from benchmarks.harness.rows import Cell, Row, row
from benchmarks.harness.timing import BenchmarkError, Pace, Timing
from caldgemm import Engine
from caldgemm.diagnostics.explain import explain
from caldgemm.engine import calibration
from caldgemm.engine.engine import TrialEngine
from caldgemm.engine.profiles import Profile
from caldgemm.execution.watch import Watch, watching
from caldgemm.families import ozaki
from caldgemm.families.defaults import Builtin
from caldgemm.on_device.trial import open_alone
from caldgemm.report import Report
from caldgemm.tuning.axes import label

BUFFERS_TABLE = "Tuning: bbuffers and preallocation, at 16384³"
TIMELINE_FILE = "tuning-timeline.pickle"  # a plan has no stored format of its own
LEAST_SHARE_OF_BEST = 0.95  # for the default tiles
LARGE, MEDIUM = cube(16384), cube(8192)

_PACE = Pace(turn_seconds=0.25)
_ENERGY_PACE = Pace(turns=1, samples=1, burst_seconds=1.0)  # ten advances of the GPU's counter

Settings = Mapping[str, Any]  # Config's fields, at full scale


class Point(NamedTuple):
    name: str
    timing: Timing
    report: Report


def measure(bench: Bench) -> Iterator[Row]:
    """The tables and pictures of the tuning guide."""
    pinned, plain = Arena(bench, [LARGE], True), Arena(bench, [LARGE], False)
    yield from _stages(bench, pinned, plain)
    yield _link(bench)
    yield _timeline(bench, plain)

    tiles = [{"tile": edge} for edge in (2048, 4096, 8192)]
    points = _race(bench, pinned, LARGE, [{}, *tiles, {"k_tile": 2048}, {"k_tile": 16384}])
    yield from _table("Tuning: tile sizes, at 16384³", points, judges_defaults=True)

    buffers = [{"bbuffers": b, "preallocate": p} for b in (None, 2, 4, 8) for p in (0, 8)]
    yield from _table(BUFFERS_TABLE, _race(bench, pinned, LARGE, buffers), with_first_call=True)

    for arena in pinned, plain:
        routes: list[Settings] = [{}, {"gpu_c": False}, {"gpu_c": True}]
        points = _race(bench, arena, MEDIUM._replace(beta=1.0), routes)
        yield from _table(f"Tuning: GPU_C, at {arena.memory} 8192³ with beta = 1", points)

    points = _race(bench, pinned, MEDIUM, [{}, {"simple_queuing": False}, {"overlap": False}])
    yield from _table("Tuning: queuing and overlap, at 8192³", points)
    budgets = [{"device_memory": mib << 20} for mib in (1024, 256)]
    yield from _table("Tuning: low memory, at 8192³", _race(bench, pinned, MEDIUM, [{}, *budgets]))
    yield from _energy(bench, pinned, plain)


def _stages(bench: Bench, pinned: Arena, plain: Arena) -> Iterator[Row]:
    alone, shared = _race(bench, pinned, LARGE, [{}, {"use_blas": True}])
    (staged,) = _race(bench, plain, LARGE, [{}])
    device, operands = bench.device, plain.operands(kernels.PRODUCT)
    if rows.emulated(alone.report).value:
        name, kernel = "INT8", kernels.emulating(device, ozaki.candidates(device)[0], operands)
    else:
        name, kernel = "FP64", kernels.native(device, Builtin(), operands)
    timing = bench.race({name: kernel}, kernels.ResidentReferee(operands), kernels.PACE)[name]
    kernel_rate, flops = operands.flops / timing.seconds, plain.operands(LARGE).flops
    stages = {"pinned": alone, "plain arrays": staged, "pinned, with a CPU share": shared}
    for stage, point in stages.items():
        share = rows.number(flops / point.timing.seconds / kernel_rate, ".0%")
        cells = {f"Of the {name} kernel's rate": share, "Emulated": rows.emulated(point.report)}
        yield row("Tuning: stages, at 16384³", {"Host to host": stage, **cells})


def _link(bench: Bench) -> Row:
    device, budget = bench.device, calibration.LEAST_BUDGET_BYTES
    link = calibration.measure_device(*open_alone(device, Builtin()), device.pinned_doubles, budget)
    rates = {"Up": link.upload, "Down": link.download, "Both ways at once": link.duplex}
    return row("The link, in GB/s", {way: rows.number(x / 1e9) for way, x in rates.items()})


def _timeline(bench: Bench, arena: Arena) -> Row:
    def watched(engine: Engine) -> object:
        with watching(Watch(timed=True)) as watch:
            watches.append(watch)
            return multiply(operands, engine)

    watches: list[Watch] = []
    operands, contender = arena.operands(LARGE), OnEngine(partial(_engine, bench, {}), watched)
    bench.race({"the timeline's product": contender}, ProductReferee(operands), Pace(turns=1))
    if not watches[-1].plans:
        raise BenchmarkError("the timeline's product is too small for a device; name --devices")
    (bench.out / TIMELINE_FILE).write_bytes(pickle.dumps(watches[-1]))
    text = explain(watches[-1].plans[-1], contender.report, bench.config())
    return row("Tuning: the timeline's call, at plain 16384³", {"Explanation": text})


def _energy(bench: Bench, pinned: Arena, plain: Arena) -> Iterator[Row]:
    cases: list[tuple[Arena, list[Settings]]] = [(pinned, [{}, {"overlap": False}]), (plain, [{}])]
    for arena, settings in cases:
        for point in _race(bench, arena, MEDIUM, settings, with_energy=True):
            cells = {"Memory": Cell(arena.memory), "Joules a call": rows.joules(point.timing)}
            yield row("Tuning: energy, at 8192³", {"Setting": point.name, **cells})


def _race(
    bench: Bench,
    arena: Arena,
    product: Product,
    settings: Sequence[Settings],
    with_energy: bool = False,
) -> list[Point]:
    operands, pace = arena.operands(product), _ENERGY_PACE if with_energy else _PACE
    job = partial(multiply, operands)
    engines = {_name(one): OnEngine(partial(_engine, bench, one), job) for one in settings}
    timings = bench.race(engines, ProductReferee(operands), pace, with_energy)
    return [Point(name, timings[name], engine.report) for name, engine in engines.items()]


def _engine(bench: Bench, settings: Settings) -> Engine:
    scalers = {"tile": bench.edge, "k_tile": bench.edge, "device_memory": bench.budget}
    scaled = {name: scalers[name](x) if name in scalers else x for name, x in settings.items()}
    return TrialEngine(bench.config(**scaled), Profile())


def _name(settings: Settings) -> str:
    if budget := settings.get("device_memory"):
        return f"`device_memory={budget >> 20}MiB`"
    return f"`{label(settings)}`" if settings else "defaults"


def _table(
    title: str,
    points: Sequence[Point],
    judges_defaults: bool = False,
    with_first_call: bool = False,
) -> Iterator[Row]:
    for name, timing, report in points:
        speed = rows.speed_up(timing, points[0].timing)
        is_judged = judges_defaults and name != points[0].name
        cells = {
            "Speed": speed.at_most(1 / LEAST_SHARE_OF_BEST) if is_judged else speed,
            "Spread": rows.number(timing.spread, ".0%"),
            "Emulated": rows.emulated(report),
            "Uploads, MiB": rows.number(report.bytes_to_device / 2**20, ",.0f"),
            "Device memory, MiB": rows.number(report.peak_device_bytes / 2**20, ",.0f"),
        }
        if with_first_call:
            extra_seconds = statistics.median(timing.warm_ups) - timing.seconds
            cells["First call's extra ms"] = rows.number(1e3 * extra_seconds, ".0f")
        yield row(title, {"Setting": name, **cells}, details={"samples": timing.samples})
