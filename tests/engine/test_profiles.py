"""Stored profiles: their format, their use by later calls, and what happens to bad ones."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
from support import checked_run, opencl_engine, require_device, run_python

from caldgemm import CaldgemmWarning, Config
from caldgemm.backends.selection import chosen_devices
from caldgemm.engine import calibration
from caldgemm.engine.engine import TrialEngine
from caldgemm.engine.profiles import Profile, load_profile, profile_record, save_profile
from caldgemm.system.cache import UnreadableRecordError

# As release 0.1 wrote it. Later releases must go on reading this text: do not edit it.
VERSION_1 = """{
  "format": "caldgemm profiles",
  "version": 1,
  "key": ["A device", "A platform", "1.0"],
  "kernel": {"family": "cpu", "group_columns": 4, "group_rows": 2, "item_rows": 6,
             "item_columns": 8, "width": 4},
  "settings": {"tile": 48, "k_tile": 32, "gpu_c": false, "output": "device",
               "simple_queuing": false, "copy_threads": 1},
  "sizes": [128, 128, 128],
  "measured": {"default_gflops": 20.5, "gflops": 24.0}
}
"""
VERSION_1_KERNELS = [
    {
        "family": "tensor_core",
        "instruction": "M16N8K8",
        "warp_rows": 4,
        "warp_columns": 2,
        "band": 4,
    },
    {
        "family": "portable",
        "group_columns": 8,
        "group_rows": 16,
        "item_rows": 8,
        "item_columns": 4,
        "width": 2,
        "step": 16,
    },
]


@pytest.fixture
def cpu(monkeypatch, tmp_path):
    (device,) = chosen_devices(Config(devices=require_device("cpu:0")))
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path))
    profile_record(device).path.parent.mkdir()
    return device


def store(device, text):
    profile_record(device).path.write_text(text)


def planned(size=128, **settings):
    with opencl_engine(**settings) as engine:
        plan = engine.plan(size, size, size)
    return plan.tiling.tile_rows, plan.tiling.k_tile, plan.devices[0]


def test_a_version_1_profile_steers_calls_with_no_flag(cpu):
    store(cpu, VERSION_1)
    tile, k_tile, device = planned()
    assert (tile, k_tile, device.kernel.work_group) == (48, 32, (4, 2))
    assert (device.simple_queuing, device.routes.host_share) == (False, 1.0)
    with opencl_engine() as engine:
        assert checked_run(engine, 128, 128, 128).workers[0].tiles == 9


@pytest.mark.parametrize("kernel", VERSION_1_KERNELS)
def test_version_1_kernels_of_the_other_families_load(cpu, kernel):
    store(cpu, json.dumps(json.loads(VERSION_1) | {"kernel": kernel}))
    loaded = load_profile(cpu).kernel
    assert {name: getattr(loaded, name) for name in kernel} == kernel


def test_the_users_settings_come_first():
    profile = Profile(settings={"tile": 48, "k_tile": 32, "gpu_c": False}, sizes=(128, 128, 128))

    def applied(sizes=(128, 128, 128), **settings):
        return profile.applied_to(Config(**settings), sizes)

    assert applied(gpu_c=True) == Config(tile=48, k_tile=32, gpu_c=True)
    assert applied(tile=16) == Config(tile=16, gpu_c=False)
    assert applied(device_memory=4096) == Config(device_memory=4096, gpu_c=False)
    assert applied(plugin="mine.py") == Config(plugin="mine.py")
    assert applied((256, 64, 128)) == Config(tile=48, k_tile=32, gpu_c=False)
    assert applied((257, 128, 128)) == applied((128, 128, 63)) == Config()


def test_saving_keeps_everything_and_leaves_one_file(cpu):
    store(cpu, VERSION_1)
    profile, path = load_profile(cpu), profile_record(cpu).path
    path.unlink()
    save_profile(cpu, profile, {"default_gflops": 20.5, "gflops": 24.0})
    assert json.loads(path.read_text()) == json.loads(VERSION_1) | {"key": list(cpu.key)}
    assert list(path.parent.iterdir()) == [path]


def test_a_profile_on_trial_hides_the_stored_one(cpu):
    store(cpu, VERSION_1)
    with TrialEngine(Config(devices="cpu:0", use_blas=False), Profile()) as engine:
        assert engine.plan(128, 128, 128).devices[0].kernel.work_group != (4, 2)
    assert planned()[2].kernel.work_group == (4, 2)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (VERSION_1[:100], "damaged"),
        ("", "damaged"),
        ("[]", "no JSON object"),
        (VERSION_1.replace('"version": 1', '"version": "1"'), "field version cannot be '1'"),
        (VERSION_1.replace('"settings"', '"setings"'), "field settings is missing"),
        (json.dumps(json.loads(VERSION_1) | {"settings": 3}), "field settings cannot be 3"),
        (json.dumps(json.loads(VERSION_1) | {"kernel": "cpu"}), "field kernel cannot be 'cpu'"),
        (VERSION_1.replace('"family"', '"kind"'), "field family is missing"),
        (VERSION_1.replace('"width"', '"breadth"'), "no parameter 'breadth'"),
        (VERSION_1.replace("[128,", "["), "sizes cannot be"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "format version 2"),
        (VERSION_1.replace('"tile": 48', '"tile": -1'), "tile must be"),
        (VERSION_1.replace('"tile": 48', '"plugin": "other.py"'), "unknown settings"),
        (VERSION_1.replace('"width": 4', '"width": 0'), "width cannot be 0"),
        (VERSION_1.replace('"cpu"', '"CPU"'), "family must be one of cpu, .* not 'CPU'"),
        (VERSION_1.replace("[128,", "[1e999,"), "sizes cannot be"),
    ],
    ids=range(16),
)
def test_a_bad_profile_is_reported_and_left_alone(cpu, text, complaint):
    store(cpu, text)
    with pytest.warns(CaldgemmWarning, match=complaint):
        assert load_profile(cpu) == Profile()
    with pytest.raises(UnreadableRecordError, match=complaint):
        save_profile(cpu, Profile())
    assert profile_record(cpu).path.read_text() == text


@pytest.mark.parametrize("value", ["fast", None, -1.0])
def test_a_bad_rate_is_named(cpu, value, caplog):
    record, rates = calibration.host_record(997, 991), calibration.NOMINAL_HOST_RATES
    record.write(asdict(rates) | {"copy_total": value})
    assert calibration.remembered(record, type(rates), lambda: rates) == rates
    calibration.forget(record)
    assert "the field copy_total" in caplog.text


def test_a_kernel_that_cannot_build_here_gives_way_to_the_default(cpu):
    store(cpu, VERSION_1.replace('"width": 4', '"width": 3'))
    with opencl_engine() as engine:
        assert checked_run(engine, 20, 20, 20).workers[0].kind == "opencl"


def test_four_processes_share_an_empty_cache_and_then_a_damaged_one(cpu):
    code = """
        from support import checked_run, opencl_engine
        # Balancing by speed has even a small product measure and store its rates.
        checked_run(opencl_engine("cpu", balancing="speed", device_memory=1 << 20), 64, 64, 64)
    """

    def complaints():
        with ThreadPoolExecutor(4) as pool:
            return ["is damaged" in child.stderr for child in pool.map(run_python, [code] * 4)]

    assert complaints() == [False] * 4
    (calibration,) = profile_record(cpu).path.parents[1].glob("calibration/*")
    assert json.loads(calibration.read_text())["copy_total"] > 0
    store(cpu, VERSION_1[:100])
    assert complaints() == [True] * 4
    assert profile_record(cpu).path.read_text() == VERSION_1[:100]
