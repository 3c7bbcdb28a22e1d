"""`dgemm_bench --mpi`, and the example in the docs."""

import json
import re

from support import ROOT, run_python
from support.mpi import run_ranks


def bench(flags, prelude=""):
    arguments = ["--mpi", "--devices", "none", *flags.split()]
    return f"{prelude}\nimport caldgemm.cli\nraise SystemExit(caldgemm.cli.bench_main({arguments}))"


def test_four_ranks_print_one_verified_result():
    child = run_ranks(4, bench("-m 90 -n 70 -w 2100 --grid 4x1 --block 8 -R 3 --json"))
    result = json.loads(child.stdout)
    assert result["verified"] is True
    assert (result["grid"], result["block"], result["depth"]) == ([4, 1], 8, 1050)
    assert result["flops"] == 2 * 90 * 70 * 2100
    assert [worker["name"] for worker in result["workers"]] == [
        f"rank {rank}: CPU BLAS" for rank in range(4)
    ]
    assert result["seconds"] == sorted(result["run_seconds"])[1]


def test_one_wrong_element_on_one_rank_fails_the_run():
    spoil = """
import caldgemm.mpi
def spoilt(*arguments, right=caldgemm.mpi.pdgemm, **options):
    c = right(*arguments, **options)
    c.local[-1, -1] += 1e-9 * c.grid.coordinates[1]
caldgemm.mpi.pdgemm = spoilt"""
    child = run_ranks(2, bench("-m 40 -n 40 -w 40", spoil), check=False)
    assert child.returncode == 1
    assert child.stdout.count("Verification") == child.stdout.count("Verification FAILED") == 1


def test_a_grid_that_does_not_fit_is_refused_once():
    child = run_ranks(2, bench("--grid 2x2"), check=False)
    assert child.returncode == 1
    assert child.stderr.count("a 2x2 grid needs 4 ranks, not 2") == 1
    assert "Traceback" not in child.stderr


def test_a_problem_beyond_memory_is_refused():
    child = run_ranks(1, bench("-m 50000000 -n 50000000"), check=False)
    assert child.returncode == 1
    assert "of host memory" in child.stderr


def test_another_librarys_launcher_is_noticed():
    claim = "import mpi4py.MPI, os; os.environ['OMPI_COMM_WORLD_LOCAL_SIZE'] = '4'\n"
    claim += "os.environ['OMPI_COMM_WORLD_LOCAL_RANK'] = '0'"
    child = run_ranks(1, bench("", claim), check=False)
    assert child.returncode == 1
    assert "started 4 ranks here, but MPI sees 1" in child.stderr


def test_without_mpi4py_it_says_what_to_install():
    child = run_python(bench("", "import sys; sys.modules['mpi4py'] = None"), check=False)
    assert child.returncode == 1
    assert child.stderr.startswith("dgemm_bench: ")
    assert "pip install 'caldgemm[mpi]'" in child.stderr


def test_the_docs_example():
    page = (ROOT / "docs/mpi.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert run_ranks(2, example, env={"CALDGEMM_DEVICES": "none"}).stdout == "True\n"
