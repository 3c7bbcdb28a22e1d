"""What the planner is told: stored rates, learned rates and profiles."""

import pytest
from support import require_device, run_python
from support.machines import gpu, shape

from caldgemm import Config
from caldgemm.engine import calibration
from caldgemm.engine.adaptive_planner import AdaptivePlanner
from caldgemm.engine.profiles import Profile
from caldgemm.report import WorkerReport


def test_a_tuned_tiling_that_does_not_fit_is_passed_over():
    profile = Profile(settings={"tile": 4096, "k_tile": 8192}, sizes=(8192, 8192, 8192))
    cramped = gpu(budget_bytes=300 << 20)
    plan = AdaptivePlanner(Config(use_blas=False, dynamic=False)).plan(
        shape(8192, 8192, 8192), [cramped], profile
    )
    assert plan.peak_device_bytes <= 300 << 20


def test_the_merging_rate_that_a_call_shows_steers_the_next():
    planner, update = AdaptivePlanner(Config()), shape(32768, 32768, 1920, reads_c=True)
    first = planner.plan(update, [gpu()], Profile())
    slow = WorkerReport(name="gpu", kind="opencl", threads=1, bytes_staged=10**9, copy_seconds=10.0)
    planner.learn(first, [slow])
    assert planner.plan(update, [gpu()], Profile()).devices[0].routes.host_share == 0
    assert planner._add_rate == pytest.approx(1e8, rel=0.15)


def test_calls_that_were_planned_together_teach_a_speed_only_once():
    planner, size = AdaptivePlanner(Config(gpu_ratio=0.5, tile=64)), shape(512, 512, 512)
    first = planner.plan(size, [gpu()], Profile())
    reports = [
        WorkerReport(name=w.name, kind=w.kind, tiles=1, flops=w.flops_per_second, seconds=10.0)
        for w in first.workers
    ]
    for _ in range(8):
        planner.learn(first, reports)
    later = planner.plan(size, [gpu()], Profile())
    planner.learn(later, reports)
    for plan in (later, planner.plan(size, [gpu()], Profile())):
        speeds = [worker.flops_per_second for worker in plan.workers]
        assert speeds == pytest.approx([report.flops / 10 for report in reports], rel=0.04)


@pytest.mark.parametrize(
    ("settings", "device_count", "is_measured"),
    [
        ({}, 2, False),
        ({"balancing": "speed"}, 2, True),
        ({"balancing": "speed"}, 1, False),
        ({"balancing": "speed", "strips": False}, 2, False),
    ],
)
def test_repeatable_runs_measure_only_to_balance_by_speed(settings, device_count, is_measured):
    planner = AdaptivePlanner(Config(dynamic=False, gpu_ratio=0.7, **settings))
    assert planner.wants_measured_rates(2 * 4096**3, device_count) is is_measured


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
