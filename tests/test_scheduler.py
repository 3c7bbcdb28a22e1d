"""Each setting has an effect that shows in the plan and in the report, and the product is right."""

import os
import threading
from itertools import pairwise, product

import numpy as np
import pytest
from machines import gpu, shape
from support import checked_run, integers, opencl_engine, operands, require_device, run_python
from threadpoolctl import threadpool_info

import caldgemm
from caldgemm import Config, ConfigError, Engine, Placement, host
from caldgemm.engine import stations_of
from caldgemm.execution import blas_worker
from caldgemm.execution.blas_library import BLAS_THREADS
from caldgemm.execution.watch import Watch, watching
from caldgemm.opencl import devices, pinning, selection
from caldgemm.opencl.link import Link
from caldgemm.opencl.packing import Packer
from caldgemm.report import WorkerReport
from caldgemm.strategy import Strategy
from caldgemm.tuning import calibration
from caldgemm.tuning.profiles import Profile


def mixed_engine(devices="cpu:0,1", **settings):
    return opencl_engine(devices, **{"use_blas": True, "tile": 32, "dynamic": False} | settings)


def tile_counts(plan_or_report):
    return [worker.tiles for worker in plan_or_report.workers]


def pinned_run(engine, m, n, k):
    values = operands(m, n, k)
    a, b, c = arrays = [caldgemm.empty(x.shape) for x in values]
    for array, value in zip(arrays, values, strict=True):
        array[...] = value
    engine.dgemm(2.0, a, b, -1.0, c, overwrite_c=True)
    np.testing.assert_array_equal(c, 2 * values[0] @ values[1] - values[2])
    return engine.last_report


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


def test_blas_threads_are_limited_and_restored(monkeypatch):
    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen, gemm = set(), blas_worker.gemm
    monkeypatch.setattr(blas_worker, "gemm", lambda *args: (seen.update(counts()), gemm(*args)))
    with mixed_engine(gpu_ratio=0.5, blas_threads=1) as engine:
        engine.plan(64, 64, 8)
        before = counts()
        assert checked_run(engine, 64, 64, 8).workers[-1].threads == 1
    assert (seen, counts()) == ({1}, before)


def test_devices_of_two_platforms_share_a_product():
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


def test_gpu_c_on_pinned_memory_needs_no_host_buffer_or_thread(device):
    with opencl_engine(device, tile=32, gpu_c=True) as engine:
        plan = engine.plan(70, 90, 50, beta=-1.0, pinned=True)
        report = pinned_run(engine, 70, 90, 50)
        copying = "caldgemm-copy", "caldgemm-upload", "caldgemm-download"
        assert not any(thread.name in copying for thread in threading.enumerate())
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
    waits, multiply = [], Link.multiply
    monkeypatch.setattr(Link, "multiply", lambda *args: (waits.extend(args[3]), multiply(*args))[1])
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


def test_fewer_bbuffers_mean_exactly_the_planned_extra_uploads(device):
    uploads = []
    for bbuffers in (5, 4, 2, 1):
        with opencl_engine(device, tile=20, k_tile=30, bbuffers=bbuffers, gpu_c=False) as engine:
            uploads.append(checked_run(engine, 80, 100, 30).bytes_to_device)
            assert engine.plan(80, 100, 30, beta=-3.0).bytes_to_device == uploads[-1]
    panel = 8 * 20 * 30
    assert uploads == [panel * (9 + 3 * missing) for missing in (0, 1, 3, 4)]


@pytest.mark.parametrize("gpu_c", [None, False])
def test_enough_preallocation_means_no_allocation(device, gpu_c):
    with opencl_engine(device, preallocate=4, tile=32, k_tile=40, gpu_c=gpu_c) as engine:
        assert checked_run(engine, 128, 128, 40).allocations == 0
        assert checked_run(engine, 50, 100, 7).allocations == 0
        larger = checked_run(engine, 300, 300, 40)
        assert larger.allocations > 0
        assert "grew" in larger.notes[0]
        assert checked_run(engine, 300, 300, 40).allocations == 0


def test_preallocation_at_the_default_tile(device):
    with opencl_engine(device, preallocate=1) as engine:
        assert checked_run(engine, 300, 200, 100).allocations == 0


def test_reserve_means_no_allocation(device):
    with opencl_engine(device) as reserved, opencl_engine(device) as cold:
        reserved.reserve(300, 200, 100, beta=-3.0)
        assert checked_run(reserved, 300, 200, 100).allocations == 0
        assert checked_run(cold, 300, 200, 100).allocations > 0


@pytest.mark.parametrize("preallocate", [None, 10])
def test_reserving_covers_shares_that_move(preallocate):
    with opencl_engine("cpu", use_blas=True, tile=64, k_tile=64, preallocate=preallocate) as engine:
        if not preallocate:
            engine.reserve(640, 576, 64, beta=-3.0)
        assert [checked_run(engine, 640, 576, 64).allocations for _ in range(6)] == [0] * 6


def test_reserve_launches_every_packing_kernel(monkeypatch):
    """PoCL compiles at a kernel's first launch, which must not count as a call's time."""
    launched, geometry = set(), Packer.launch_geometry

    def spy(packer, raw, panel):
        launch = geometry(packer, raw, panel)
        launched.add((packer, launch[0]))
        return launch

    monkeypatch.setattr(Packer, "launch_geometry", spy)
    with opencl_engine() as engine:
        engine.reserve(50, 50, 50)
    assert sorted(name for _, name in launched) == ["pack_exact_fit"] * 2 + ["pack_guarded"] * 2


def test_a_second_reservation_keeps_the_first():
    with opencl_engine() as engine:
        engine.reserve(100, 100, 100, beta=-3.0)
        engine.reserve(300, 300, 300, beta=-3.0)
        assert checked_run(engine, 100, 100, 100).allocations == 0


@pytest.mark.parametrize(("m", "n", "order"), [(300, 1, "C"), (1, 300, "F"), (500, 70, "F")])
def test_plans_and_reservations_hold_for_any_storage_order(m, n, order):
    a, b, c = (np.asarray(x, order=order) for x in operands(m, n, 90))
    with opencl_engine(tile=64, bbuffers=1) as engine:
        plan = engine.plan(m, n, 90, order=order)
        engine.reserve(m, n, 90, order=order)
        np.testing.assert_array_equal(engine.matmul(a, b, c), a @ b)
        report = engine.last_report
    assert (report.allocations, report.bytes_to_device) == (0, plan.bytes_to_device)
    assert report.peak_device_bytes <= plan.peak_device_bytes


@pytest.mark.parametrize("fixed", [{"tile": 256}, {"k_tile": 200}, {}], ids=str)
def test_preallocation_fits_what_is_unset_to_the_budget(fixed):
    with opencl_engine(preallocate=2, device_memory=1 << 20, **fixed) as engine:
        assert checked_run(engine, 300, 300, 300).peak_device_bytes <= 1 << 20


def test_a_tuned_tiling_that_does_not_fit_is_passed_over():
    profile = Profile(settings={"tile": 4096, "k_tile": 8192}, sizes=(8192, 8192, 8192))
    cramped = gpu(budget_bytes=300 << 20)
    plan = Strategy(Config(use_blas=False, dynamic=False)).plan(
        shape(8192, 8192, 8192), [cramped], profile
    )
    assert plan.peak_device_bytes <= 300 << 20


def test_the_merging_rate_that_a_call_shows_steers_the_next():
    strategy, update = Strategy(Config()), shape(32768, 32768, 1920, reads_c=True)
    first = strategy.plan(update, [gpu()], Profile())
    slow = WorkerReport(name="gpu", kind="opencl", threads=1, bytes_staged=10**9, copy_seconds=10.0)
    strategy.learn(first, [slow])
    assert strategy.plan(update, [gpu()], Profile()).devices[0].routes.host_share == 0
    assert strategy._add_rate == pytest.approx(1e8, rel=0.15)


def test_a_call_leaves_other_threads_free_to_limit_blas():
    run_python(
        """
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import threadpool_limits
        from support import *
        from caldgemm.execution.blas_library import BLAS_THREADS

        def limited():
            with threadpool_limits(3):
                return set(BLAS_THREADS._counts())

        checked_run(Engine(Config(devices="none", blas_threads=1)), 20, 20, 20)
        assert ThreadPoolExecutor().submit(limited).result() == {3}
        """,
        env={"OPENBLAS_NUM_THREADS": "2"},
    )


def test_one_calls_thread_limit_does_not_steer_anothers_plan():
    seen = []
    BLAS_THREADS.call_with(1, lambda: seen.append(BLAS_THREADS.current()))
    assert seen == [BLAS_THREADS.current()]


@pytest.mark.parametrize(("m", "n", "k"), [(700, 700, 700), (4, 4, 300_000), (1500, 900, 40)])
def test_a_problem_larger_than_the_budget(device, m, n, k):
    with opencl_engine(device, device_memory=1 << 20) as engine:
        plan = engine.plan(m, n, k)
        assert (engine.matmul(np.ones((m, k)), np.ones((k, n))) == k).all()
        report = engine.last_report
    assert report.peak_device_bytes <= plan.peak_device_bytes <= 1 << 20
    assert report.peak_host_bytes <= plan.peak_host_bytes
    assert report.bytes_to_device == plan.bytes_to_device


def test_pools_stay_within_the_budget_as_shapes_change():
    with opencl_engine(device_memory=600_000) as engine:
        for sizes in product((30, 400), repeat=3):
            checked_run(engine, *sizes)
            assert stations_of(engine)[0].held_bytes <= 600_000


def test_a_budget_too_small_for_one_tile_says_what_is_needed(device):
    c = np.zeros((70, 70))
    with opencl_engine(device, device_memory=100) as engine:
        with pytest.raises(ConfigError, match=r"needs \d+ bytes.*allows 100 bytes"):
            engine.matmul(np.ones((70, 70)), np.ones((70, 70)), c)
    assert not c.any()


def test_memory_mapped_matrices(device, tmp_path):
    a, b = integers(300, 200), integers(200, 250)
    np.save(tmp_path / "a.npy", a)
    out = np.lib.format.open_memmap(tmp_path / "c.npy", "w+", float, (300, 250))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    with opencl_engine(device, tile=64) as engine, caldgemm.pinned(mapped, out):
        assert engine.matmul(mapped, b, out) is out
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy"), a @ b)


@pytest.mark.parametrize(("exclude", "members"), [(None, 1), (True, 1), (False, None)])
def test_exclude_cpu_from_context(exclude, members):
    with opencl_engine(exclude_cpu_from_context=exclude) as engine:
        checked_run(engine, 20, 20, 20)
        context = stations_of(engine)[0].target.context
    assert len(context.devices) == (members or len(selection.select("cpu")))


@pytest.mark.skipif(len(host.allowed_cores()) < 2, reason="needs two cores")
def test_placement_binds_threads_and_first_touch(monkeypatch):
    first, second, *rest = host.allowed_cores()
    touched_on, allocate = [], pinning.pinned_doubles

    def spy(count, device, context, interleave):
        touched_on.append((os.sched_getaffinity(0), interleave))
        return allocate(count, device, context, interleave)

    def affinities(name):
        return [os.sched_getaffinity(t.native_id) for t in threading.enumerate() if t.name == name]

    monkeypatch.setattr(pinning, "pinned_doubles", spy)
    placement = Placement(
        feed_cores=[first], merge_cores=[second], allocation_cores=[second], interleave=True
    )
    with opencl_engine(gpu_c=False, copy_threads=1, placement=placement) as engine:
        checked_run(engine, 50, 50, 50)
        assert affinities("caldgemm-feed") == [{first}]
        assert affinities("caldgemm-upload") == affinities("caldgemm-download") == [{second}] * 3
    assert touched_on == [({second}, True)]

    with mixed_engine("cpu:0", gpu_ratio=0.5, placement=Placement(avoid_cores=[first])) as engine:
        checked_run(engine, 64, 64, 8)
        assert affinities("caldgemm-feed") == affinities("caldgemm-blas") == [{second, *rest}]
    assert os.sched_getaffinity(0) == {first, second, *rest}


def test_interleaving_sets_the_memory_policy():
    array = np.empty(1 << 23)
    if not host.interleave(array):
        pytest.skip("this kernel has no NUMA policy")
    with open("/proc/self/numa_maps") as maps:  # noqa: PTH123
        assert "interleave" in maps.read()


def test_placement_outside_the_process_affinity_is_refused():
    with pytest.raises(ConfigError, match="names core 9999"):
        Engine(Config(placement=Placement(feed_cores=[9999])))
    with pytest.raises(ConfigError, match="avoids every core"):
        Engine(Config(placement=Placement(avoid_cores=host.allowed_cores())))


@pytest.mark.parametrize(("quota", "threads"), [("150000 100000", 2), ("max 100000", 8)])
def test_the_cpu_quota_limits_threads(monkeypatch, tmp_path, quota, threads):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    assert host.thread_budget(range(8)) == threads


def test_calibration_is_stored_and_steers_the_plan(tmp_path):
    require_device("cpu")
    code = """
        from support import opencl_engine
        with opencl_engine() as engine:
            print(engine.plan(2000, 2000, 2000).seconds)
    """
    first, second = (run_python(code, env={"CALDGEMM_CACHE_DIR": str(tmp_path)}) for _ in "12")
    assert first.stdout == second.stdout
    assert len(list((tmp_path / "calibration").glob("*.json"))) == 2


@pytest.mark.parametrize("text", ['{"version": 1, "upl', '{"version": 99}', "[]"])
def test_an_unreadable_calibration_is_measured_again_and_left_alone(
    monkeypatch, tmp_path, caplog, text
):
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "_known", {})
    record = calibration.host_record(1, 1)
    record.path.parent.mkdir()
    record.path.write_text(text)
    rates = calibration.NOMINAL_HOST_RATES
    assert calibration.remembered(record, type(rates), lambda: rates) is rates
    assert record.path.read_text() == text
    assert str(record.path) in caplog.text


def test_a_setting_without_effect_says_so():
    with opencl_engine(strips=False, balancing="area") as engine:
        assert checked_run(engine, 9, 9, 9).notes == ("balancing has no effect without strips",)


def test_engines_share_their_context():
    chosen = selection.select(require_device("cpu:0"))
    assert devices.context_for(chosen[0], chosen, True) is devices.context_for(
        chosen[0], chosen, True
    )
