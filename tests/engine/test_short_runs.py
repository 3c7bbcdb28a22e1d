"""A small product with beta 0 goes through a device on the calling thread."""

import signal
import threading
from collections import Counter
from itertools import count, product

import numpy as np
import pytest
from support import ROOT, integers, opencl_engine, operands
from support.bench import on_pocl
from support.faults import Saboteur, wrap_command

from caldgemm import DeviceError, PartialResultError
from caldgemm.execution import short_worker
from caldgemm.execution.watch import Watch, watching


@pytest.fixture
def callers(monkeypatch):
    """The thread of each short run."""
    threads, run = [], short_worker.ShortWorker.run

    def spy(*arguments):
        threads.append(threading.current_thread())
        return run(*arguments)

    monkeypatch.setattr(short_worker.ShortWorker, "run", spy)
    return threads


def strided(matrix):
    """The same values, in memory that has to be staged."""
    return np.repeat(matrix, 2, axis=1)[:, ::2]


def test_every_storage_gives_the_product_and_the_planned_traffic(monkeypatch, callers, device):
    monkeypatch.setattr(short_worker, "_PIECE_ELEMENTS", 5000)
    a, b, c = operands(301, 203, 105)
    forms = np.ascontiguousarray, np.asfortranarray, strided
    cases = list(product((*forms, np.float32), forms, forms))
    with opencl_engine(device) as engine:
        for (of_a, of_b, of_c), alpha in product(cases, (2.0, -3.0)):
            out = of_c(c * np.nan)
            engine.dgemm(alpha, of_a(a), of_b(b), 0.0, out, overwrite_c=True)
            np.testing.assert_array_equal(out, alpha * a @ b)
            report = engine.last_report
            assert (report.bytes_to_device, report.bytes_from_device) == (
                a.nbytes + b.nbytes,
                c.nbytes,
            )
    assert callers == [threading.current_thread()] * 2 * len(cases)


def test_slices_of_k_add_up(callers):
    a, b, _ = operands(70, 90, 2500)
    with opencl_engine() as engine:
        assert engine.plan(70, 90, 2500).tiling.slices > 1
        np.testing.assert_array_equal(engine.matmul(a, b), a @ b)
    assert callers


def test_the_remembered_plan_serves_no_other_kind_of_product(callers):
    a, c = integers(64, 64), integers(64, 64, 1)
    with opencl_engine() as engine:
        engine.dgemm(1.0, a, a.T, 0.0, c)
        np.testing.assert_array_equal(engine.dgemm(1.0, a, a.T, 2.0, c), a @ a.T + 2 * c)
        engine.dgemm(1.0, a, a.T, 0.0, c)
        assert len(callers) == 2
        np.testing.assert_array_equal(engine.dsyrk(1.0, a), np.triu(a @ a.T))
    assert len(callers) == 2


@pytest.mark.parametrize("setting", [{"tile": 64}, {"overlap": False}, {"simple_queuing": False}])
def test_a_setting_of_the_pipeline_gets_the_pipeline(callers, setting):
    with opencl_engine(**setting) as engine:
        engine.matmul(integers(64, 64), integers(64, 64, 1))
    assert not callers


@pytest.mark.parametrize(
    "setting",
    [
        {"gpu_c": False},
        {"overlap": True},
        {"plugin": ROOT / "thirdparty_plugins/python_example.py"},
    ],
)
def test_other_settings_and_submitting_leave_it_short(callers, setting):
    a, b, _ = operands(64, 64, 64)
    with opencl_engine(**setting) as engine:
        np.testing.assert_array_equal(engine.submit(1.0, a, b).result(), engine.matmul(a, b))
    assert len(callers) == 2


def test_a_watch_gets_its_progress_and_its_timeline(callers, device):
    (a, b, c), finished = operands(300, 200, 100), []
    with opencl_engine(device, gpu_c=False) as engine:
        with watching(Watch(timed=True, progress=finished.append)) as watch:
            engine.matmul(a, b)
    amounts = Counter()
    for span in watch.spans:
        amounts[span.stage] += span.amount
    assert callers and sum(finished) == amounts["multiply"] == 2 * c.size * 100
    assert amounts["stage"] == amounts["upload"] == amounts["pack"] == a.nbytes + b.nbytes
    assert amounts["download"] == amounts["merge"] == c.nbytes


def test_the_driver_times_the_executor_that_the_library_uses(callers):
    assert "Passed!" in on_pocl("-m 64 -n 64 -w 64 --beta 0 -e").out and callers


@pytest.mark.parametrize("gpu_c", [True, False], ids=["direct", "staged"])
def test_ctrl_c_at_any_command_is_raised_once_the_device_has_stopped(monkeypatch, callers, gpu_c):
    (a, b, _), commands = operands(400, 40, 600), []

    def noting(name):
        return lambda command: lambda *given: commands.append(name) or command(*given)

    for name in ("download", "drain"):
        wrap_command(monkeypatch, name, noting(name))
    saboteur = Saboteur(monkeypatch, error=KeyboardInterrupt)
    with opencl_engine(gpu_c=gpu_c) as engine:
        for position in count():
            np.testing.assert_array_equal(engine.matmul(a, b), a @ b)
            saboteur.arm(position)
            try:
                engine.matmul(a, b)
            except KeyboardInterrupt:
                assert commands[-1] == "drain"
            else:
                break
    assert not saboteur.failed and len(callers) == 2 * (position + 1)


@pytest.mark.parametrize("gpu_c", [True, False], ids=["direct", "staged"])
def test_after_any_fault_the_error_names_all_that_is_left(monkeypatch, callers, gpu_c):
    saboteur, (a, b, c), errors = Saboteur(monkeypatch), operands(400, 40, 600), set()
    with opencl_engine(gpu_c=gpu_c) as engine:
        for position in count():
            engine.matmul(a, b)
            saboteur.arm(position)
            out = c.copy()
            try:
                engine.matmul(a, b, out)
            except DeviceError as error:
                errors.add(type(error))
                for rows, columns in getattr(error, "untouched", [(slice(None),) * 2]):
                    out[rows, columns] = a[rows] @ b[:, columns]
            np.testing.assert_array_equal(out, a @ b)
            if not saboteur.failed:
                break
    assert errors == {DeviceError, PartialResultError} and callers


def test_a_signal_handler_may_multiply_in_the_middle(monkeypatch, callers):
    (a, b, _), inner, write = operands(64, 64, 64), [], short_worker.ShortWorker._download

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGUSR2)
        write(*arguments)

    monkeypatch.setattr(short_worker.ShortWorker, "_download", interrupted)
    with opencl_engine() as engine:
        previous = signal.signal(signal.SIGUSR2, lambda *_: inner.append(engine.matmul(b, a)))
        try:
            np.testing.assert_array_equal(engine.matmul(a, b), a @ b)
        finally:
            signal.signal(signal.SIGUSR2, previous)
    np.testing.assert_array_equal(inner, [b @ a])
    assert len(callers) == 1
