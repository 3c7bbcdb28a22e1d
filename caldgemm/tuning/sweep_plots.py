"""A sweep's plot: each point's rate, first call, uploads and device memory."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from caldgemm.diagnostics.pictures import NOTE_COLOUR, new_figure, save_figure
from caldgemm.errors import CaldgemmError
from caldgemm.tuning.axes import format_value
from caldgemm.tuning.results import PointResult, RankedPoints, noise

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKS = {"best": "★ ", "tie": "≈ ", "": ""}
_MOST_LABELLED_CELLS = 400
# Colours span at least this share of the top value, so that noise does not look like a trend.
_LEAST_COLOUR_RANGE = 0.25


@dataclass(frozen=True)
class SweepResult(RankedPoints):
    """The ranked points of a sweep, from `sweep` or `load_sweep`.

    Attributes
    ----------
    points : tuple of PointResult
        All points, in the order of the grid.
    ranked : tuple of PointResult
        The verified ones, best first.
    best : PointResult or None
        The first of those.
    """

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw curves for one swept field, and heat maps for more. It needs the `plot` extra.

        Parameters
        ----------
        path : str or path
            The picture's file, whose suffix gives its format.
        """
        draw_sweep(self, Path(path))


@dataclass(frozen=True)
class _Quantity:
    """What one panel shows: a figure of PointResult, times a factor."""

    title: str
    name: str
    factor: float
    colour: str  # of a curve; a heat map takes the colour map of that name
    is_ranked: bool = False

    def of(self, point: PointResult) -> float:
        figure = getattr(point, self.name)
        return np.nan if figure is None or point.status != "ok" else self.factor * figure


_RANKED = {
    "speed": _Quantity("Steady GFLOP/s", "gflops", 1, "blue", is_ranked=True),
    "energy": _Quantity("Steady GFLOP/s per watt", "gflops_per_watt", 1, "blue", is_ranked=True),
}
_FIRST_CALL = _Quantity("First call, ms", "first_seconds", 1e3, "orange")
_OF_DEVICES = (
    _Quantity("Uploads, MiB", "bytes_to_device", 2**-20, "green"),
    _Quantity("Device memory, MiB", "peak_device_bytes", 2**-20, "purple"),
)


def draw_sweep(result: RankedPoints, path: Path) -> None:
    if not result.points:
        raise CaldgemmError(f"there is nothing to draw in {path}: no point is finished")
    swept = list(result.points[0].values)
    names = [name for name in swept if len(_ticks(result, [name])) > 1] or swept[:1]
    quantities = [_RANKED[result.rank_by], _FIRST_CALL]
    if any(point.peak_device_bytes for point in result.ranked):
        quantities += _OF_DEVICES
    ticks, panel_rows = _ticks(result, names[-1:]), len(quantities) // 2
    width = min(max(10.0, 3 + 1.5 * len(ticks)), 24)
    height = 3.2 if len(names) == 1 else min(1.3 + 0.45 * len(_ticks(result, names[:-1])), 20)
    slant = 30 if sum(map(len, ticks)) > 4.5 * width else 0
    figure = new_figure(width, 0.8 + panel_rows * height)
    panels = figure.subplots(panel_rows, 2, squeeze=False, gridspec_kw={"hspace": 0.06})
    for axes, quantity in zip(panels.flat, quantities, strict=True):
        if len(names) == 1:
            _draw_curve(axes, result, quantity)
        else:
            _draw_map(axes, result, names, quantity)
        axes.set_xticks(range(len(ticks)), ticks, rotation=slant, ha="right" if slant else "center")
        axes.set(title=quantity.title, xlabel=names[-1])
    figure.suptitle(_literal(_title(result, columns=int(9 * width))), weight="bold")
    figure.supxlabel("★ best      ≈ within noise of the best", size=9, color=NOTE_COLOUR)
    save_figure(figure, path)


def _title(result: RankedPoints, columns: int) -> str:
    """Name the smallest and largest shape, and the workers. A file of release 0.1 has neither."""
    by_size = sorted(result.points, key=lambda point: point.flops)
    shapes = list(dict.fromkeys(point.shape for point in by_size if point.shape))
    ends = " to ".join(shapes[:1] + shapes[1:][-1:]).replace("x", " × ")
    workers = (name for point in by_size if point.ran_on for name in point.ran_on.split(" + "))
    lines = textwrap.wrap(", ".join(dict.fromkeys(workers)), columns)
    return "\n".join([f"m × n × k = {ends}", *lines] if shapes else lines)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib reads a formula between two


def _tick(point: PointResult, names: Sequence[str]) -> str:
    return _literal(", ".join(format_value(name, point.values[name]) for name in names))


def _ticks(result: RankedPoints, names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(_tick(point, names) for point in result.points))


def _caption(result: RankedPoints, point: PointResult, quantity: _Quantity) -> str:
    if point.status != "ok":
        return point.status
    if np.isnan(value := quantity.of(point)):  # its cell in the file is empty
        return ""
    mark = _MARKS[result.verdict(point)] if quantity.is_ranked else ""
    return mark + (f"{value:,.0f}" if value >= 100 else f"{value:.3g}")


def _draw_curve(axes: Axes, result: RankedPoints, quantity: _Quantity) -> None:
    points = result.points
    values = np.array([quantity.of(point) for point in points])
    errors = [noise(point, result.rank_by) / 2 * quantity.is_ranked for point in points] * values
    places = range(len(points))
    axes.errorbar(places, values, errors, marker="o", color=f"tab:{quantity.colour}")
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
    verified = [value for value in map(quantity.of, result.ranked) if value >= 0] or [1.0]
    high = max(verified)
    low = min(*verified, (1 - _LEAST_COLOUR_RANGE) * high)
    low -= 0.15 * (high - low)  # the palest cell must still differ from a failed one
    for point in result.points:
        row, column = rows.index(_tick(point, names[:-1])), columns.index(_tick(point, names[-1:]))
        values[row, column] = quantity.of(point)
        if values.size <= _MOST_LABELLED_CELLS:
            ink = "white" if values[row, column] > low + 0.6 * (high - low) else "black"
            caption = _caption(result, point, quantity)
            axes.text(column, row, caption, ha="center", va="center", color=ink, size=10)
    places = np.arange(len(columns)), np.arange(len(rows))
    edges = [np.append(centres, len(centres)) - 0.5 for centres in places]
    colours = f"{quantity.colour.title()}s"
    mesh = axes.pcolormesh(*edges, values, cmap=colours, vmin=low, vmax=high, edgecolors="white")
    if values.size > _MOST_LABELLED_CELLS:
        axes.figure.colorbar(mesh, ax=axes, pad=0.02)
    axes.invert_yaxis()
    axes.set_yticks(places[1], rows)
    axes.set(ylabel=textwrap.fill(", ".join(names[:-1]), 30), facecolor="#dddddd")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
