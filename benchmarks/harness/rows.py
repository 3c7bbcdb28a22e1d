"""The rows that a part yields, and their cells."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.harness.timing import Timing
from caldgemm.report import Report


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    samples: Sequence[float] = ()  # the seconds behind it
    style: str = "{:.3g}"  # of the value, for its target
    target: str | None = None
    is_met: bool | None = None

    def at_least(self, least: float | None) -> "Cell":
        """Set a target, if there is one. A figure that is missing does not meet it."""
        if least is None:
            return self
        is_met = self.value is not None and self.value >= least
        return replace(self, target=f"at least {self.style.format(least)}", is_met=is_met)

    def at_most(self, most: float) -> "Cell":
        is_met = self.value is not None and self.value <= most
        return replace(self, target=f"at most {self.style.format(most)}", is_met=is_met)


MISSING = Cell("missing")


@dataclass
class Row:
    table: str
    cells: dict[str, Cell]  # by column
    details: Any = None  # for the JSON alone

    def without_targets(self) -> "Row":
        cells = {name: replace(one, target=None, is_met=None) for name, one in self.cells.items()}
        return replace(self, cells=cells)


def row(table: str, cells: Mapping[str, Cell | str | int], details: Any = None) -> Row:
    def cell(content: Cell | str | int) -> Cell:
        if isinstance(content, int):
            return Cell(str(content), content)
        return Cell(content) if isinstance(content, str) else content

    return Row(table, {column: cell(content) for column, content in cells.items()}, details)


def number(value: float, style: str = ".3g", unit: str = "") -> Cell:
    return Cell(f"{value:{style}}{unit}", float(value), style=f"{{:{style}}}{unit}")


def ratio(value: float) -> Cell:
    return number(value, ".2f", "×")


def speed_up(ours: Timing | None, theirs: Timing | None) -> Cell:
    return ratio(theirs.seconds / ours.seconds) if ours and theirs else MISSING


def teraflops(flops: float, timing: Timing | None) -> Cell:
    """Give the median, and half the range if there are several samples."""
    if timing is None:
        return MISSING
    rate, spread = flops / timing.seconds / 1e12, f" ±{timing.spread:.0%}"
    return Cell(f"{rate:.3g}" + spread * (len(timing.samples) > 1), rate, timing.samples)


def duration(timing: Timing | None, per_second: float) -> Cell:
    if timing is None:
        return MISSING
    value = per_second * timing.seconds
    return replace(number(value, ".3g" if value < 100 else ".0f"), samples=timing.samples)


def joules(timing: Timing) -> Cell:
    return number(statistics.median(timing.joules)) if timing.joules else Cell("no counter")


def emulated(report: Report) -> Cell:
    """Give the emulated share of the flops, or say that no device took part."""
    if not any(worker.backend and worker.flops for worker in report.workers):
        return Cell("no device")
    return number(sum(worker.emulated_flops for worker in report.workers) / report.flops, ".0%")


def fastest(timings: Mapping[str, Timing]) -> str | None:
    return min(timings, key=lambda name: timings[name].seconds, default=None)
