"""Netlib's tests and HPL under `caldgemm run`. They exit 0 even on wrong results."""

import re
import shutil
from pathlib import Path

import pytest
from support import require
from support.dropin import counts, netlib_file, on_opencl, run, warnings

HPCC_EXAMPLE = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
ON_THIS_MACHINE = (
    "--allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader "
    "--mca oob_tcp_if_include lo"
)


def dgemm_alone(input_name):
    return re.sub(
        r"(?im)^((?:cblas_)?d(?:sy|tr)\w+ +)T", r"\1F", netlib_file(input_name).read_text()
    )


def with_values(text, values):
    """Replace what comes before each label in an input file."""
    for label, value in values.items():
        text, found = re.subn(rf"(?m)^[\d ]+ ({label})$", rf"{value} \1", text)
        assert found == 1
    return text


def test_netlib_level_3(tmp_path):
    result = run(on_opencl(0), netlib_file("xblat3d"), input=dgemm_alone("dblat3.in"), cwd=tmp_path)
    summary = (tmp_path / "dblat3.out").read_text()
    assert "DGEMM  PASSED THE TESTS OF ERROR-EXITS" in summary
    assert "DGEMM  PASSED THE COMPUTATIONAL TESTS ( 17496 CALLS)" in summary
    [(offloaded, calls)] = counts(result)
    assert offloaded == 17496 < calls


def test_netlib_cblas(tmp_path):
    program = netlib_file("xdcblat3")
    sizes = {"NUMBER OF VALUES OF N": 2, "VALUES OF N": "2 9"}
    text = with_values(dgemm_alone("din3"), sizes)
    reference_blas = {"LD_LIBRARY_PATH": str(program.parent)}
    result = run(on_opencl(0), program, input=text, cwd=tmp_path, env=reference_blas)
    assert result.stdout.count("cblas_dgemm  PASSED") == 3
    [(offloaded, calls)] = counts(result)
    # Two orders, eight shapes, and nine pairs each of transposes and of scalars.
    assert offloaded == 2 * 8 * 9 * 9 < calls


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
