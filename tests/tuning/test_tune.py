"""The tuner: its search on an imagined device, and one short real run."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import checked_run, opencl_engine, require_device

from caldgemm import CaldgemmError, CaldgemmWarning, Config, cli
from caldgemm.backends.selection import chosen_devices
from caldgemm.cli import tune_command
from caldgemm.engine import calibration
from caldgemm.engine.profiles import Profile, load_profile, profile_record, save_profile
from caldgemm.families.cpu import Cpu
from caldgemm.families.defaults import FAMILIES, default_variants
from caldgemm.report import Report
from caldgemm.system import child
from caldgemm.system.child import TrialError
from caldgemm.tuning import Workload, kernel_search, tune, tuner
from caldgemm.tuning.trials import Sample, TrialRunner

PRODUCT = Workload(m=512, n=512, k=512, beta=0.0)


@pytest.fixture
def cpu(monkeypatch, tmp_path):
    (device,) = chosen_devices(Config(devices=require_device("cpu:0")))
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path))
    return device


@pytest.fixture
def tune_imagined(cpu, monkeypatch):
    """Tunes with made-up speeds, relative to 1, for kernels alone and for whole calls."""

    def run(kernel_speed=lambda variant: 1, call_speed=lambda profile, workload: 1):
        def call(self, function, *arguments, seconds):
            if function is TrialRunner.time_kernel:
                return 1e9 * kernel_speed(arguments[1])
            if function is TrialRunner.measure:
                speed = call_speed(arguments[0].profile, arguments[0].workload)
                return Sample(Report(seconds=1 / speed, workers=()), None, None)
            return None

        monkeypatch.setattr(tuner.Child, "call", call)
        (result,) = tune("cpu", workload=PRODUCT)
        return result

    return run


def closeness(variant, goal):
    if variant.family != goal.family:
        return 0.01
    gaps = [
        max(value / getattr(goal, name), getattr(goal, name) / value)
        for name, value in vars(variant).items()
    ]
    return 1 / (sum(gaps) - len(gaps) + 1)


def test_the_climb_reaches_a_far_peak_in_few_trials():
    goal = Cpu(group_columns=2, group_rows=32, item_rows=4, item_columns=16, width=8)
    rates = kernel_search.climb(
        [Cpu()], lambda one: True, lambda one: closeness(one, goal), lambda: True
    )
    assert max(rates, key=rates.get) == goal
    assert list(rates).index(goal) < 60  # of 7938


@pytest.mark.parametrize("family", FAMILIES.values())
def test_the_search_varies_every_number_of_every_family(family):
    default = family()
    near = list(kernel_search.neighbours(default))
    varied = {name for one in near for name, v in vars(one).items() if v != getattr(default, name)}
    assert varied == {name for name, value in vars(default).items() if isinstance(value, int)}


def test_a_better_kernel_and_setting_are_stored_and_used(cpu, tune_imagined):
    goal = replace(default_variants(cpu)[0], group_rows=2)

    def call_speed(profile, workload):
        return (1 + (profile.kernel == goal)) * (1.5 if profile.settings.get("tile") == 256 else 1)

    result = tune_imagined(lambda variant: closeness(variant, goal), call_speed)
    assert (result.settings, result.kernel["group_rows"]) == ({"tile": 256}, 2)
    assert result.tuned_gflops == pytest.approx(3 * result.default_gflops)
    assert load_profile(cpu) == Profile(goal, {"tile": 256}, (512, 512, 512))
    with opencl_engine() as engine:
        plan = engine.plan(512, 512, 512)
    assert (plan.tiling.tile_rows, plan.devices[0].kernel.work_group) == (256, goal.work_group)


def test_a_kernel_that_wins_only_in_the_search_is_not_kept(cpu, tune_imagined):
    goal = replace(default_variants(cpu)[0], group_rows=2)
    result = tune_imagined(lambda variant: closeness(variant, goal))
    assert (result.kernel, result.tuned_gflops, load_profile(cpu)) == (None, None, Profile())


def test_a_setting_that_slows_other_calls_is_not_kept(cpu, tune_imagined):
    def call_speed(profile, workload):
        return 1 if profile.settings.get("gpu_c") is not False else 0.5 if workload.pinned else 2

    assert tune_imagined(call_speed=call_speed).settings == {}
    assert load_profile(cpu) == Profile()


@pytest.mark.parametrize("status", ["failed", "wrong", "hung", "crashed"])
def test_the_search_goes_on_past_bad_kernels(cpu, tune_imagined, status):
    default = default_variants(cpu)[0]
    goal = replace(default, group_rows=default.group_rows // 2)

    def kernel_speed(variant):
        if variant not in (default, goal):
            raise TrialError(status, "imagined")
        return closeness(variant, goal)

    tune_imagined(kernel_speed, lambda profile, workload: 2 if profile.kernel else 1)
    assert load_profile(cpu).kernel == goal


@pytest.mark.parametrize(("speed", "stays"), [(2, True), (1, True), (0.5, False)])
def test_an_earlier_profile_goes_only_if_it_loses(cpu, tune_imagined, speed, stays):
    earlier = Profile(settings={"tile": 100}, sizes=(512, 512, 512))
    save_profile(cpu, earlier)
    tune_imagined(call_speed=lambda profile, workload: speed if profile == earlier else 1)
    assert load_profile(cpu) == (earlier if stays else Profile())


def test_stored_rates_are_measured_again(cpu, tune_imagined):
    record = calibration.device_record(cpu, default_variants(cpu)[0].facts)
    record.write({"kernel_flops": 1, "upload": 1, "download": 1, "duplex": 1})
    tune_imagined()
    assert not record.path.exists()


@pytest.mark.parametrize("text", ['{"version": 1, "ker', '{"version": 2}'])
def test_a_damaged_or_newer_profile_stops_the_tuner(cpu, text, monkeypatch):
    path = profile_record(cpu).path
    path.parent.mkdir()
    path.write_text(text)
    monkeypatch.setattr(tuner.Child, "call", None)
    with pytest.raises(CaldgemmError, match=path.name):
        tune("cpu")
    assert path.read_text() == text


def test_without_time_nothing_is_stored(cpu, capsys):
    assert cli.main(["tune", "--devices", "cpu", "--seconds", "0.01"]) == 0
    assert "time ran out" in capsys.readouterr().out
    assert not profile_record(cpu).path.exists()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--seconds 0", "seconds must be a positive number"),
        ("--devices gpu:99", "asks for"),
        ("-m 0 -n 8 -k 8", "m must be a positive integer"),
    ],
)
def test_bad_arguments(arguments, complaint, capsys):
    assert cli.main(["tune", *arguments.split()]) == 1
    assert complaint in capsys.readouterr().err


def test_a_real_run(cpu, monkeypatch, capsys):
    # So few candidates that the search ends by itself, however slow the machine is.
    monkeypatch.setattr(
        kernel_search, "neighbours", lambda variant: [replace(variant, group_rows=4)]
    )
    monkeypatch.setattr(
        "caldgemm.tuning.tuner.default_variants", lambda device: default_variants(device)[:1]
    )
    monkeypatch.setattr(tuner, "_SIZES", (64, 64, 64))
    monkeypatch.setattr(tuner, "_REPEATS", 2)
    monkeypatch.setattr(tuner, "_FINAL_REPEATS", 2)
    assert cli.main(["tune", "--devices", "cpu", "--seconds", "280"]) == 0
    printed, path = capsys.readouterr(), profile_record(cpu).path
    assert "group_rows=4" in printed.err
    assert not any(status in printed.err for status in ("failed", "wrong", "hung", "crashed"))
    assert f"profile: {path}" in printed.out
    measured = json.loads(path.read_text())["measured"]
    assert measured["gflops"] >= measured["default_gflops"]
    with opencl_engine() as engine:
        assert checked_run(engine, 64, 64, 64).workers[0].kind == "opencl"


def test_a_child_keeps_the_order_of_the_search_path(tmp_path, monkeypatch):
    home = str(Path(child.__file__).parents[2])
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), home])
    assert repr([str(tmp_path), home, ""]) in child.command_for(print)[2]
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert repr([home, str(tmp_path)]) in child.command_for(print)[2]


def test_candidates_that_all_time_out_prove_nothing(cpu, tune_imagined):
    def kernel_speed(variant):
        if variant != default_variants(cpu)[0]:
            raise TrialError("hung", "no answer")
        return 1

    result = tune_imagined(kernel_speed)
    assert "could not measure" in next(tune_command._outcome(result))
    assert (result.default_gflops, result.path) == (None, None)
    assert not profile_record(cpu).path.exists()


def test_a_profile_cannot_add_compiler_options(cpu):
    save_profile(cpu, Profile(FAMILIES["tensor_core"]("M8N8K4 -include other.h")))
    with pytest.warns(CaldgemmWarning, match="instruction cannot be"):
        assert load_profile(cpu) == Profile()
