"""A solver's device fails, its caller interrupts it, or its process forks."""

import itertools
import threading
import time
import warnings

import numpy as np
import pytest
import scipy.linalg
from support import opencl_engine, require_device, run_python
from support.faults import Saboteur, interrupted_after_a_tile
from support.solvers import definite, random

from caldgemm import (
    CaldgemmError,
    CaldgemmWarning,
    ConfigError,
    DeviceError,
    PartialResultError,
    linalg,
)
from caldgemm.engine.scheduler import Scheduler
from caldgemm.routines import lapack
from caldgemm.routines.call import run
from caldgemm.routines.lu import getrf

N = 130


def factored(module, name, a, **options):
    result = getattr(module, name)(a, **options)
    return result[0] if name == "lu_factor" else result


@pytest.mark.parametrize("name", ["lu_factor", "cholesky"])
@pytest.mark.parametrize("may_use_blas", [True, False])
def test_a_failed_command_leaves_the_right_factors_or_an_error(monkeypatch, name, may_use_blas):
    saboteur, outcomes = Saboteur(monkeypatch), set()
    expected = factored(scipy.linalg, name, definite(N))
    settings = {"use_blas": None, "gpu_ratio": 1.0} if may_use_blas else {}
    for position, overwrite in zip(range(0, 60, 5), itertools.cycle([False, True])):
        a = np.asfortranarray(definite(N))
        with opencl_engine(**settings) as engine, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            saboteur.arm(position)
            try:
                found = factored(linalg, name, a, overwrite_a=overwrite, engine=engine)
            except PartialResultError as error:
                assert error.damaged == ((slice(0, N), slice(0, N)),)
                assert "a is partly overwritten" in str(error)
                assert overwrite
                outcomes.add("lost")
            except DeviceError:
                np.testing.assert_array_equal(a, definite(N))
                outcomes.add("refused")
            else:
                np.testing.assert_allclose(found, expected, atol=1e-12)
                assert [one.category for one in caught] == [CaldgemmWarning] * bool(saboteur.failed)
                outcomes.add("made good" if saboteur.failed else "undisturbed")
    assert ({"made good"} if may_use_blas else {"lost", "refused"}) <= outcomes


def test_a_recovered_update_lets_the_routine_go_on(monkeypatch):
    def fail(*arguments):
        raise DeviceError("injected")

    def recover(error, problem):
        problem.c[:] -= problem.a @ problem.b

    a = np.asfortranarray(random(N, N))
    monkeypatch.setattr(Scheduler, "compute", fail)
    with opencl_engine() as engine:
        run(engine, lambda call: getrf(call, a), recover)
    np.testing.assert_allclose(a, scipy.linalg.lu_factor(random(N, N))[0], atol=1e-10)


def test_bad_settings_and_a_closed_engine_are_refused_before_any_write():
    a = definite(N)
    with opencl_engine(device_memory=8) as engine, pytest.raises(ConfigError):
        linalg.cholesky(a, overwrite_a=True, engine=engine)
    with pytest.raises(CaldgemmError, match="closed"):
        linalg.cholesky(a, overwrite_a=True, engine=engine)
    np.testing.assert_array_equal(a, definite(N))


def test_the_next_panel_runs_beside_the_update_and_ctrl_c_waits_for_it(monkeypatch):
    real_getrf, real_compute = lapack.getrf, Scheduler.compute
    products, has_begun, panels = itertools.count(), threading.Event(), []

    def slow_getrf(block):
        if panels:
            has_begun.set()
            time.sleep(0.3)
        panels.append(real_getrf(block))
        return panels[-1]

    def interrupted_compute(*arguments):
        if next(products) == 1:
            assert has_begun.wait(30)
            raise KeyboardInterrupt
        real_compute(*arguments)

    monkeypatch.setattr(lapack, "getrf", slow_getrf)
    monkeypatch.setattr(Scheduler, "compute", interrupted_compute)
    with opencl_engine() as engine:
        with pytest.raises(KeyboardInterrupt):
            linalg.lu_factor(random(N, N), engine=engine)
        assert len(panels) == 2
        assert engine.last_report is None
    assert not [thread for thread in threading.enumerate() if thread.name == "caldgemm-panel"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_signal_handlers_error_says_whether_a_is_lost(overwrite):
    a, error = definite(N), TimeoutError()
    with opencl_engine(tile=16) as engine:
        with pytest.raises(Exception) as caught, interrupted_after_a_tile(error):
            linalg.cholesky(a, overwrite_a=overwrite, engine=engine)
        assert (caught.value.__cause__ if overwrite else caught.value) is error
        assert isinstance(caught.value, PartialResultError) == overwrite
        factor = linalg.cholesky(definite(N), engine=engine)
    np.testing.assert_allclose(factor.T @ factor, definite(N), atol=1e-12)


def test_a_panel_runs_on_the_calling_thread_if_no_other_can_start(monkeypatch):
    def start(thread, real_start=threading.Thread.start):
        if thread.name == "caldgemm-panel":
            raise RuntimeError("can't start new thread")
        real_start(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    with opencl_engine() as engine:
        found = linalg.cholesky(definite(N), engine=engine)
    np.testing.assert_allclose(found, scipy.linalg.cholesky(definite(N)), atol=1e-12)


def test_fork_and_exit_while_another_thread_factors():
    require_device("cpu:0")
    run_python(
        """
        import os, threading, warnings
        from support import *
        from support.solvers import random
        from caldgemm import linalg
        warnings.simplefilter("ignore")

        engine, a = opencl_engine(), random(600, 600)
        def is_right():
            return np.allclose(linalg.solve(a, a[:, 0], engine=engine), np.eye(600)[0])

        def solve():
            while is_right():
                pass
            os._exit(1)

        assert is_right()
        threading.Thread(target=solve, daemon=True).start()
        for _ in range(5):
            if not (child := os.fork()):
                os._exit(int(not is_right()))
            assert os.waitpid(child, 0)[1] == 0
        """,
        timeout=90,
    )
