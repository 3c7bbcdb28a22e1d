"""A PoCL device that passes for a fast GPU, whose set-up the tests can hold back."""

import threading
from dataclasses import replace

from caldgemm.backends.selection import select
from caldgemm.engine import adaptive_planner, calibration, device_set
from caldgemm.families import ozaki
from caldgemm.planning import blas_pieces, planner
from caldgemm.planning.facts import DeviceRates, EmulationRates, HostRates
from support import cards, eventually, require_device

_PIECE_FLOPS = 10**5


def install(monkeypatch, cache):
    """Make it the default, for products of any size. The drivers start once the result is set."""
    (cpu,) = select(require_device("cpu:0"))
    gpu, gate = replace(cpu, type="gpu", platform="pocl"), threading.Event()
    variants = ozaki.candidates(cpu)

    def chosen_devices(config):
        assert gate.wait(60)
        return [gpu]

    cards.forget_the_process(monkeypatch)
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(cache))
    monkeypatch.delenv("CALDGEMM_BACKEND", raising=False)
    monkeypatch.setattr("caldgemm.backends.opencl.devices._devices", [gpu])
    monkeypatch.setattr(device_set, "chosen_devices", chosen_devices)
    monkeypatch.setattr(ozaki, "candidates", lambda device: variants)
    monkeypatch.setattr(adaptive_planner, "FLOP_FLOOR", 0)
    monkeypatch.setattr(adaptive_planner, "_SHORT_CALL_SECONDS", 0)
    monkeypatch.setattr(planner, "_blas_alone_wins", lambda *_: False)
    monkeypatch.setattr(blas_pieces, "_THINNEST_EDGE", 16)
    monkeypatch.setattr(blas_pieces, "PIECE_FLOPS_PER_THREAD", _PIECE_FLOPS)
    measure(monkeypatch, native=1e13, emulated=1e9)
    return gate


def measure(monkeypatch, native, emulated, blas=1e10):
    rates = {
        "device": DeviceRates(native, 1e12, 1e12, 2e12),
        "emulation": EmulationRates(emulated, 1.0, 1e13),
        "host": HostRates(blas, 1e12, 1e12),
    }
    for kind, found in rates.items():
        monkeypatch.setattr(calibration, f"measure_{kind}", lambda *_, found=found: found)


def settle(engine):
    """Wait for the set-up that goes on in the background."""
    eventually(lambda: not engine._resources.scheduler.set_up.is_running)
