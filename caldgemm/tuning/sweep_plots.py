"""This module draws a sweep: its steady rate, beside the time of each point's first call."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from caldgemm.diagnostics.pictures import NOTE_COLOUR, new_figure, save_figure
from caldgemm.errors import CaldgemmError
from caldgemm.tuning.axes import format_value
from caldgemm.tuning.results import PointResult, RankedPoints, noise, score

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKS = {"best": "★ ", "tie": "≈ ", "": ""}
_MOST_LABELLED_CELLS = 400
# Colours span at least this share of the top value, so that noise does not look like a trend.
_LEAST_COLOUR_RANGE = 0.25


@dataclass(frozen=True)
class SweepResult(RankedPoints):
    """A sweep's result is its ranked points, which it can draw."""

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw a curve for one field, and a heat map for more."""
        draw_sweep(self, Path(path))


@dataclass(frozen=True)
class _Quantity:
    title: str
    of: Callable[[PointResult], float]
    is_ranked: bool
    line_colour: str
    colour_map: str


def draw_sweep(result: RankedPoints, path: Path) -> None:
    if not result.points:
        raise CaldgemmError(f"there is nothing to draw in {path}: no point is finished")
    swept = list(result.points[0].values)
    names = [name for name in swept if len(_ticks(result, [name])) > 1] or swept[:1]
    unit = "GFLOP/s per watt" if result.rank_by == "energy" else "GFLOP/s"
    quantities = (
        _Quantity(f"Steady {unit}", lambda p: score(p, result.rank_by), True, "#0072b2", "Blues"),
        _Quantity(
            "First call, ms", lambda p: 1e3 * (p.first_seconds or 0), False, "#d55e00", "Oranges"
        ),
    )
    width = min(max(10.0, 3 + 1.5 * len(_ticks(result, names[-1:]))), 24)
    rows = len(_ticks(result, names[:-1]))
    figure = new_figure(width, 4.0 if len(names) == 1 else min(1.8 + 0.5 * rows, 24))
    for axes, quantity in zip(figure.subplots(1, 2), quantities, strict=True):
        (_draw_curve if len(names) == 1 else _draw_map)(axes, result, names, quantity)
        ticks = _ticks(result, names[-1:])
        slant = 30 if sum(map(len, ticks)) > 4.5 * width else 0
        axes.set_xticks(range(len(ticks)), ticks, rotation=slant, ha="right" if slant else "center")
        axes.set(title=quantity.title, xlabel=names[-1])
    figure.supxlabel("★ best      ≈ within noise of the best", size=9, color=NOTE_COLOUR)
    save_figure(figure, path)


def _tick(point: PointResult, names: Sequence[str]) -> str:
    text = ", ".join(format_value(name, point.values[name]) for name in names)
    return text.replace("$", r"\$")  # matplotlib reads a formula between two


def _ticks(result: RankedPoints, names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(_tick(point, names) for point in result.points))


def _caption(result: RankedPoints, point: PointResult, quantity: _Quantity) -> str:
    if point.status != "ok":
        return point.status
    value = quantity.of(point)
    mark = _MARKS[result.verdict(point)] if quantity.is_ranked else ""
    return mark + (f"{value:,.0f}" if value >= 100 else f"{value:.3g}")


def _draw_curve(
    axes: Axes, result: RankedPoints, names: Sequence[str], quantity: _Quantity
) -> None:
    points = result.points
    values = np.array([quantity.of(p) if p.status == "ok" else np.nan for p in points])
    errors = [noise(point, result.rank_by) / 2 * quantity.is_ranked for point in points] * values
    places = range(len(points))
    axes.errorbar(places, values, errors, marker="o", color=quantity.line_colour, linewidth=1.5)
    tops = np.nan_to_num(values + errors)
    for place, point, top in zip(places, points, tops, strict=True):
        caption = _caption(result, point, quantity)
        axes.annotate(
            caption, (place, top), (0, 7), textcoords="offset points", ha="center", size=9
        )
    axes.set(xlim=(-0.5, len(points) - 0.5), ylim=(0, 1.15 * tops.max() or 1))
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_map(axes: Axes, result: RankedPoints, names: Sequence[str], quantity: _Quantity) -> None:
    """Draw a heat map, with the last field across and every combination of the others down."""
    rows, columns = _ticks(result, names[:-1]), _ticks(result, names[-1:])
    values = np.full((len(rows), len(columns)), np.nan)
    verified = [quantity.of(point) for point in result.ranked] or [1.0]
    high = max(verified)
    low = min(*verified, (1 - _LEAST_COLOUR_RANGE) * high)
    low -= 0.15 * (high - low)  # the palest cell must still differ from a failed one
    for point in result.points:
        row, column = rows.index(_tick(point, names[:-1])), columns.index(_tick(point, names[-1:]))
        if point.status == "ok":
            values[row, column] = quantity.of(point)
        if values.size <= _MOST_LABELLED_CELLS:
            ink = "white" if values[row, column] > low + 0.6 * (high - low) else "black"
            caption = _caption(result, point, quantity)
            axes.text(column, row, caption, ha="center", va="center", color=ink, size=10)
    places = np.arange(len(columns)), np.arange(len(rows))
    edges = [np.append(centres, len(centres)) - 0.5 for centres in places]
    mesh = axes.pcolormesh(
        *edges, values, cmap=quantity.colour_map, vmin=low, vmax=high, edgecolors="white"
    )
    axes.figure.colorbar(mesh, ax=axes, pad=0.02)
    axes.invert_yaxis()
    axes.set_yticks(places[1], rows)
    axes.set(ylabel=textwrap.fill(", ".join(names[:-1]), 30), facecolor="#dddddd")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
