"""When `make demo` fetches PoCL. .ci/check-fresh-machine also runs the fetch itself."""

import os
import runpy
import sys

import pytest
from support import ROOT, require_device, run_python


@pytest.fixture
def fetches(monkeypatch, tmp_path):
    """Runs the demo's set-up with a fetch that does nothing, and tells whether it was called."""
    require_device("pocl:cpu:0")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}", prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["set_up_opencl.py", "demo"])
    main = runpy.run_path(str(ROOT / "scripts/set_up_opencl.py"))["main"]

    def run():
        calls = []
        main.__globals__["fetch_pocl"] = calls.append
        main()
        return bool(calls)

    return run


def test_a_working_device_is_enough_whatever_the_variables_hide(fetches, monkeypatch):
    monkeypatch.setenv("CALDGEMM_DRIVERS", "none")
    assert not fetches()


def test_a_runtime_that_builds_nothing_here_though_it_did_on_another_cpu(fetches, monkeypatch):
    run_python("import caldgemm; caldgemm.devices()")  # which stores that PoCL works
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-Ddouble=unknown_target")
    assert fetches()


def test_a_runtime_that_crashes_as_it_loads(fetches, monkeypatch, tmp_path):
    (tmp_path / "pyopencl.py").write_text("import os; os._exit(134)")
    assert fetches()
