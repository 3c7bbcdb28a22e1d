"""The manual's pictures, from stored results."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks import linpack, products, tuning
from benchmarks.harness import peers
from benchmarks.harness.results import Results
from benchmarks.harness.rows import Row
from caldgemm.diagnostics.pictures import NOTE_COLOUR, new_figure, save_figure
from caldgemm.diagnostics.timeline import draw_timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OURS, NATIVE = "caldgemm", "caldgemm, FP64 only"
_COLOURS = {
    OURS: "#1f5fd0",
    NATIVE: "#9cc0f5",
    peers.XT: "#57a773",
    peers.TORCH: "#e8833a",
    peers.CUPY: "#9a7fd1",
    peers.EMULATED: "#8b949e",
}
_DATA_SHEET_FP64_TERAFLOPS = {"NVIDIA H100 80GB HBM3": 67}
_GROUP_GAP, _NARROWEST_GROUP = 1.2, 3  # in bars

Bars = dict[str, float | None]  # TFLOP/s by contender


def draw(stored: Sequence[Results], folder: Path) -> Iterator[Path]:
    """Draw each picture for which there are results, and yield its path."""
    rows = [row for results in stored for row in results.rows]
    if groups := {label: bars for label, bars in _groups(rows) if any(bars.values())}:
        save_figure(_performance(groups, stored[0]), path := folder / "performance.png")
        yield path
    if buffers := [row for row in rows if row.table == tuning.BUFFERS_TABLE]:
        save_figure(_buffers(buffers), path := folder / "tuning-buffers.png")
        yield path
    if (watch := folder / tuning.TIMELINE_FILE).exists():
        draw_timeline(pickle.loads(watch.read_bytes()), path := watch.with_suffix(".png"))
        yield path


def _groups(rows: Sequence[Row]) -> Iterator[tuple[str, Bars]]:
    def find(table: str, **texts: str) -> Iterator[dict[str, float | None]]:
        for row in rows:
            if row.table == table and all(row.cells[name].text == x for name, x in texts.items()):
                yield {column: cell.value for column, cell in row.cells.items()}

    for memory, label in ("plain", "NumPy arrays"), ("pinned", "pinned arrays"):
        for found in find(products.TABLE, Case=products.HEADLINE, Memory=memory):
            bars = {OURS: found["Default"], NATIVE: found["Native"]}
            bars |= {name: found[name] for name in products.PEERS}
            yield f"Product of {products.HEADLINE}\n{label}", bars
    orders: dict[str, Bars] = {}
    for case, name in (
        (linpack.DEFAULTS, OURS),
        (linpack.NATIVE, NATIVE),
        (linpack.DEFAULT_ORDER, OURS),
    ):
        for found in find(linpack.TABLE, Case=case):
            orders.setdefault(f"Linpack\nn = {found['n']}", {})[name] = found["TFLOP/s"]
    yield from orders.items()


def _performance(groups: dict[str, Bars], source: Results) -> Figure:
    axes = (figure := new_figure(10, 4.4)).subplots()
    left, centres, handles = 0.0, [], {}
    for bars in groups.values():
        rates = {name: rate for name, rate in bars.items() if rate}
        width = max(len(rates), _NARROWEST_GROUP)
        centres.append(centre := left + width / 2)
        for index, (name, rate) in enumerate(rates.items()):
            place = centre + index - (len(rates) - 1) / 2
            handles[name] = axes.bar(place, rate, 0.9, color=_COLOURS[name], zorder=2)
            weight = "bold" if name == OURS else "normal"
            text = f"{rate:.0f}" if rate >= 10 else f"{rate:.2g}"
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.bar_label(handles[name], [text], padding=3, weight=weight, bbox=backing)
        left += width + _GROUP_GAP
    device = source.machine["device"]
    if peak := _DATA_SHEET_FP64_TERAFLOPS.get(device):
        axes.axhline(peak, color=NOTE_COLOUR, linestyle="--", linewidth=1, zorder=1)
        label, beside = f" FP64 peak\n {peak}", axes.get_yaxis_transform()
        axes.text(1, peak, label, transform=beside, va="center", color=NOTE_COLOUR)
    scaled = f", every edge times {source.scale:g}" * (source.scale != 1)
    axes.set_title(f"From host memory to host memory, on one {device}{scaled}")
    axes.set_xticks(centres, list(groups))
    axes.set_ylabel("TFLOP/s")
    axes.margins(x=0.02, y=0.1)
    axes.tick_params(axis="x", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    names = [name for name in _COLOURS if name in handles]
    keys = [handles[name].patches[0] for name in names]
    figure.legend(keys, names, loc="outside lower center", ncols=len(names), frameon=False)
    return figure


def _buffers(rows: Sequence[Row]) -> Figure:
    figure = new_figure(11, 3.4)
    columns = "Speed", "First call's extra ms", "Uploads, MiB", "Device memory, MiB"
    settings = [row.cells["Setting"].text.strip("`") for row in rows]
    colours = [_COLOURS[OURS if "preallocate=0" in one else NATIVE] for one in settings]
    for axes, column in zip(figure.subplots(1, len(columns), sharey=True), columns, strict=True):
        cells = [row.cells[column] for row in rows]
        bars = axes.barh(settings, [cell.value for cell in cells], color=colours)
        axes.bar_label(bars, [cell.text for cell in cells], padding=3)
        axes.set(title=column, xticks=[], ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.3)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure
