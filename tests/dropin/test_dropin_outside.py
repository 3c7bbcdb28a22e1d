"""Netlib's tests of BLAS and LAPACK, and HPL, under `caldgemm run`. All exit 0 on wrong results."""

import re
import shutil
from pathlib import Path

import pytest
from support import require
from support.dropin import (
    BLAS,
    LAPACK,
    counts,
    device_percent,
    netlib_file,
    on_opencl,
    run,
    warnings,
)

HPCC_EXAMPLE = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
ON_THIS_MACHINE = (
    "--allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader "
    "--mca oob_tcp_if_include lo"
)


def with_values(text, values):
    """Replace what comes before each label in an input file."""
    for label, value in values.items():
        text, found = re.subn(rf"(?m)^[\d ]+ ({label})$", rf"{value} \1", text)
        assert found == 1
    return text


def passes_on_a_device(result, routine, working_calls):
    """Every call with arithmetic was offloaded. The others are empty, or test the error exits."""
    [(offloaded, calls)] = counts(result, routine)
    assert offloaded == working_calls < calls
    assert device_percent(result, None if routine == "dgemm" else routine) > 0


def blas_input(name, sizes):
    """Return the stock input with these sizes, and with only the routines that the shim takes."""
    text = netlib_file(name).read_text()
    text = re.sub(rf"(?im)^((?:cblas_)?(?!{'|'.join(BLAS)})[dz]\w+ +)T", r"\1F", text)
    return with_values(text, {"NUMBER OF VALUES OF N": len(sizes.split()), "VALUES OF N": sizes})


def blas_calls(precision, sizes, alphas=3):
    """Count the shapes times the options times the values of alpha, and any three of beta."""
    calls = {
        "dgemm": sizes**3 * 9 * alphas * 3,
        "zgemm": sizes**3 * 9 * alphas * 3,
        "dsyrk": sizes**2 * 6 * alphas * 3,
        "dtrsm": sizes**2 * 24 * alphas,
    }
    return {routine: count for routine, count in calls.items() if routine[0] == precision}


@pytest.mark.parametrize("precision", "dz")
def test_netlib_level_3(tmp_path, precision):
    program, text = netlib_file(f"xblat3{precision}"), blas_input(f"{precision}blat3.in", "0 2 9")
    result = run(on_opencl(0), program, input=text, cwd=tmp_path)
    summary = (tmp_path / f"{precision}blat3.out").read_text()
    for routine, calls in blas_calls(precision, 3).items():
        assert f"{routine.upper()}  PASSED THE TESTS OF ERROR-EXITS" in summary
        assert f"{routine.upper()}  PASSED THE COMPUTATIONAL TESTS ({calls:6} CALLS)" in summary
        passes_on_a_device(result, routine, blas_calls(precision, 2, alphas=2)[routine])


@pytest.mark.parametrize("precision", "dz")
def test_netlib_cblas(tmp_path, precision):
    program, text = netlib_file(f"x{precision}cblat3"), blas_input(f"{precision}in3", "1 9")
    reference_blas = {"LD_LIBRARY_PATH": str(program.parent)}
    result = run(on_opencl(0), program, input=text, cwd=tmp_path, env=reference_blas)
    for routine, calls in blas_calls(precision, 2, alphas=2).items():
        assert result.stdout.count(f"cblas_{routine}  PASSED") == 3
        passes_on_a_device(result, routine, 2 * calls)  # in both orders


def lapack_tests(options, folder, rows, columns, right_sides=2, block=3):
    """Run the paths DGE, DPO and DTR at these sizes, and check that all of their tests pass."""
    program = netlib_file("xlintstd", "lapack")
    sizes = [line for values in (rows, columns) for line in (str(len(values.split())), values)]
    # After M and N come NRHS, NB with NX, and RANK, then the threshold and three switches.
    lines = ["Title", *sizes, 1, right_sides, 1, block, 0, 1, 50, 30.0, "T", "T", "T"]
    text = "\n".join(map(str, [*lines, "DGE   11", "DPO    9", "DTR   18", ""]))
    reference = {"LD_LIBRARY_PATH": f"{program.parent}:{netlib_file('libblas.so.3').parent}"}
    result = run(options, program, input=text, cwd=folder, env=reference)
    for group in ("DGE routines", "DGE drivers", "DPO routines", "DPO drivers", "DTR routines"):
        assert f"{group} passed the tests of the error exits" in result.stdout
        assert re.search(rf"All tests for {group} +passed the threshold", result.stdout)
    assert "error messages" not in result.stdout and warnings(result) == []
    return result


# The program takes orders up to 132 and 16 right-hand sides. Above 128, every solver recurses.
@pytest.mark.parametrize(
    ("rows", "columns", "right_sides", "block"), [("5 9", "7", 2, 3), ("131", "131", 16, 20)]
)
def test_lapacks_tests_on_a_device(tmp_path, rows, columns, right_sides, block):
    # Iterative refinement makes thousands of solves with one right-hand side, which would be slow.
    result = lapack_tests(on_opencl(right_sides), tmp_path, rows, columns, right_sides, block)
    for routine in (*LAPACK, "dtrsm"):
        assert counts(result, routine)[0][0] > 5 and device_percent(result, routine) > 50, routine
    # Those stay on LAPACK, whose own calls of dtrsm come to the shim in turn.
    assert counts(result, "dtrsm")[0][1] > 1000


def test_lapacks_tests_of_empty_matrices_and_scalars(tmp_path):
    result = lapack_tests(on_opencl(0), tmp_path, rows="0 1", columns="0 1")
    for routine in LAPACK:
        [(offloaded, calls)] = counts(result, routine)
        assert 0 < offloaded < calls, routine


@pytest.mark.parametrize("edge", [1, 2])
def test_hpl(tmp_path, edge):
    require(shutil.which("hpcc") and HPCC_EXAMPLE.exists(), "HPL", "hpcc")
    mpirun = require(shutil.which("mpirun.openmpi"), "Open MPI", "openmpi-bin")
    problem = {"Ns": 200, "NBs": 32, "Ps": edge, "Qs": edge}
    (tmp_path / "hpccinf.txt").write_text(with_values(HPCC_EXAMPLE.read_text(), problem))
    ranks = edge * edge
    command = mpirun, *ON_THIS_MACHINE.split(), "-np", ranks, "hpcc"
    result = run(on_opencl(32), *command, cwd=tmp_path)
    output = (tmp_path / "hpccoutf.txt").read_text()
    assert "Success=1" in output
    assert re.search(r"\|\|Ax-b\|\|.* PASSED", output)
    assert warnings(result) == []
    # HPCC's own DGEMM benchmark makes at most two calls on a rank; the rest are HPL's.
    assert [offloaded > 2 for offloaded, _ in counts(result)] == [True] * ranks
    assert [offloaded > 0 for offloaded, _ in counts(result, "dtrsm")] == [True] * ranks
