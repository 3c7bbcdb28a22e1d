"""`caldgemm linpack`, on PoCL and on LAPACK."""

import io
import json
import signal
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from support import opencl_engine, require_device, run_python

from caldgemm import Config, Engine, __version__
from caldgemm.cli import console, main
from caldgemm.cpu import elementwise
from caldgemm.diagnostics import linpack
from caldgemm.engine.scheduler import Scheduler
from caldgemm.routines.factors import LU
from caldgemm.system import memory


def result_of(capsys, line, status=0):
    assert main(["linpack", "--json", *line.split()]) == status
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("budget", ["", "--device-memory 310000"])
def test_a_device_solves_it_with_nothing_left_to_set_up(capsys, device, budget):
    result = result_of(capsys, f"-n 203 --devices {device} --emulation off {budget}")
    assert (result["version"], result["release"], result["n"]) == (1, __version__, 203)
    assert result["passed"] and 0 < result["residual"] < 1
    flops = 2 / 3 * 203**3 + 3 / 2 * 203**2
    assert result["gflops"] * result["seconds"] * 1e9 == pytest.approx(flops)
    assert len(result["devices"]) == 1 and result["emulated_share"] == 0
    assert result["report"]["allocations"] == 0
    assert (result["report"]["bytes_from_device"] >= 8 * 203**2) == bool(budget)


def test_it_says_how_much_was_emulated(capsys, device):
    result = result_of(capsys, f"-n 160 --devices {device} --emulation on")
    (worker,) = result["report"]["workers"]
    assert result["passed"]
    assert 0 < result["emulated_share"] == worker["emulated_flops"] / worker["flops"] < 1


def test_with_no_device_it_runs_on_lapack_and_says_so(capsys):
    assert main(["linpack", "-n", "100", "--devices", "none", "--device-memory", "1GiB"]) == 0
    out, err = capsys.readouterr()
    assert "the host's LAPACK" in out and "none of the flops" in out and out.endswith("PASSED\n")
    assert "there is no device" in err and "--device-memory has no effect" in err
    assert result_of(capsys, "-n 1 --devices none")["devices"] == []


@pytest.mark.parametrize("error", [1e-8, np.nan])
def test_a_wrong_solution_fails(capsys, monkeypatch, error):
    def solve_wrongly(self, site, b, transposed=False, solve=LU.solve):
        solve(self, site, b, transposed)
        b.target[-1] += error

    monkeypatch.setattr(LU, "solve", solve_wrongly)
    line = f"-n 100 --devices {require_device('cpu:0')}"
    result = result_of(capsys, line, status=1)
    assert not result["passed"]
    assert result["residual"] is None if np.isnan(error) else result["residual"] > 16
    assert main(["linpack", *line.split()]) == 1
    assert capsys.readouterr().out.endswith("FAILED\n")


def test_the_residual_is_hpls_though_the_matrix_was_overwritten(monkeypatch):
    monkeypatch.setattr(elementwise, "_CHUNK_ELEMENTS", 700)  # many chunks, on several threads
    problem = linpack.Linpack(100)
    a, b, x = problem._a.copy("K"), problem._b, problem._x
    assert a.flags.f_contiguous and len(np.unique(np.hstack([a, b]))) == 100 * 101
    assert -0.5 <= a.min() < -0.49 and 0.49 < a.max() < 0.5
    with Engine(Config(devices="none")) as engine:
        problem.solve(engine)
    assert not np.array_equal(problem._a, a)
    x += 1e-6  # so that the residual is more than rounding
    r_norm, a_norm, x_norm, b_norm = (np.linalg.norm(one, np.inf) for one in (a @ x - b, a, x, b))
    assert problem.residual() == pytest.approx(r_norm * 2**53 / (a_norm * x_norm + b_norm) / 100)


def test_the_default_order_is_the_largest_within_each_limit(monkeypatch):
    def plan_at_a_second_a_row(*arguments, plan=Scheduler.plan_solver):
        found = plan(*arguments)
        return replace(found, seconds=found.width)

    monkeypatch.setattr(linpack, "_ORDER_STEP", 8)
    monkeypatch.setattr(memory, "available_bytes", lambda: 10 * 2000**2)
    with opencl_engine(device_memory=8 * 1024**2 * 4 // 3 + 8) as engine:
        assert linpack.default_order(engine) == 1024
        monkeypatch.setattr(Scheduler, "plan_solver", plan_at_a_second_a_row)
        assert linpack.default_order(engine) == 56
    monkeypatch.undo()
    monkeypatch.setattr(memory, "available_bytes", lambda: 10 * 5000**2)
    with Engine(Config(devices="none")) as engine:
        monkeypatch.setattr(linpack, "_lapack_flops_per_second", lambda: 1e12)
        assert linpack.default_order(engine) == 4864
        monkeypatch.setattr(linpack, "_lapack_flops_per_second", lambda: 2 / 3 * 1100**3 / 60)
        assert linpack.default_order(engine) == 1024


def test_without_an_order_it_chooses_one(capsys, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10 * 600**2)
    monkeypatch.setattr(linpack, "_LAPACK_TRIAL_SECONDS", 0.01)
    assert result_of(capsys, "--devices none")["n"] == 512


def test_an_order_past_the_hosts_memory_is_refused_before_any_device_is_sought(capsys):
    assert main(["linpack", "-n", "10000000", "--devices", "gpu:99"]) == 1
    assert capsys.readouterr().err.endswith("lower -n\n")


@pytest.mark.parametrize(
    "line", ["-n 0", "-n 1e3", "--device-memory 0", "--device-memory much", "--devices a:b:c:d"]
)
def test_a_bad_option_is_named(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        main(["linpack", *line.split()])
    assert line.split()[1] in capsys.readouterr().err.splitlines()[-1]


def test_a_terminal_shows_the_finished_share(monkeypatch):
    def solve_and_await_a_line(self, engine, solve=linpack.Linpack.solve):
        seconds, deadline = solve(self, engine), time.monotonic() + 30
        while not any(f"Solving: {share}%" in stderr.getvalue() for share in range(90, 101)):
            assert time.monotonic() < deadline, stderr.getvalue()
            time.sleep(0.01)
        return seconds

    stderr = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(console, "PROGRESS_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(linpack.Linpack, "solve", solve_and_await_a_line)
    assert main(["linpack", "-n", "100", "--devices", require_device("cpu:0")]) == 0
    assert stderr.getvalue().endswith("\r\x1b[K")


@pytest.mark.parametrize(("devices", "status"), [("cpu:0", 130), ("none", -signal.SIGINT)])
def test_ctrl_c_ends_the_solve_with_no_result_and_no_traceback(devices, status):
    require_device("cpu:0")
    code = f"""
        import os, signal, sys
        from caldgemm.cli import main
        from caldgemm.diagnostics.linpack import LU, Linpack

        def interrupted(*arguments, factor=LU.factor):
            os.kill(os.getpid(), signal.SIGINT)
            factor(*arguments)

        def solve(*arguments, solve=Linpack.solve):
            LU.factor = interrupted
            return solve(*arguments)

        Linpack.solve = solve
        sys.exit(main(["linpack", "-n", "200", "--json", "--devices", "{devices}"]))
    """
    child = run_python(code, check=False)
    assert (child.returncode, child.stdout) == (status, "") and "Traceback" not in child.stderr
