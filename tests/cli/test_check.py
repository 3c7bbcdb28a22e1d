"""`caldgemm check` passes a sound device, and names the cause of any failure."""

import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
from support import mock_platforms, require_device

import caldgemm
from caldgemm.cli import check_command, main
from caldgemm.diagnostics import linpack, self_test
from caldgemm.families.cpu import Cpu
from caldgemm.on_device.trial import TrialProduct


def test_a_sound_device_passes(device, capsys):
    assert main(["check", "--devices", device, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    (checked,) = found["devices"]
    assert found["passed"] and found["versions"]["caldgemm"] == caldgemm.__version__
    assert found["versions"]["numpy"] == np.__version__ and checked["driver"]
    assert any(kernel["name"].startswith("int8") for kernel in checked["kernels"])
    assert [call["name"] for call in checked["calls"]] == ["product", "LU"]
    for trial in (*checked["kernels"], *checked["calls"]):
        assert trial["passed"] and trial["gflops"] > 0 and 0 < trial["error"] < 1


@pytest.fixture
def in_process(monkeypatch):
    """Run the trials here, where the tests can break them, and on one kernel."""

    def call(function, *arguments, seconds):
        return function(*arguments)

    for module in self_test, check_command:
        monkeypatch.setattr(module, "Child", lambda: SimpleNamespace(call=call, close=lambda: None))
    monkeypatch.setattr(self_test, "default_variants", lambda one: Cpu.defaults_for(one)[:1])
    monkeypatch.setattr(self_test.ozaki, "candidates", lambda device: [])


def test_one_wrong_element_fails_its_kernel_alone(in_process, monkeypatch, capsys):
    def result(*arguments):
        (c := right(*arguments))[5, 7] += 1e-9
        return c

    right = TrialProduct.result
    monkeypatch.setattr(TrialProduct, "result", result)
    assert main(["check", "--devices", require_device("cpu:0")]) == 1
    *lines, last = capsys.readouterr().out.splitlines()
    assert last.startswith("FAILED: Cpu(") and "1 of 17161 are wrong" in last and "(5, 7)" in last
    assert [line.split()[1] for line in lines[-3:-1]] == ["ok,", "ok,"]


def test_a_bad_residual_fails(in_process, monkeypatch, capsys):
    monkeypatch.setattr(linpack.Linpack, "residual", lambda problem: np.nan)
    assert main(["check", "--devices", require_device("cpu:0"), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert not found["passed"] and "its residual is nan" in found["failures"][0]


def crash(device):
    os.kill(os.getpid(), 9)


def test_a_crash_is_a_failure_like_any_other(monkeypatch):
    monkeypatch.setattr(self_test, "_product", crash)
    subject = SimpleNamespace(filter=require_device("cpu:0"))
    child = self_test.Child()
    product, lu = self_test.try_engine(child, subject)
    child.close()
    assert "crashed with signal 9" in product.cause and lu.cause is None


def test_a_missing_device_fails_with_the_versions_printed(capsys):
    assert main(["check", "--devices", "gpu:99"]) == 1
    printed = capsys.readouterr().out
    assert f"numpy {np.__version__}" in printed and "FAILED: devices asks for 'gpu:99'" in printed


def test_the_cpu_does_not_pass_for_a_card_that_is_unusable(in_process, monkeypatch):
    handles = mock_platforms.card("Arc A770", fp64=False), mock_platforms.processor()
    mock_platforms.install(monkeypatch, mock_platforms.platform(mock_platforms.INTEL, *handles))
    with pytest.raises(caldgemm.DeviceError, match="Arc A770: it has no FP64"):
        self_test.find_subjects(None)


@pytest.mark.parametrize("text", ["none", "gpu:x"])
def test_a_bad_filter_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        main(["check", "--devices", text])
    assert "--devices" in capsys.readouterr().err.splitlines()[-1]
