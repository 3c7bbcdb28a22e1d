"""Traces and pictures of a call."""

import json
import sys
from itertools import pairwise

import numpy as np
import pytest
from support import checked_run, opencl_engine, operands

from caldgemm import CaldgemmError, ConfigError
from caldgemm.diagnostics import pictures, timeline
from caldgemm.execution.watch import Span, Watch, busy_seconds, watching
from caldgemm.planning.tiling import Tile


@pytest.fixture(scope="module")
def mixed_call():
    settings = {"use_blas": True, "gpu_ratio": 0.5, "dynamic": False, "gpu_c": False}
    with opencl_engine(tile=64, **settings) as engine, watching(Watch(timed=True)) as watch:
        report = checked_run(engine, 200, 130, 70)
    return watch, report


def test_trace_accounts_for_every_flop_and_byte(mixed_call, tmp_path):
    watch, report = mixed_call
    timeline.write_trace(watch, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]

    def total(unit, *stages):
        return sum(span["args"][unit] for span in spans if span["name"] in stages)

    assert {"upload", "pack", "multiply", "download", "merge", "blas"} <= {s["name"] for s in spans}
    assert total("flops", "multiply", "blas") == 2 * 200 * 130 * 70
    assert total("bytes", "upload") == report.bytes_to_device
    assert total("bytes", "download") == report.bytes_from_device
    assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans)
    processes = {event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert processes == {worker.name for worker in report.workers}


def test_overlapping_spans_get_threads_of_their_own(tmp_path):
    tile = Tile(0, 0, 0, 0, 1, 1)
    times = [(10.0, 12.0), (11.0, 13.0), (12.0, 14.0), (16.0, 17.0)]
    watch = Watch(spans=[Span("gpu", "multiply", *pair, tile, 2) for pair in times])
    timeline.write_trace(watch, tmp_path / "trace.json")
    threads = {}
    for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            threads.setdefault(event["tid"], []).append((event["ts"], event["ts"] + event["dur"]))
    assert list(threads.values()) == [[(0, 2e6), (2e6, 4e6), (6e6, 7e6)], [(1e6, 3e6)]]
    assert all(a[1] <= b[0] for spans in threads.values() for a, b in pairwise(spans))
    assert busy_seconds(timeline.tracks_of(watch)[0].spans) == 5


def test_tile_map_agrees_with_the_report(mixed_call):
    watch, report = mixed_call
    owners = timeline.tile_owners(watch.plans[-1], watch.spans)
    assert sum(tile.area for tile in owners) == 200 * 130
    for worker in report.workers:
        assert list(owners.values()).count(worker.name) == worker.tiles > 0


@pytest.mark.parametrize("order", "CF")
def test_picture_shows_c_as_the_caller_sees_it(order, monkeypatch):
    a, b, c = (np.asarray(matrix, order=order) for matrix in operands(100, 50, 8))
    with opencl_engine(tile=32) as engine, watching(Watch(timed=True)) as watch:
        engine.dgemm(1.0, a, b, 0.0, c, overwrite_c=True)
    figures = []
    monkeypatch.setattr(timeline, "save_figure", lambda figure, path: figures.append(figure))
    timeline.draw_timeline(watch, None)
    over_time, over_c = figures[0].axes
    assert (over_c.get_xlim(), over_c.get_ylim()) == ((0, 50), (100, 0))
    corners = np.concatenate([path.vertices for path in over_c.collections[0].get_paths()])
    assert corners.max(axis=0).tolist() == [50, 100]
    assert "multiply" in [label.get_text() for label in over_time.get_yticklabels()]


def test_picture_is_written_in_the_format_of_its_name(mixed_call, tmp_path):
    timeline.draw_timeline(mixed_call[0], tmp_path / "call.png")
    assert (tmp_path / "call.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match=r"should end in \.png"):
        timeline.draw_timeline(mixed_call[0], tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_call_without_tiles_has_an_empty_trace_and_no_picture(tmp_path):
    timeline.write_trace(Watch(), tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"] == []
    with pytest.raises(CaldgemmError, match="no tile was computed"):
        timeline.draw_timeline(Watch(), tmp_path / "call.png")


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(CaldgemmError, match=r"caldgemm\[plot\]"):
        pictures.require_matplotlib()
