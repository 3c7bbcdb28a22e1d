"""What `caldgemm run --stats` says was missed, and why."""

import re
import subprocess
import sys

import pytest
from support import ROOT, require_device
from support.dropin import (
    FROM_PYTHON,
    NO_GAIN,
    ROW,
    TOO_SMALL,
    counts,
    netlib_file,
    on_opencl,
    outcomes,
    run,
    run_script,
)

NOT_OURS = "on the CPU: caldgemm does not offload this routine"
HANDED_BACK = "tried or weighed, and then handed back to NumPy or SciPy"


def flops(result, routine):
    """Those that were offloaded, and the others."""
    line = re.search(rf"{routine} calls \((\S+) flops .* the others (\S+) flops", result.stderr)
    return float(line[1]), float(line[2])


def assert_times_add_up(result):
    [whole] = map(float, re.findall(r"the ([\d.]+) s of process", result.stderr))
    rows = re.findall(r"([\d.]+)% +([\d.]+) s  ", result.stderr)
    shares, seconds = ([float(one) for one in column] for column in zip(*rows, strict=True))
    assert sum(seconds) == pytest.approx(whole, abs=0.001 * len(rows))
    assert sum(shares) == pytest.approx(100, abs=0.1 * len(rows))
    assert seconds[:-1] == sorted(seconds[:-1], reverse=True)


def test_heavy_routines_that_are_not_offloaded_are_timed_and_still_right():
    script = """
        import numpy as np, scipy.linalg as sl
        from functools import partial

        same = partial(np.testing.assert_allclose, atol=1e-4)
        a = np.random.default_rng(0).random((300, 300))
        u, s, v = np.linalg.svd(a)
        same(u * s @ v, a)
        same(np.matmul(*np.linalg.qr(a)), a)
        same(a @ np.linalg.lstsq(a, s, rcond=None)[0], s)
        same(sl.eigh(a + a.T + 0j)[0], np.linalg.eigvalsh(a + a.T))
        same(a.astype("f") @ u.astype("f"), a @ u)
        same(sl.blas.sgemm(2.0, a, u, 3.0, v), 2 * a @ u + 3 * v)
    """
    result = run_script([], script)
    watched = {routine for routine, outcome in outcomes(result) if outcome == NOT_OURS}
    assert watched >= {"dgesdd", "dgeqrf", "dorgqr", "dgelsd", "zheevr", "dsyevd", "sgemm"}
    assert outcomes(result)["sgemm", NOT_OURS] == 2 and outcomes(result)["dgemm", TOO_SMALL] >= 4
    assert [float(row[1]) > 0 for row in ROW.findall(result.stderr) if row[3] == "dgesdd"] == [True]
    assert_times_add_up(result)


def test_a_call_inside_another_is_timed_once():
    """Netlib's dgeqrf calls dgemm and dtrmm through the dynamic linker."""
    library = netlib_file("liblapack.so.3", "lapack")
    script = f"""
        import ctypes, random
        from ctypes import byref, c_double, c_int

        ctypes.CDLL("{netlib_file("libblas.so.3")}", ctypes.RTLD_GLOBAL)
        ctypes.CDLL("{library}", ctypes.RTLD_GLOBAL)
        n, size = byref(c_int(600)), 600 * 600
        a, tau, work = ((c_double * size)() for _ in range(3))
        a[:] = [random.random() for _ in range(size)]
        for _ in range(5):
            ctypes.CDLL(None).dgeqrf_(n, n, a, n, tau, work, byref(c_int(size)), byref(c_int()))
    """
    result = run_script([], script)
    assert outcomes(result)["dgeqrf", NOT_OURS] == 5 < outcomes(result)["dgemm", TOO_SMALL]
    assert_times_add_up(result)


def test_only_work_that_was_done_counts():
    script = """
        import numpy as np, scipy.linalg as sl
        a = np.eye(100) + 1
        a[29, 29] = 0.5
        assert sl.lapack.dpotrf(a)[1] == sl.lapack.dpotrf(a[:50, :50])[1] == 30
        assert np.allclose(a @ sl.solve(a, np.ones(100)), 1)
    """
    result = run_script(on_opencl(64), script)
    assert counts(result, "dpotrf") == [(1, 2)]
    assert flops(result, "dpotrf") == (30**3 / 3, 30**3 / 3)
    assert outcomes(result)["dgesv", FROM_PYTHON] == 1


def test_a_call_that_comes_back_to_blas_is_not_offloaded():
    script = """
        import numpy as np
        for n in 8, 64, 64:
            assert (np.ones((n, n)) @ np.ones((n, n)) == n).all()
        assert np.linalg.det(np.eye(64)) == 1
    """
    result = run_script(["--min-size", 64, "--devices", require_device("cpu:0")], script)
    expected = {("dgemm", TOO_SMALL): 1, ("dgemm", NO_GAIN): 2, ("dgetrf", NO_GAIN): 1}
    assert outcomes(result) == expected | {("dgetrf", HANDED_BACK): 1}
    assert counts(result) == [(0, 3)] and "devices did" not in result.stderr


POOL = """
import multiprocessing, sys
import numpy as np

def corner(_):
    return (np.ones((64, 64)) @ np.ones((64, 64)))[-1, -1]

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        assert pool.map(corner, range(6)) == [64] * 6
        if sys.argv[2] == "joined":
            pool.close(), pool.join()
"""


@pytest.mark.parametrize(
    ("method", "end"),
    [("fork", "joined"), ("spawn", "joined"), ("spawn", "killed"), ("forkserver", "killed")],
)
def test_each_call_of_a_pools_workers_is_reported_once(tmp_path, method, end):
    (program := tmp_path / "pool.py").write_text(POOL)
    result = run(
        on_opencl(64), "sh", "-c", '"$@"; true', "sh", sys.executable, program, method, end
    )
    assert outcomes(result) == {("dgemm", "offloaded"): 6}


def test_a_failed_attempt_adds_its_time_and_not_its_flops():
    script = """
        import contextlib, numpy as np, scipy.linalg as sl
        a = np.eye(200) + 1
        a[2, 2] = 0.1
        sl.solve(a, np.ones(200))
        with contextlib.suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(a)
    """
    result = run_script(on_opencl(64), script)
    assert 2 / 3 < flops(result, "dgesv")[0] / 200**3 < 0.9
    assert outcomes(result)["dpotrf", HANDED_BACK] == 1 and counts(result, "dpotrf") == [(1, 1)]


def test_without_statistics_the_routines_that_are_only_timed_do_not_exist():
    script = "import ctypes; assert not hasattr(ctypes.CDLL(None), 'sgemm_')"
    command = "-m", "caldgemm", "run", "--", sys.executable, "-c", script
    subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
