"""Measure the figures of docs/tuning.md, with no profile in force.

    python benchmarks/tuning_guide.py FOLDER [--parts NAME ...] [--quick]

It prints the page's tables, ready to paste, and writes them and the pictures to FOLDER. Like the
page, it uses OpenCL with emulation off. All the sweeps share one child process, and with it their
matrices. It exits with 1 if a point fails or the defaults miss the target.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harness import run_script

from caldgemm import Config
from caldgemm.backends.selection import chosen_devices
from caldgemm.diagnostics.energy import EnergyMeter
from caldgemm.diagnostics.explain import explain
from caldgemm.diagnostics.timeline import draw_timeline
from caldgemm.diagnostics.verification import QuickCheck
from caldgemm.engine import calibration
from caldgemm.engine.engine import TrialEngine
from caldgemm.engine.profiles import Profile
from caldgemm.execution.watch import Watch, watching
from caldgemm.on_device.trial import open_alone
from caldgemm.system.child import Child
from caldgemm.tuning import Workload
from caldgemm.tuning.axes import Point, grid, label
from caldgemm.tuning.race import race, unmeasured
from caldgemm.tuning.results import PointResult, Ranking, score
from caldgemm.tuning.sweep_plots import SweepResult
from caldgemm.tuning.trials import Matrices, TrialRunner

# The most important first, since time may run out.
PARTS = (
    *("buffers", "square", "update", "gpu_c", "queuing", "work_group", "range_rounding"),
    *("memory", "stages", "energy", "timeline"),
)
LEAST_SHARE_OF_BEST = 0.95
QUICK_DIVISOR = 16

Settings = Mapping[str, Any]


class Guide:
    """Each method that PARTS names yields the lines of that part."""

    def __init__(self, child: Child, folder: Path, quick: bool, seconds: float) -> None:
        self.misses: list[str] = []
        self.deadline = time.monotonic() + seconds
        self._child, self._folder, self._quick = child, folder, quick
        self._config = Config(devices="cpu:0", use_blas=False) if quick else Config(devices="gpu:0")
        (self.device,) = chosen_devices(self._config)

    def buffers(self) -> Iterator[str]:
        axes = {"bbuffers": (2, 4, 8, None), "preallocate": (0, 8)}
        config = replace(self._config, tile=self._scaled(4096) if self._quick else None)
        result = self._race(grid(self._cube(16384), config, axes), repeats=3)
        result.plot(self._folder / "tuning-buffers.png")
        yield from _table(result)
        self._check_defaults(result, {"bbuffers": None, "preallocate": 0})

    def square(self) -> Iterator[str]:
        rivals = [{"tile": self._scaled(edge)} for edge in (2048, 4096, 8192)]
        rivals += [{"k_tile": self._scaled(depth)} for depth in (2048, 16384)]
        result = self._compare(self._cube(16384), [{}, *rivals], repeats=3)
        yield from _table(result)
        self._check_defaults(result, {})

    def update(self) -> Iterator[str]:
        edge, depth = self._scaled(32768), self._scaled(1920)
        workload = Workload(m=edge, n=edge, k=depth, alpha=-1.0, beta=1.0, pinned=True)
        rivals: list[Settings] = [{"tile": self._scaled(edge)} for edge in (2048, 4096)]
        rivals += [{"gpu_c": False}, {"gpu_c": True}]
        result = self._compare(workload, [{}, *rivals], repeats=3)
        yield from _table(result)
        self._check_defaults(result, {})

    def gpu_c(self) -> Iterator[str]:
        workload = replace(self._cube(8192), beta=1.0)
        axes = {"pinned": (True, False), "gpu_c": (None, False, True)}
        yield from _table(self._race(grid(workload, self._config, axes)))

    def queuing(self) -> Iterator[str]:
        settings = [{}, {"simple_queuing": False}, {"overlap": False}]
        yield from _table(self._compare(self._cube(8192), settings))

    def work_group(self) -> Iterator[str]:
        groups = [(1, 1), (4, 4), (16, 16)] if self._quick else [(32, 1), (64, 2), (64, 4)]
        settings = [{"work_group": group} for group in (None, *groups)]
        yield from _table(self._compare(self._cube(8192), settings))

    def range_rounding(self) -> Iterator[str]:
        m, n, k = (509, 521, 257) if self._quick else (8191, 8209, 4099)  # all prime
        settings = [{"range_rounding": mode} for mode in ("on", "force", "off")]
        yield from _table(self._compare(replace(self._cube(8192), m=m, n=n, k=k), settings))

    def memory(self) -> Iterator[str]:
        budgets = [(mib << 20) // (QUICK_DIVISOR**2 if self._quick else 1) for mib in (1024, 256)]
        settings = [{}, *({"device_memory": budget} for budget in budgets)]
        yield from _table(self._compare(self._cube(8192), settings))

    def stages(self) -> Iterator[str]:
        from caldgemm.families.defaults import Builtin, default_variants

        device, size = self.device, self._scaled(8192)
        variant = default_variants(device)[0]
        kernel = self._child.call(
            TrialRunner.time_kernel, self._config.devices, variant, size, seconds=30
        )
        stages = {
            "Host to host, pinned": {},
            "Host to host, plain arrays": {"pinned": False},
            "Pinned, with a CPU share": {"use_blas": True},
        }
        result = self._compare(self._cube(16384), list(stages.values()), repeats=3)
        rates = {"Kernel alone": kernel / 1e9}
        rates |= {name: score(point) for name, point in zip(stages, result.points, strict=True)}
        yield from _markdown(
            ["Stage", "GFLOP/s", "Of the kernel's rate"],
            [[name, f"{rate:,.0f}", f"{1e9 * rate / kernel:.0%}"] for name, rate in rates.items()],
        )
        link = calibration.measure_device(
            *open_alone(device, Builtin()),
            device.pinned_doubles,
            calibration.LEAST_BUDGET_BYTES,
        )
        yield (
            f"\nThe link moves {link.upload / 1e9:.1f} GB/s up, {link.download / 1e9:.1f} GB/s "
            f"down, and {link.duplex / 1e9:.1f} GB/s both ways at once."
        )

    def energy(self) -> Iterator[str]:
        if not (sources := EnergyMeter([self.device.name]).sources):
            yield "No energy counter can be read here."
            return
        settings = [{}, {"pinned": False}, {"overlap": False}]
        print(f"Energy counts {', '.join(sources)}.", file=sys.stderr)
        yield from _table(self._compare(self._cube(8192), settings, repeats=2, rank_by="energy"))

    def timeline(self) -> Iterator[str]:
        work, config = replace(self._cube(16384), pinned=False), self._config
        a, b, c = Matrices().of(work, config)
        check = QuickCheck(work.alpha, a, b)
        with TrialEngine(config, Profile()) as engine:
            engine.reserve(work.m, work.n, work.k)
            for _ in range(2):
                with watching(Watch(timed=True)) as watch:
                    engine.dgemm(work.alpha, a, b, 0.0, c, overwrite_c=True)
            report = engine.last_report
        if report is None or not check.check(c).passed:
            self.misses.append("the timeline's product is wrong")
            return
        draw_timeline(watch, self._folder / "tuning-timeline.png")
        yield f"```text\n{explain(watch.plans[-1], report, config)}\n```"

    def _scaled(self, size: int) -> int:
        return size // QUICK_DIVISOR if self._quick else size

    def _cube(self, size: int) -> Workload:
        edge = self._scaled(size)
        return Workload(m=edge, n=edge, k=edge, alpha=1.0, beta=0.0, pinned=True)

    def _compare(
        self,
        workload: Workload,
        settings: Sequence[Settings],
        repeats: int = 5,
        rank_by: Ranking = "speed",
    ) -> SweepResult:
        points = [
            grid(workload, self._config, {name: [value] for name, value in one.items()})[0]
            if one
            else Point({}, workload, self._config)
            for one in settings
        ]
        return self._race(points, repeats, rank_by)

    def _race(
        self, points: Sequence[Point], repeats: int = 5, rank_by: Ranking = "speed"
    ) -> SweepResult:
        points = [replace(point, profile=Profile()) for point in points]
        results = [unmeasured(point) for point in points]
        turns = partial(race, with_energy=rank_by == "energy", deadline=self.deadline)
        for _ in turns(self._child, points, results, repeats):
            pass
        self.misses += [
            f"{_name(one)}: {one.status} {one.cause}" for one in results if one.status != "ok"
        ]
        return SweepResult(tuple(results), rank_by)

    def _check_defaults(self, result: SweepResult, defaults: Settings) -> None:
        default = next(point for point in result.points if point.values == defaults)
        if result.best is None or default.status != "ok":
            return
        share = score(default) / score(result.best)
        line = f"The defaults reach {share:.1%} of the best point ({_name(result.best)})."
        if share < LEAST_SHARE_OF_BEST and not self._quick:
            self.misses.append(line)
        print(line, file=sys.stderr)


def _name(point: PointResult) -> str:
    values = dict(point.values)
    if budget := values.get("device_memory"):
        mib = budget >> 20
        values["device_memory"] = f"{mib}MiB" if mib % 1024 else f"{mib >> 10}GiB"
    return f"`{label(values)}`" if values else "defaults"


def _table(result: SweepResult) -> Iterator[str]:
    columns = {
        "GFLOP/s": ("gflops", 1, ",.0f"),
        "Spread": ("spread", 1, ".1%"),
        "Steady, ms": ("seconds", 1e3, ".0f"),
        "First call, ms": ("first_seconds", 1e3, ".0f"),
        "Uploads, MiB": ("bytes_to_device", 2**-20, ",.0f"),
        "Device memory, MiB": ("peak_device_bytes", 2**-20, ",.0f"),
    }
    if result.rank_by == "energy":
        columns = {"GFLOP/s": columns["GFLOP/s"], "Joules a call": ("joules", 1, ".1f")}
        columns["GFLOP/s per watt"] = ("gflops_per_watt", 1, ".1f")

    def cells(point: PointResult) -> list[str]:
        if point.status != "ok":
            return [point.status] * len(columns)
        return [format(getattr(point, name) * by, style) for name, by, style in columns.values()]

    yield from _markdown(["Setting", *columns], [[_name(p), *cells(p)] for p in result.points])


def _markdown(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    yield f"| {' | '.join(headings)} |"
    yield "|-|" + "-:|" * (len(headings) - 1)
    for row in rows:
        yield f"| {' | '.join(row)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure the figures of docs/tuning.md.")
    parser.add_argument("folder", type=Path, help="for tuning-tables.md and two pictures")
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS, metavar="NAME", help=", ".join(PARTS)
    )
    parser.add_argument(
        "--quick", action="store_true", help="small sizes, on the OpenCL CPU device"
    )
    parser.add_argument("--seconds", type=float, default=600, help="stop measuring after this long")
    options = parser.parse_args()
    # The environment also reaches the kernel's own timing, which takes no Config.
    os.environ.update(CALDGEMM_BACKEND="opencl", CALDGEMM_EMULATION="off")
    options.folder.mkdir(parents=True, exist_ok=True)
    tables = options.folder / "tuning-tables.md"
    with closing(Child(TrialRunner)) as child, tables.open("w", encoding="utf-8") as file:
        guide = Guide(child, options.folder, options.quick, options.seconds)
        print(f"On {guide.device.name}, driver {guide.device.driver}\n", file=sys.stderr)
        for part in options.parts:
            if (start := time.monotonic()) >= guide.deadline:
                guide.misses.append(f"no time was left for {part}")
                continue
            text = "\n".join([f"## {part}\n", *getattr(guide, part)(), ""])
            for stream in (sys.stdout, file):
                print(text, file=stream, flush=True)
            print(f"({part} took {time.monotonic() - start:.1f} s)\n", file=sys.stderr)
    for miss in guide.misses:
        print(f"MISS: {miss}", file=sys.stderr)
    return 1 if guide.misses else 0


if __name__ == "__main__":
    run_script(main, without_gpu="--quick")
