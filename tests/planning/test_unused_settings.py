"""A setting either works or says that it has no effect."""

import numpy as np
import pytest
from support import checked_run, opencl_engine, require_device
from support.bench import SMALL, bench, on_pocl
from support.machines import gpu, shape

from caldgemm import Config, Engine, Placement
from caldgemm.engine.adaptive_planner import AdaptivePlanner
from caldgemm.engine.profiles import Profile
from caldgemm.system import topology

FIRST_TOUCH = Placement(allocation_cores=topology.allowed_cores()[:1])


@pytest.mark.parametrize(
    ("idle", "remedy", "note"),
    [
        ({"gpu_ratio": 0.5}, {"use_blas": True}, "gpu_ratio has no effect without BLAS"),
        ({"small_tiles": False}, {"use_blas": True}, "small_tiles has no effect without BLAS"),
        ({"dynamic": True}, {"devices": "cpu"}, "dynamic has no effect with one worker"),
        ({"strips": False}, {"devices": "cpu"}, "strips has no effect with one device"),
        ({"balancing": "area"}, {"devices": "cpu"}, "balancing has no effect with one device"),
        (
            {"devices": "cpu", "strips": False, "balancing": "area"},
            {"strips": True},
            "balancing has no effect without strips",
        ),
        (
            {"plugin_transpose": True},
            {"plugin_transpose": False},
            "plugin_transpose has no effect without a plugin",
        ),
        (
            {"placement": FIRST_TOUCH},
            {"gpu_c": False},
            "allocation_cores has no effect where nothing is staged",
        ),
    ],
)
def test_on_devices(idle, remedy, note):
    with opencl_engine(tile=32, **idle) as engine:
        assert checked_run(engine, 70, 70, 9).notes == (note,)
    with opencl_engine(tile=32, **idle | remedy) as engine:
        assert engine.plan(70, 70, 9).to_dict()["notes"] == []


@pytest.mark.parametrize(
    "setting", [{"gpu_ratio": 0.5}, {"bbuffers": 2}, {"gpu_c": False}, {"dynamic": True}], ids=str
)
def test_on_blas_alone(setting):
    expected = tuple(f"{name} has no effect on BLAS alone" for name in setting)
    with Engine(Config(devices="none", **setting)) as engine:
        assert checked_run(engine, 9, 9, 9).notes == expected
        engine.matmul(np.ones((9, 9)), np.ones((9, 9)))
        assert engine.last_report.notes == expected


def test_what_holds_anyway_is_not_noted():
    config = Config(devices="none", gpu_ratio=0, dynamic=False, device_memory=9, copy_threads=2)
    with Engine(config) as engine:
        assert checked_run(engine, 9, 9, 9).notes == ()


def test_a_profiles_settings_are_not_held_against_the_user():
    profile = Profile(settings={"gpu_c": False}, sizes=(4096, 4096, 4096))
    plan = AdaptivePlanner(Config()).plan(shape(4096, 4096, 4096), [gpu(1e-4)], profile)
    assert (plan.devices, plan.notes) == ([], ())


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("-J 0", "small_tiles has no effect without BLAS"),
        ("-= 4", "-= has no effect where no host thread copies"),
        ("-v -A 1", "-A has no effect with -v"),
        ("-z 0 -s -c -g", "-s has no effect with -z 0"),
        ("-c -g -j 0 -bb 2", "bbuffers has no effect on BLAS alone"),
        ("-R 2 --sweep balancing=0,1", "balancing has no effect with one device"),
    ],
)
def test_dgemm_bench_says_it_once(flags, notice):
    lines = on_pocl(f"{SMALL} {flags}").err.splitlines()
    assert [line for line in lines if "no effect" in line] == [f"dgemm_bench: {notice}"]


@pytest.mark.parametrize("flags", ["-z 0", "-z 0 -c", "-c -g -S", "-Oc 0 -= 2", "-v", "-- 1"])
def test_what_a_flag_implies_gets_no_notice(flags):
    require_device("cpu:0")
    assert "no effect" not in bench(f"{flags} {SMALL}").err


def test_auto_without_a_device(monkeypatch):
    monkeypatch.setenv("CALDGEMM_DEVICES", "none")
    assert bench(f"--auto {SMALL} -jm 0.7 -bb 1 -j 0.5").err.splitlines() == [
        "dgemm_bench: -jm has no effect on CPU BLAS",
        "dgemm_bench: bbuffers has no effect on BLAS alone",
        "dgemm_bench: gpu_ratio has no effect on BLAS alone",
    ]
