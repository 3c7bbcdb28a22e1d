"""`dgemm_bench --sweep`: progress on stderr, then a ranking and the best command line."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.cli.bench.results import json_header
from caldgemm.config import Config
from caldgemm.diagnostics.pictures import picture_format
from caldgemm.diagnostics.workload import Workload
from caldgemm.system.memory import require_memory
from caldgemm.tuning.axes import format_value, grid, label, parse_axes
from caldgemm.tuning.results import PointResult, Ranking
from caldgemm.tuning.sweep_file import figures
from caldgemm.tuning.sweep_plots import SweepResult
from caldgemm.tuning.sweeps import DEFAULT_REPEATS, sweep

_MIB = 1 << 20
# A column is a heading, the figure under it, a factor for that figure, and its format.
_ENERGY_COLUMNS = (("GFLOP/s/W", "gflops_per_watt", 1, ".2f"), ("joules", "joules", 1, ".1f"))
_COLUMNS = (
    ("GFLOP/s", "gflops", 1, ".1f"),
    ("spread", "spread", 1, ".1%"),
    ("steady ms", "seconds", 1e3, ".1f"),
    ("first ms", "first_seconds", 1e3, ".1f"),
    ("start ms", "start_seconds", 1e3, ".1f"),
    ("up MiB", "bytes_to_device", 1 / _MIB, ".1f"),
    ("down MiB", "bytes_from_device", 1 / _MIB, ".1f"),
    ("peak MiB", "peak_device_bytes", 1 / _MIB, ".1f"),
)


def run_sweep(
    workload: Workload,
    config: Config,
    axes: Sequence[str],
    *,
    repeats: int | None,
    csv: Path | None,
    plot: Path | None,
    rank_by: str,
    point_seconds: float | None,
    json_lines: bool,
    command_line: Callable[[Workload, Config], str],
) -> int:
    values = parse_axes(axes)
    points = grid(workload, config, values)
    sizes = [(point.workload.m, point.workload.n, point.workload.k) for point in points]
    require_memory(DOUBLE_BYTES * max(m * k + k * n + m * n for m, n, k in sizes))
    if plot is not None:
        picture_format(plot)
    turns = DEFAULT_REPEATS if repeats is None else repeats
    result = sweep(
        values,
        workload,
        config,
        repeats=turns,
        csv=csv,
        rank_by=cast(Ranking, rank_by),
        point_seconds=point_seconds,
        progress=_Progress(turns, csv).show,
    )
    commands = {
        label(point.values): command_line(point.workload, point.config)
        for point, measured in zip(points, result.points, strict=True)
        if measured.status == "ok"
    }
    if json_lines:
        for point, measured in zip(points, result.points, strict=True):
            line = json_header(point.config) | asdict(point.workload)
            print(json.dumps(line | _as_json(measured, result, commands), allow_nan=False))
    else:
        print("\n".join(_summary(result, commands)))
    if plot is not None:
        result.plot(plot)
    if result.best is None:
        _say("dgemm_bench: no point of the sweep gave a verified result")
        return 1
    return 0


def _ranked_rows(result: SweepResult) -> list[list[str]]:
    """Return the headings, and then a row for each verified point, best first."""
    columns = _ENERGY_COLUMNS * (result.rank_by == "energy") + _COLUMNS
    rows = [["rank", *result.points[0].values, *(heading for heading, *_ in columns), ""]]
    for rank, point in enumerate(result.ranked, start=1):
        row = [str(rank), *(format_value(name, value) for name, value in point.values.items())]
        for _, name, factor, style in columns:
            figure = getattr(point, name)
            row.append("-" if figure is None else format(figure * factor, style))
        rows.append([*row, result.verdict(point)])
    return rows


def _summary(result: SweepResult, commands: dict[str, str]) -> Iterator[str]:
    if result.best is not None:
        rows = _ranked_rows(result)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  ".join(map(str.rjust, row, widths)).rstrip()
        if any(result.verdict(point) == "tie" for point in result.ranked):
            yield "A tie is within noise of the best."
    for point in result.points:
        if point.status != "ok":
            yield f"{point.status}: {label(point.values)}: {point.cause}"
    if result.best is not None:
        yield f"Best: {commands[label(result.best.values)]}"


def _as_json(point: PointResult, result: SweepResult, commands: dict[str, str]) -> dict[str, Any]:
    values = {
        name: value if isinstance(value, int | float | None) else format_value(name, value)
        for name, value in point.values.items()
    }
    ending = {"verified": point.status == "ok", "command": commands.get(label(point.values))}
    return values | figures(point, result) | ending


class _Progress:
    """A line for each turn, with a count of the turns that are done."""

    def __init__(self, turns: int, csv: Path | None) -> None:
        self._turns, self._csv = turns, csv
        self._turns_of: dict[str, int] = {}  # by the point's label
        self._done = 0

    def show(self, so_far: SweepResult, latest: PointResult | None) -> None:
        for point in so_far.points if latest is None else [latest]:
            turns = len(point.steady_seconds) if point.status == "unfinished" else self._turns
            self._done += turns - self._turns_of.get(label(point.values), 0)
            self._turns_of[label(point.values)] = turns
        if latest is None:
            _say(self._opening(so_far.points))
            return
        outcome, total = f"{latest.status}: {latest.cause}", self._turns * len(so_far.points)
        if latest.steady_seconds:
            outcome = f"{latest.flops / latest.steady_seconds[-1] / 1e9:.1f} GFLOP/s"
        _say(f"[{self._done:{len(str(total))}}/{total}] {label(latest.values)}: {outcome}")

    def _opening(self, points: Sequence[PointResult]) -> str:
        opening = f"Sweeping {len(points)} points with -R {self._turns}"
        if self._done:
            finished = sum(point.status != "unfinished" for point in points)
            return f"{opening}; resuming {self._csv}, where {finished} are finished"
        return opening if self._csv else f"{opening}; with --csv it could resume if stopped"


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
