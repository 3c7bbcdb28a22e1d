"""Who computes which tiles: shares, stealing, strips and remainders."""

import threading

import numpy as np
import pytest
from support import (
    checked_run,
    mixed_engine,
    opencl_engine,
    require_device,
    run_python,
)

import caldgemm
from caldgemm.execution import blas_worker
from caldgemm.execution.watch import Watch, watching


def tile_counts(plan_or_report):
    return [worker.tiles for worker in plan_or_report.workers]


def test_gpu_ratio_sets_the_share():
    with mixed_engine(gpu_ratio=0.75) as engine:
        assert tile_counts(engine.plan(128, 128, 20)) == [6, 6, 4]
        report = checked_run(engine, 128, 128, 20)
    assert tile_counts(report) == [6, 6, 4]
    assert [worker.kind for worker in report.workers] == ["opencl", "opencl", "blas"]
    assert len({worker.name for worker in report.workers}) == 3


def test_a_fixed_share_without_stealing_repeats_bit_for_bit():
    a, b = np.random.default_rng(0).standard_normal((2, 200, 200))
    results = []
    for _ in range(2):
        with mixed_engine("cpu", gpu_ratio=0.6, k_tile=50) as engine:
            results += [engine.matmul(a, b).tobytes() for _ in range(4)]
    assert len(set(results)) == 1


@pytest.fixture
def slow_blas(monkeypatch):
    gemm = blas_worker.gemm
    monkeypatch.setattr(
        blas_worker, "gemm", lambda *args: (threading.Event().wait(0.05), gemm(*args))
    )


def test_an_idle_device_steals_from_a_slow_worker(slow_blas):
    with mixed_engine("cpu:0", gpu_ratio=0.1, dynamic=True) as engine:
        engine.reserve(320, 320, 8)
        assert tile_counts(engine.plan(320, 320, 8)) == [10, 90]
        device, blas = checked_run(engine, 320, 320, 8).workers
    assert device.stolen_tiles > 45
    assert device.tiles + blas.tiles == 100


def test_the_share_is_refined_from_call_to_call(slow_blas):
    with mixed_engine("cpu:0") as engine:
        engine.reserve(160, 160, 8, beta=1.0)
        first = tile_counts(engine.plan(160, 160, 8, beta=1.0))
        checked_run(engine, 160, 160, 8)
        assert tile_counts(engine.plan(160, 160, 8, beta=1.0))[1] < first[1] / 2


def test_devices_of_two_platforms_share_a_product():
    require_device("cpu:0")
    first, *others = [info.filter for info in caldgemm.devices() if info.filter]
    other = next((one for one in others if one.split(":")[0] != first.split(":")[0]), None)
    if other is None:
        pytest.skip("there is only one OpenCL platform")
    with opencl_engine(f"{first};{other}", tile=32, dynamic=False, balancing="count") as engine:
        assert tile_counts(checked_run(engine, 128, 128, 20)) == [8, 8]


@pytest.mark.parametrize(
    "settings", [{"strips": False}, *({"balancing": b} for b in (0, 1, 2))], ids=str
)
def test_several_devices_do_exactly_what_was_planned(settings):
    with opencl_engine("cpu", tile=32, k_tile=16, dynamic=False, **settings) as engine:
        plan = engine.plan(100, 197, 40, beta=-3.0)
        report = checked_run(engine, 100, 197, 40)
    assert tile_counts(report) == tile_counts(plan)
    assert min(tile_counts(report)) > 0
    assert report.bytes_to_device == plan.bytes_to_device


@pytest.mark.parametrize("dynamic", [False, True])
def test_small_tiles_decides_who_gets_the_remainders(dynamic):
    def kinds_of_ragged_tiles(small_tiles, gpu_ratio):
        settings = {"small_tiles": small_tiles, "gpu_ratio": gpu_ratio, "dynamic": dynamic}
        with mixed_engine("cpu:0", **settings) as engine, watching(Watch(timed=True)) as watch:
            checked_run(engine, 100, 100, 9)
        ragged = [span for span in watch.spans if span.tile.area < 32 * 32]
        return {span.stage for span in ragged} & {"blas", "multiply"}

    assert kinds_of_ragged_tiles(False, gpu_ratio=1.0) == {"blas"}
    assert kinds_of_ragged_tiles(True, gpu_ratio=0.3) == {"multiply"}


def test_small_tiles_by_the_model_gives_blas_the_slivers_first():
    with mixed_engine("cpu:0", gpu_ratio=0.92) as engine:
        blas = engine.plan(100, 100, 9).workers[1]
    assert [batch[0].area < 32 * 32 for batch in blas.batches] == [True] * 7


def test_a_full_share_leaves_blas_the_remainders_without_being_told_to_use_it():
    with mixed_engine("cpu:0", use_blas=None, dynamic=None, gpu_ratio=1, small_tiles=False) as e:
        assert tile_counts(checked_run(e, 100, 100, 20)) == [9, 7]


@pytest.mark.parametrize(("alpha", "library"), [(1.0, "NumPy's"), (2.0, "SciPy's")])
def test_blas_multiplies_without_the_gil(alpha, library):
    run_python(
        f"""
        import sys, threading, time
        import numpy as np
        from caldgemm.cpu.blas import gemm

        a, c = np.ones((2, 400, 400))
        gemm({alpha}, a, a, 0.0, c)
        sys.setswitchinterval(1000)  # from here on, only a thread that lets go loses the GIL
        seen = []
        threading.Thread(target=lambda: (time.sleep(0.01), seen.append(True))).start()
        for _ in range(1000):
            if not seen:
                gemm({alpha}, a, a, 0.0, c)
        assert seen, "{library} BLAS kept the GIL"
        """
    )
