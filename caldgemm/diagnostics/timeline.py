"""A timed Watch as a trace for Perfetto, or as a picture."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from caldgemm.diagnostics.pictures import NOTE_COLOUR, new_figure, save_figure
from caldgemm.errors import CaldgemmError
from caldgemm.execution.watch import ARITHMETIC, Span, Stage, Watch, busy_seconds
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Tile
from caldgemm.report import BLAS_NAME
from caldgemm.system.files import naming

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TRACE_VERSION = 1
_STAGE_COLOURS: dict[Stage, str] = {
    "stage": "#56b4e9",
    "upload": "#0072b2",
    "pack": "#8e6bbf",
    "multiply": "#009e73",
    "emulate": "#cc79a7",
    "download": "#d55e00",
    "merge": "#e69f00",
    "blas": "#7f7f7f",
}
_DEVICE_COLOURS = ("#009e73", "#0072b2", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9", "#8e6bbf")
_MOST_NUMBERED_TILES = 12  # along an edge


@dataclass(frozen=True)
class Track:
    """One stage of one worker. Spans that ran side by side lie in different lanes."""

    worker: str
    stage: Stage
    lanes: list[list[Span]]

    @property
    def spans(self) -> list[Span]:
        return sorted((span for lane in self.lanes for span in lane), key=lambda span: span.start)

    @property
    def counts_flops(self) -> bool:
        return self.stage in ARITHMETIC


def tracks_of(watch: Watch) -> list[Track]:
    """Return the tracks by worker, and then in the order that data flows."""
    lanes: dict[tuple[str, Stage], list[list[Span]]] = {}
    for span in sorted(watch.spans, key=lambda span: span.start):
        track = lanes.setdefault((span.worker, span.stage), [])
        if free := next((lane for lane in track if lane[-1].end <= span.start), None):
            free.append(span)
        else:
            track.append([span])
    workers = sorted({worker for worker, _ in lanes}, key=lambda name: (name == BLAS_NAME, name))
    return [
        Track(worker, stage, lanes[worker, stage])
        for worker in workers
        for stage in get_args(Stage)
        if (worker, stage) in lanes
    ]


def write_trace(watch: Watch, path: Path) -> None:
    """Write the Trace Event format, with a process for each worker and a thread for each lane."""
    origin = min((span.start for span in watch.spans), default=0.0)
    events: list[dict[str, Any]] = []
    processes: dict[str, int] = {}
    lanes = [(track, lane) for track in tracks_of(watch) for lane in track.lanes]
    for thread, (track, lane) in enumerate(lanes, start=len(lanes) + 1):
        if track.worker not in processes:
            processes[track.worker] = len(processes) + 1
            events.append(_metadata("process_name", {"pid": len(processes)}, name=track.worker))
        where = {"pid": processes[track.worker], "tid": thread}
        events.append(_metadata("thread_name", where, name=track.stage))
        events.append(_metadata("thread_sort_index", where, sort_index=thread))
        for span in lane:
            # Times are whole nanoseconds, so that rounding cannot make neighbours overlap.
            start, end = (round(1e9 * (at - origin)) for at in (span.start, span.end))
            details = {
                "tile": f"{span.tile.row},{span.tile.column}",
                "flops" if track.counts_flops else "bytes": span.amount,
            }
            timing = {"ph": "X", "ts": start / 1e3, "dur": (end - start) / 1e3}
            events.append({"name": span.stage, "cat": span.stage, "args": details} | timing | where)
    about = {"format": "caldgemm trace", "version": TRACE_VERSION}
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}
    with naming(path):
        path.write_text(json.dumps(trace) + "\n", encoding="utf-8")


def draw_timeline(watch: Watch, path: Path) -> None:
    """Draw every stage against time, beside a map of who computed each tile of C."""
    tracks = tracks_of(watch)
    if not tracks or not watch.plans:
        raise CaldgemmError(f"there is nothing to draw in {path}: no tile was computed")
    workers = list(dict.fromkeys(track.worker for track in tracks))
    # Plans for what a failed device left undone cover only a part of C.
    plan = max(reversed(watch.plans), key=lambda plan: plan.shape.flops)
    figure = new_figure(13, max(4.2, 1.3 + 0.42 * (len(tracks) + len(workers))))
    over_time, over_c = figure.subplots(1, 2, width_ratios=(3, 1))
    _draw_tracks(over_time, tracks)
    _draw_tiles(over_c, plan, watch.spans, workers)
    shape = plan.shape
    m, n = (shape.n, shape.m) if shape.swapped else (shape.m, shape.n)
    seconds = max(span.end for span in watch.spans) - min(span.start for span in watch.spans)
    flops = sum(span.amount for track in tracks if track.counts_flops for span in track.spans)
    figure.suptitle(
        f"m={m}  n={n}  k={shape.k}:  {1e3 * seconds:,.1f} ms from first to last operation,  "
        f"{_rate(flops, seconds, flops=True)}"
    )
    save_figure(figure, path)


def tile_owners(plan: Plan, spans: Sequence[Span]) -> dict[Tile, str]:
    """Return who last computed each of the plan's tiles, in the order that they finished."""
    planned = {tile for worker in plan.workers for batch in worker.batches for tile in batch}
    owners: dict[Tile, str] = {}
    for span in sorted(spans, key=lambda span: span.end):
        if span.stage in ARITHMETIC and span.tile in planned:
            owners.pop(span.tile, None)
            owners[span.tile] = span.worker
    return owners


def _metadata(kind: str, where: dict[str, int], **arguments: object) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "args": arguments} | where


def _rate(amount: int, seconds: float, flops: bool) -> str:
    giga = amount / seconds / 1e9 if seconds > 0 else 0.0
    if not flops:
        return f"{giga:,.1f} GB/s"
    return f"{giga / 1e3:.1f} TFLOP/s" if giga >= 1e3 else f"{giga:.1f} GFLOP/s"


def _draw_tracks(axes: Axes, tracks: Sequence[Track]) -> None:
    from matplotlib.colors import to_rgba

    origin = min(track.spans[0].start for track in tracks)
    seconds = max(lane[-1].end for track in tracks for lane in track.lanes) - origin or 1e-9
    margin = axes.get_yaxis_transform()
    row, worker, rows = -1.0, None, []
    for track in tracks:
        if track.worker != worker:
            row, worker = row + 0.8, track.worker
            axes.text(0.004, row + 0.15, worker, transform=margin, weight="bold", va="center")
        row += 1
        rows.append(row)
        axes.axhspan(row - 0.42, row + 0.42, color="#f0f0f0", linewidth=0, zorder=0)
        # Two shades tell neighbours apart, where an outline would hide a short span.
        shades = [to_rgba(_STAGE_COLOURS[track.stage], alpha) for alpha in (1.0, 0.7)]
        height = 0.84 / len(track.lanes)
        for number, lane in enumerate(track.lanes):
            bars = [(1e3 * (span.start - origin), 1e3 * (span.end - span.start)) for span in lane]
            band = (row - 0.42 + number * height, height)
            axes.broken_barh(bars, band, facecolors=shades, edgecolors=shades, linewidth=0.2)
        busy, amount = busy_seconds(track.spans), sum(span.amount for span in track.spans)
        summary = f"{busy / seconds:.0%} busy\n{_rate(amount, busy, track.counts_flops)}"
        axes.text(1.008, row, summary, transform=margin, va="center", size=8, color=NOTE_COLOUR)
    axes.set_yticks(rows, [track.stage for track in tracks])
    axes.set(xlim=(0, 1e3 * seconds), ylim=(row + 0.6, -0.5), xlabel="milliseconds")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _draw_tiles(axes: Axes, plan: Plan, spans: Sequence[Span], workers: Sequence[str]) -> None:
    from matplotlib.collections import PatchCollection
    from matplotlib.colors import to_rgba
    from matplotlib.patches import Patch, Rectangle

    colours = {name: _DEVICE_COLOURS[i % len(_DEVICE_COLOURS)] for i, name in enumerate(workers)}
    colours[BLAS_NAME] = _STAGE_COLOURS["blas"]
    owners, tiling = tile_owners(plan, spans), plan.tiling
    across = -1 if plan.shape.swapped else 1  # the caller's C is then the plan's, transposed
    is_coarse = max(tiling.grid) <= _MOST_NUMBERED_TILES
    patches, faces = [], []
    for order, (tile, worker) in enumerate(owners.items(), start=1):
        x, y = (tile.left, tile.top)[::across]
        width, height = (tile.columns, tile.rows)[::across]
        patches.append(Rectangle((x, y), width, height))
        faces.append(to_rgba(colours[worker], 0.25 + 0.65 * order / len(owners)))
        is_wide = 2 * tile.rows > tiling.tile_rows and 2 * tile.columns > tiling.tile_columns
        if is_coarse and is_wide:
            axes.text(x + width / 2, y + height / 2, str(order), ha="center", va="center", size=7)
    outline = 1.0 if is_coarse else 0.2
    axes.add_collection(
        PatchCollection(patches, facecolors=faces, edgecolors="white", linewidths=outline)
    )
    columns, rows = (plan.shape.n, plan.shape.m)[::across]
    axes.set(xlim=(0, columns), ylim=(rows, 0), xticks=[0, columns], yticks=[0, rows])
    axes.set_box_aspect(min(max(rows / columns, 1 / 3), 3 / 2))
    axes.set_anchor("N")
    axes.set_title("Tiles of C; darker ones finished later", size=10)
    axes.tick_params(labelsize=8)
    counts = {name: list(owners.values()).count(name) for name in workers}
    labels = {name: textwrap.fill(f"{name}: {count}", 40) for name, count in counts.items()}
    entries = [Patch(color=colours[name], label=label) for name, label in labels.items()]
    axes.legend(
        handles=entries, loc="upper center", bbox_to_anchor=(0.5, -0.08), frameon=False, fontsize=8
    )
