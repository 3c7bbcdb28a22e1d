"""NumPy's and SciPy's solvers under `caldgemm run`, which differ only in speed."""

import importlib.util
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, require
from support.dropin import (
    FROM_PYTHON,
    LEFT_BY_DEVICES,
    PROGRAMS,
    device_percent,
    on_opencl,
    outcomes,
    python_path,
    run,
    run_script,
    warnings,
)

_NUMBER = re.compile(r"\d\.\d+e-\d+")  # a condition number's last digits differ


def from_python(result):
    return sum(calls for (_, outcome), calls in outcomes(result).items() if outcome == FROM_PYTHON)


def assert_same(ours, theirs, line):
    assert type(ours) is type(theirs), line
    if isinstance(ours, np.ndarray | float):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, err_msg=line)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()), line)
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs), (line, ours, theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, line)
    else:
        assert _NUMBER.sub("", repr(ours)) == _NUMBER.sub("", repr(theirs)), line


@pytest.mark.parametrize("group", ["TAKEN", "LEFT"])
def test_results_layouts_warnings_and_errors_are_those_of_the_program_alone(tmp_path, group):
    command = sys.executable, PROGRAMS / "solver_calls.py", group
    subprocess.run([*command, tmp_path / "alone"], check=True)
    result = run(on_opencl(32), *command, tmp_path / "ours")
    ours, alone = (pickle.loads((tmp_path / name).read_bytes()) for name in ("ours", "alone"))
    for line in alone:
        assert_same(ours[line], alone[line], line)
    assert from_python(result) == (len(alone) if group == "TAKEN" else 0)
    assert device_percent(result) == 100 and warnings(result) == []


def test_a_nan_in_cholesky_is_treated_as_by_the_programs_own_lapack():
    script = """if True:
        import numpy as np
        a = np.eye(64) + 1
        a[50, 3] = np.nan
        try:
            print(np.isnan(np.linalg.cholesky(a)).sum())
        except np.linalg.LinAlgError as error:
            print(error)
    """
    alone = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert run_script(on_opencl(64), script).stdout == alone


def test_numpys_and_scipys_own_tests_pass_on_a_device():
    require(importlib.util.find_spec("scipy.linalg.tests"), "SciPy's tests")
    code = "from support import scipy_suite; scipy_suite.run_unchanged()"
    result = run_script(on_opencl(1), code, cwd=ROOT / "tests")
    assert from_python(result) > 100 and device_percent(result) == 100 and warnings(result) == []
    assert LEFT_BY_DEVICES not in [outcome for _, outcome in outcomes(result)]


def test_the_functions_look_the_same_however_they_are_imported():
    script = """
        import importlib, inspect, pickle, pydoc, sys
        from scipy.linalg import *
        from numpy.linalg import slogdet
        import numpy as np

        for package, names in ("numpy", "solve cholesky det"), ("scipy", "solve inv lu_factor"):
            module = importlib.import_module(f"{package}.linalg")
            print(type(module.__loader__), type(module.__spec__.loader))
            for function in map(vars(module).get, names.split()):
                assert pickle.loads(pickle.dumps(function)) is function
                print(type(function), inspect.signature(function), pickle.dumps(function))
                print(pydoc.render_doc(function), inspect.getsource(function))
        a = np.eye(64) + 1
        slogdet(a), cho_factor(a), np.linalg.matrix_power(a, -1)
    """
    result = run_script(on_opencl(64), script)
    alone = subprocess.check_output([sys.executable, "-c", f"if True:{script}"], text=True)
    assert result.stdout == alone and from_python(result) == 3


@pytest.mark.parametrize("has_its_own", [True, False])
def test_python_starts_as_it_would_alone(tmp_path, has_its_own):
    if has_its_own:
        (tmp_path / "sitecustomize.py").write_text("print('mine', __name__, __file__)")
    script = """if True:
        import sys
        print(sys.path, sorted(sys.modules), sys.modules.get("sitecustomize"))
        import numpy
        numpy.linalg.solve(numpy.eye(9), numpy.ones(9))
        print(sorted(sys.modules))
    """
    command, env = (sys.executable, "-c", script), {"PYTHONPATH": python_path(tmp_path)}
    alone = subprocess.check_output(command, env=os.environ | env, text=True)
    launchers = alone.splitlines(keepends=True)[0] * has_its_own  # `caldgemm run` is a Python too
    assert run([], *command, env=env).stdout == launchers + alone
    assert alone.startswith("mine") == has_its_own


def test_a_sitecustomize_may_import_numpy_or_fail(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import numpy\nimport not_installed")
    script = "import numpy as np; np.linalg.inv(np.eye(64))"
    result = run_script(on_opencl(64), script, env={"PYTHONPATH": python_path(tmp_path)})
    assert "No module named 'not_installed'" in result.stderr and from_python(result) == 1


def test_a_python_that_has_lost_the_shim_is_left_alone():
    script = "import numpy as np; print(np.linalg.det(np.eye(64)))"
    result = run(on_opencl(64), "env", "-u", "LD_PRELOAD", sys.executable, "-c", script)
    assert (result.stdout, result.stderr) == ("1.0\n", "")


def test_no_array_outlives_its_call():
    script = """
        import gc, weakref, numpy as np
        from support import eventually

        gc.disable()
        a = np.eye(64) + 1
        np.linalg.det(a.copy())  # the engine's start leaves some garbage
        references = [*map(weakref.ref, (a, np.linalg.inv(a), np.linalg.cholesky(a)))]
        del a
        eventually(lambda: all(one() is None for one in references), seconds=10)
    """
    assert from_python(run_script(on_opencl(64), script, cwd=ROOT / "tests")) == 3


@pytest.mark.parametrize("call", ["cholesky(a)", "lu_factor(a)"])
def test_no_array_outlives_a_call_that_is_refused_for_a_nan(call):
    script = f"""
        import gc, weakref, numpy as np, scipy.linalg as sl
        from support import eventually

        gc.disable()
        a = np.eye(64) + 1
        sl.det(a.copy())  # the engine's start leaves some garbage
        a[50, 3], reference = np.nan, weakref.ref(a)
        try:
            sl.{call}
        except ValueError as error:
            print(error)
        del a
        eventually(lambda: reference() is None, seconds=10)
    """
    result = run_script(on_opencl(64), script, cwd=ROOT / "tests")
    assert "infs or NaNs" in result.stdout and from_python(result) == 1


def test_cholesky_goes_on_when_no_thread_can_start():
    script = """
        import threading, numpy as np, pytest, scipy.linalg as sl

        def refuse(thread):
            raise RuntimeError("can't start new thread")

        a = 4 * np.eye(64) + np.tri(64, k=-1)
        expected, _ = sl.cho_factor(a)
        threading.Thread.start = refuse
        assert (sl.cho_factor(a)[0] == expected).all()
        a[50, 3] = np.inf
        pytest.raises(ValueError, sl.cho_factor, a)
    """
    result = run_script(on_opencl(64), script)
    assert from_python(result) == 2 and warnings(result) == []


def test_the_programs_function_takes_over_from_a_failed_device():
    """Even one that fails as it writes, since the arguments are never overwritten."""
    script = """
        import numpy as np, scipy.linalg
        from caldgemm import DeviceError
        from caldgemm.execution.transfers import Transfers

        def fail(*arguments):
            raise DeviceError("the device fell over")

        Transfers.download_and_merge = fail
        assert (scipy.linalg.cholesky(4 * np.eye(64)) == 2 * np.eye(64)).all()
    """
    result = run_script(on_opencl(64), script)
    assert from_python(result) == 0 and "the device fell over" in warnings(result)[0]


def test_a_tuple_of_matrices_is_a_stack_and_a_symmetric_inverse_stays_symmetric():
    script = """
        import inspect, numpy as np, scipy.linalg as sl
        from numpy.testing.overrides import allows_array_function_override
        g = np.random.default_rng(0).standard_normal((64, 64))
        assert np.linalg.inv((g, g)).shape == (2, 64, 64)
        assert sl.issymmetric(inverse := sl.inv(g + g.T))
        assert np.allclose(inverse @ (g + g.T), np.eye(64))
        assert inspect.getfullargspec(sl.det).args[0] == "a"
        assert allows_array_function_override(np.linalg.solve)
    """
    result = run_script(on_opencl(64), script)
    assert from_python(result) == 1 and warnings(result) == []
