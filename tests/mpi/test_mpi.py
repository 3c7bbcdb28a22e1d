"""pdgemm on real ranks. The cases are in the mpi_*_cases modules, which run on every rank."""

import ctypes.util

import pytest
from support import require, require_device
from support.mpi import launcher, run_cases, run_ranks


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 2)], ids=str)
def test_products_and_errors(shape):
    finished = run_cases(shape, "mpi.product_cases", "mpi.error_cases")
    assert {"case_scatter_and_gather", "case_failures_in_the_middle"} <= set(finished)


def test_ranks_divide_a_node():
    require_device("cpu:0,1")
    assert "case_four_ranks_share_two_devices" in run_cases((2, 2), "mpi.device_cases")


def test_two_ranks_share_a_gpu():
    code = f"""
        from mpi.product_cases import Config, Grid, check_product
        with Grid(config=Config(devices="{require_device("gpu:0")}", use_blas=False)) as grid:
            check_product(grid, (700, 500, 900), [[(64, 64)]] * 3, (True, False), depth=256)
            assert grid.last_report.bytes_to_device > 0
    """
    run_ranks(2, code)


def test_scalapack_agrees():
    flavour = "mpich" if launcher(1)[0].endswith("hydra") else "openmpi"
    library = ctypes.util.find_library(f"scalapack-{flavour}")
    require(library, "ScaLAPACK", f"libscalapack-{flavour}-dev")
    assert run_cases((2, 2), "mpi.scalapack_cases") == ["case_scalapack_agrees"]
