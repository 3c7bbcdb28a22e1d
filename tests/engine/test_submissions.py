"""Submitted products run in the background, in order."""

import threading
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from support import integers, opencl_engine, operands
from support.faults import Saboteur

from caldgemm import CaldgemmError, CaldgemmWarning
from caldgemm.engine.engine import device_states_of
from caldgemm.engine.scheduler import Scheduler
from caldgemm.execution.watch import Watch, watching


@contextmanager
def held_at_its_end(engine, *arguments, **options):
    """Submit a product of one tile, which cannot end within the block."""
    written, gate = threading.Event(), threading.Event()
    with watching(Watch(progress=lambda flops: (written.set(), gate.wait()))):
        future = engine.submit(*arguments, **options)
    try:
        assert written.wait(60)
        yield future
    finally:
        gate.set()


@pytest.mark.parametrize(
    "names", ["cbx", "acx", "abc", "xxa", "xxb"], ids=lambda names: f"{names[2]} = {names[:2]}"
)
def test_a_product_starts_when_the_last_one_has_ended(monkeypatch, device, names):
    arrays = {name: integers(32, 32, seed) for seed, name in enumerate("abcx")}
    expected = {name: array.copy() for name, array in arrays.items()}
    for left, right, result in ("abc", names):
        expected[result] += expected[left] @ expected[right]
    history, compute = [], Scheduler.compute

    def recorded(*arguments):
        history.append(("start", threading.get_ident()))
        compute(*arguments)
        history.append(("end", threading.get_ident()))

    def update(left, right, result):
        return 1.0, arrays[left], arrays[right], 1.0, arrays[result]

    monkeypatch.setattr(Scheduler, "compute", recorded)
    with opencl_engine(device, tile=32) as engine:
        with held_at_its_end(engine, *update(*"abc"), overwrite_c=True):
            engine.submit(*update(*names), overwrite_c=True)
    np.testing.assert_equal(arrays, expected)
    assert history == [(moment, history[0][1]) for moment in ("start", "end")] * 2


@pytest.mark.parametrize("whole", [False, True])
def test_a_kept_block_waits_for_the_products_that_write_its_array(whole):
    (a, b, c), gate = operands(32, 32, 32), threading.Event()
    with opencl_engine(tile=32) as engine:
        with watching(Watch(progress=lambda flops: gate.wait())):
            engine.submit(1.0, a, b, 0.0, c[:], overwrite_c=True)
        reader = engine.submit(1.0, c, b)
        writer = engine.submit(1.0, a, a, 0.0, c if whole else c[:], overwrite_c=True)
        threading.Timer(0.1, gate.set).start()
        with engine.kept(c):
            np.testing.assert_array_equal(engine.submit(1.0, c, b).result(), a @ a @ b)
    np.testing.assert_array_equal(reader.result(), a @ b @ b)
    np.testing.assert_array_equal(writer.result(), a @ a)


def test_a_callback_cannot_keep_what_a_later_product_writes():
    (a, b, c), errors = operands(32, 32, 32), []

    def keep(future):
        with pytest.raises(CaldgemmError) as raised, engine.kept(c):
            pass
        errors.append(str(raised.value))

    with opencl_engine(tile=32) as engine:
        with held_at_its_end(engine, 1.0, a, b) as first:
            first.add_done_callback(keep)
            second = engine.submit(1.0, a, b, 0.0, c, overwrite_c=True)
        np.testing.assert_array_equal(second.result(), a @ b)
    assert errors == ["a callback cannot keep an array that a later product writes"]


def test_submitted_products_share_one_set_of_buffers():
    a, b, _ = operands(32, 32, 32)
    with opencl_engine(tile=32) as engine:
        with held_at_its_end(engine, 1.0, a, b):
            second = engine.submit(2.0, a, b)
        np.testing.assert_array_equal(second.result(), 2 * a @ b)
    assert second.report.allocations == 0


def test_products_of_many_sizes_stay_within_the_budget_together():
    budget, rng = 600_000, np.random.default_rng(0)
    cases = [operands(*rng.integers(1, 150, 3)) for _ in range(30)]
    with opencl_engine(device_memory=budget) as engine:
        (state,), held = device_states_of(engine), []
        with watching(Watch(progress=lambda flops: held.append(state.held_bytes))):
            futures = [engine.submit(2.0, a, b, -1.0, c) for a, b, c in cases]
        for future, (a, b, c) in zip(futures, cases, strict=True):
            np.testing.assert_array_equal(future.result(), 2 * a @ b - c)
    assert 0 < max(held) <= budget


@pytest.mark.parametrize("position", range(0, 36, 3))
def test_a_fault_in_one_of_them_spoils_none(monkeypatch, position):
    saboteur = Saboteur(monkeypatch, ("allocate", "upload", "pack", "multiply", "download"))
    a, b, c = operands(32, 16, 16)
    with opencl_engine(use_blas=None, tile=16, gpu_c=True) as engine, warnings.catch_warnings():
        warnings.simplefilter("ignore", CaldgemmWarning)
        saboteur.arm(position)
        futures = [engine.submit(alpha, a, b, 3.0, c) for alpha in range(1, 5)]
        for alpha, future in enumerate(futures, 1):
            np.testing.assert_array_equal(future.result(), alpha * a @ b + 3 * c)
    assert saboteur.failed
