"""Each transfer and queuing mode shows in the plan and in the report, and the product is right."""

import threading
from itertools import pairwise

import numpy as np
import pytest
from support import (
    checked_run,
    integers,
    opencl_engine,
    operands,
)

import caldgemm
from caldgemm.backends.opencl.link import OpenCLLink
from caldgemm.execution.watch import Watch, watching


def pinned_run(engine, m, n, k):
    values = operands(m, n, k)
    a, b, c = arrays = [caldgemm.empty(x.shape) for x in values]
    for array, value in zip(arrays, values, strict=True):
        array[...] = value
    engine.dgemm(2.0, a, b, -1.0, c, overwrite_c=True)
    np.testing.assert_array_equal(c, 2 * values[0] @ values[1] - values[2])
    return engine.last_report


def test_gpu_c_on_pinned_memory_needs_no_host_buffer_or_thread(device):
    before = set(threading.enumerate())  # other tests' engines may still have theirs
    with opencl_engine(device, tile=32, gpu_c=True) as engine:
        plan = engine.plan(70, 90, 50, beta=-1.0, pinned=True)
        report = pinned_run(engine, 70, 90, 50)
        copying = "caldgemm-copy", "caldgemm-upload", "caldgemm-download"
        assert not any(thread.name in copying for thread in set(threading.enumerate()) - before)
    assert report.bytes_to_device == plan.bytes_to_device == 8 * (70 * 50 + 50 * 90 + 70 * 90)
    assert plan.peak_host_bytes == report.peak_host_bytes == 0
    assert report.workers[0].bytes_staged == report.workers[0].threads == 0


def test_without_gpu_c_the_host_stages_and_c_never_goes_up(device):
    with opencl_engine(device, tile=32, gpu_c=False, copy_threads=3) as engine:
        plan = engine.plan(70, 90, 50, beta=-1.0, pinned=True)
        report = pinned_run(engine, 70, 90, 50)
    assert report.bytes_to_device == plan.bytes_to_device == 8 * (70 * 50 + 50 * 90)
    assert report.workers[0].bytes_staged == report.bytes_to_device + 8 * 70 * 90
    assert report.workers[0].threads == plan.workers[0].threads == 3


def test_windows_larger_than_a_chunk_are_staged_in_parts(device, monkeypatch):
    monkeypatch.setattr("caldgemm.planning.device_plans.STAGING_CHUNK_BYTES", 8 * 50)
    with opencl_engine(device, tile=61, gpu_c=False, copy_threads=2) as engine:
        assert checked_run(engine, 67, 83, 23).peak_host_bytes == 6 * 8 * 50


@pytest.mark.parametrize("gpu_c", [False, True])
def test_host_visible_output_spares_the_download(device, gpu_c):
    with opencl_engine(device, tile=32, output="host", gpu_c=gpu_c) as engine:
        assert engine.plan(70, 90, 50).bytes_from_device == 0
        report = checked_run(engine, 70, 90, 50)
    assert (report.bytes_from_device, report.workers[0].bytes_mapped) == (0, 8 * 70 * 90)


@pytest.mark.parametrize("gpu_c", [False, True])
@pytest.mark.parametrize("simple_queuing", [False, True])
def test_simple_queuing_orders_by_events_instead_of_host_waits(monkeypatch, gpu_c, simple_queuing):
    waits, multiply = [], OpenCLLink.multiply
    monkeypatch.setattr(
        OpenCLLink, "multiply", lambda *args: (waits.extend(args[4]), multiply(*args))[1]
    )
    with opencl_engine(tile=32, gpu_c=gpu_c, simple_queuing=simple_queuing) as engine:
        look_ahead = engine.plan(128, 128, 50).devices[0].look_ahead
        worker = checked_run(engine, 128, 128, 50).workers[0]
    assert (look_ahead > 2) == bool(waits) == (worker.host_waits == 0) == simple_queuing
    assert worker.peak_steps_in_flight <= look_ahead


@pytest.mark.parametrize("gpu_c", [False, True])
def test_without_overlap_one_thing_happens_at_a_time(device, gpu_c):
    with opencl_engine(device, tile=128, gpu_c=gpu_c, overlap=False) as engine:
        with watching(Watch(timed=True)) as watch:
            assert checked_run(engine, 384, 384, 200).workers[0].peak_steps_in_flight == 1
    spans = sorted((s.start, s.end) for s in watch.spans if s.stage not in ("stage", "merge"))
    assert len(spans) > 9
    assert all(end <= start + 1e-5 for (_, end), (start, _) in pairwise(spans))


def test_memory_mapped_matrices(device, tmp_path):
    a, b = integers(300, 200), integers(200, 250)
    np.save(tmp_path / "a.npy", a)
    out = np.lib.format.open_memmap(tmp_path / "c.npy", "w+", float, (300, 250))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    with opencl_engine(device, tile=64) as engine, caldgemm.pinned(mapped, out):
        assert engine.matmul(mapped, b, out) is out
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy"), a @ b)
