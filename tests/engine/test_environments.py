"""The process may lack OpenCL or a writable home, and importing changes nothing."""

import gc
import os

import numpy as np
import pytest
from support import opencl_engine, require_device, run_python

import caldgemm


def test_importing_has_no_side_effect():
    child = run_python("""
        import os, sys, numpy
        state = lambda: (dict(os.environ), len(os.listdir("/proc/self/task")))
        before = state()
        import caldgemm
        assert state() == before
        assert not {"pyopencl", "cuda.bindings", "scipy", "matplotlib", "mpi4py"} & set(sys.modules)
    """)
    assert child.stdout + child.stderr == ""


LARGE_PRODUCT = """
    import numpy as np, caldgemm
    x = caldgemm.empty((1200, 1200))
    x[...] = 1
    with caldgemm.pinned(x), caldgemm.Engine(caldgemm.Config({})) as engine:
        assert (engine.matmul(x, x) == 1200).all()
        print(engine.last_report.workers[0].kind, end="")
"""


def test_without_any_driver_blas_does_the_work_silently():
    child = run_python(LARGE_PRODUCT.format(""), env={"CALDGEMM_DRIVERS": "none"})
    assert (child.stdout, child.stderr) == ("blas", "")


def test_without_pyopencl_blas_does_the_work_silently(tmp_path):
    (tmp_path / "pyopencl.py").write_text("raise ImportError('libOpenCL.so.1 is missing')")
    code = f"\n    import sys; sys.path.insert(0, {str(tmp_path)!r})" + LARGE_PRODUCT.format("")
    child = run_python(code, env={"CALDGEMM_BACKEND": "opencl"})
    assert (child.stdout, child.stderr) == ("blas", "")


def test_an_unwritable_cache_costs_only_time():
    require_device("cpu:0")
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "CALDGEMM_CACHE_DIR"), f"{os.devnull}/home")
    child = run_python(LARGE_PRODUCT.format("devices='cpu:0', use_blas=False"), env=homes)
    assert (child.stdout, child.stderr) == ("opencl", "")


def test_an_empty_array_outlives_every_engine(device):
    array = caldgemm.empty((40, 30), order="F")
    assert (array.dtype, array.flags.f_contiguous, type(array)) == (np.float64, True, np.ndarray)
    with opencl_engine(device) as engine:
        engine.matmul(np.ones((40, 5)), np.ones((5, 30)), array)
    view = array[3:]
    del engine, array
    gc.collect()
    assert (view == 5).all()


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_another_system_is_told_that_it_needs_linux(system):
    child = run_python(f"import sys; sys.platform = {system!r}; import caldgemm", check=False)
    assert child.stderr.splitlines()[-1].startswith("ImportError: caldgemm needs Linux")
