"""The places where another library's arrays can lie, each with an engine that reaches it."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pytest

from caldgemm.arrays import array_at
from caldgemm.libraries import library_of
from support import cuda_engine, opencl_engine, require_device, require_module

PLACES = ["stand-in", "torch", "cupy"]


@dataclass
class Place:
    xp: ModuleType
    put: object  # makes an array here
    engine: object  # makes an engine that takes every call that it can

    def get(self, array):
        """Assert that an array lies here, and return NumPy's copy."""
        own = self.put(np.ones(1))
        assert type(array) is type(own) and array.device == own.device
        return library_of(own).to_numpy(array).copy()


def place_named(name, monkeypatch):
    if name == "stand-in":
        return _stand_in(monkeypatch)
    require_device("nvidia:gpu:0", "cuda")
    xp = pytest.importorskip(name)
    if name == "cupy":
        return Place(xp, xp.array, cuda_engine)
    return Place(xp, lambda array: xp.tensor(np.asarray(array), device="cuda"), cuda_engine)


def _stand_in(monkeypatch):
    """Have CPU tensors pass for a card's, and PoCL, which works on their memory, for that card."""
    torch = require_module("torch")
    require_device("cpu:0")
    import pyopencl as cl

    from caldgemm.backends.opencl.devices import OpenCLDevice
    from caldgemm.libraries import torch_tensors

    def borrow(device, address, size_bytes):
        memory = array_at(address, np.uint8, shape=(size_bytes,))
        return cl.Buffer(device.target().context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

    adapter = torch_tensors.Adapter(torch.device("cpu"))
    adapter.is_host, adapter.card, adapter.synchronize = False, 0, lambda: None
    monkeypatch.setattr(torch_tensors, "_at", lambda device: adapter)
    monkeypatch.setattr(OpenCLDevice, "card", 0)
    monkeypatch.setattr(OpenCLDevice, "borrow", borrow)
    return Place(torch, lambda array: torch.tensor(np.asarray(array)), opencl_engine)


def was_ours(engine):
    """Say whether a device did all of the last call, with nothing on the link."""
    report = engine.last_report
    return bool(
        report and all(one.backend for one in report.workers) and not report.bytes_to_device
    )
