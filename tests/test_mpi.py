"""pdgemm on real ranks. The cases are in the mpi_*_cases modules, which run on every rank."""

import ctypes.util

import pytest
from mpi_support import launcher, missing, run_cases
from support import require_device, run_python


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 2)], ids=str)
def test_products_and_errors(shape):
    finished = run_cases(shape, "mpi_product_cases", "mpi_error_cases")
    assert {"case_scatter_and_gather", "case_failures_in_the_middle"} <= set(finished)


def test_ranks_divide_a_node():
    require_device("cpu:0,1")
    assert "case_four_ranks_share_two_devices" in run_cases((2, 2), "mpi_device_cases")


def test_scalapack_agrees():
    flavour = "mpich" if launcher(1)[0].endswith("hydra") else "openmpi"
    if not ctypes.util.find_library(f"scalapack-{flavour}"):
        missing(f"libscalapack-{flavour} is not installed")
    assert run_cases((2, 2), "mpi_scalapack_cases") == ["case_scalapack_agrees"]


def test_without_mpi4py_the_import_says_what_to_install():
    child = run_python("import sys; sys.modules['mpi4py'] = None; import caldgemm.mpi", check=False)
    assert "pip install 'caldgemm[mpi]'" in child.stderr.splitlines()[-1]
