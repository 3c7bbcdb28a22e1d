"""An interactive session keeps its last exception, and an idle one collects no garbage."""

import gc
import weakref
from itertools import product

import pytest
from support import eventually, integers, opencl_engine
from support.faults import COMMANDS, Saboteur, interrupting, wrap_command
from support.solvers import definite

from caldgemm import DeviceError, linalg
from caldgemm.engine.engine import device_states_of
from caldgemm.execution.transfers import Transfers

A, DEFINITE = integers(72, 24), definite(72)
CALLS = {
    "direct": ({"gpu_c": True}, lambda engine: engine.matmul(A, A.T)),
    "staged": ({"gpu_c": False}, lambda engine: engine.matmul(A, A.T)),
    "emulated": ({"gpu_c": False, "emulation": True}, lambda engine: engine.matmul(A, A.T)),
    "short": ({"tile": None}, lambda engine: engine.matmul(A, A.T.copy())),
    "submitted": ({"tile": None}, lambda engine: engine.submit(1.0, A, A.T.copy()).result()),
    "lu": ({}, lambda engine: linalg.lu_factor(DEFINITE, engine=engine)),
    "solve": ({}, lambda engine: linalg.solve(DEFINITE, A, engine=engine)),
}
# The commands that each can come from.
ERRORS = {KeyboardInterrupt: COMMANDS, DeviceError: COMMANDS}
ERRORS[RuntimeError] = "pack", "multiply", "launch"
CASES = list(product(CALLS, ERRORS))
CASES.remove(("submitted", KeyboardInterrupt))  # which reaches only the caller's wait


class Witness:
    """An attribute of a buffer, since OpenCL's take no weak reference."""


@pytest.fixture
def live_buffers(monkeypatch):
    live = weakref.WeakSet()

    def witnessed(allocate):
        def allocating(*arguments):
            buffer = allocate(*arguments)
            buffer.witness = Witness()
            live.add(buffer.witness)
            return buffer

        return allocating

    for name in ("allocate", "allocate_panel"):
        wrap_command(monkeypatch, name, witnessed)
    gc.disable()
    yield live
    gc.enable()


def free_all(engine, live_buffers):
    (state,) = device_states_of(engine)
    state.feeder.call(state.free_buffers)
    eventually(lambda: not live_buffers, seconds=20)


@pytest.mark.parametrize(("name", "error"), CASES)
def test_no_buffer_outlasts_an_error_at_any_command(monkeypatch, live_buffers, device, name, error):
    (settings, call), saboteur, kept = CALLS[name], Saboteur(monkeypatch, ERRORS[error], error), []
    with opencl_engine(device, **{"tile": 48} | settings) as engine:
        call(engine)
        while not kept or saboteur.failed:
            free_all(engine, live_buffers)
            with interrupting(error) as interrupt:
                saboteur.arm(len(kept), interrupt if error is KeyboardInterrupt else None)
                try:
                    kept.append(call(engine))
                except error as raised:
                    kept.append(raised)
    assert all(isinstance(one, error) for one in kept[:-1]) and len(kept) > 1


def test_nor_does_one_whose_staging_ctrl_c_has_cancelled(monkeypatch, live_buffers, device):
    stage_up = Transfers._stage_up

    def once_cancelled(transfers, *arguments):
        interrupt()
        eventually(transfers._cancelled)
        try:
            stage_up(transfers, *arguments)
        finally:
            del arguments

    with opencl_engine(device, tile=32, gpu_c=False) as engine:
        engine.matmul(A, A.T)
        monkeypatch.setattr(Transfers, "_stage_up", once_cancelled)
        with interrupting(KeyboardInterrupt) as interrupt, pytest.raises(KeyboardInterrupt):
            engine.matmul(A, A.T)
        free_all(engine, live_buffers)
