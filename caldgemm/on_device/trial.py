"""A product in one step, with nothing else on the device, by which a kernel is timed or checked."""

import time
from typing import Any

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, Matrix, round_up, runs_along_rows
from caldgemm.interfaces.device import Device, Event, Link
from caldgemm.interfaces.emulation import AnyKernel
from caldgemm.interfaces.kernel import Kernel, Plugin
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.on_device.blas import DeviceBlas
from caldgemm.on_device.multiplier import Buffers


def open_alone(device: Device, plugin: Plugin) -> tuple[Link, Kernel]:
    """Build with default settings, in a context that holds this device alone."""
    target = device.target()
    return device.link(target), device.build(plugin, target)


class TrialProduct:
    """a b on any kernel. It has run once when it is made, so that it is warm and certified."""

    def __init__(self, link: Link, kernel: AnyKernel, a: Matrix, b: Matrix) -> None:
        (m, k), n, facts = a.shape, b.shape[1], kernel.facts
        rows, columns = round_up(m, facts.row_multiple), round_up(n, facts.column_multiple)
        depth, residues = round_up(k, facts.depth_multiple), getattr(kernel, "residues", None)
        scratch_bytes = [rows * columns * residues.element_bytes(depth)] if residues else []
        buffers: Buffers = {
            "a": [link.allocate_panel(kernel, "a", rows, depth)],
            "b": [link.allocate_panel(kernel, "b", columns, depth)],
            "scratch": list(map(link.allocate, scratch_bytes)),
        }
        link.commit(buffers["scratch"])
        self._link, self._blas = link, DeviceBlas(link, kernel, buffers)
        self._operands = self._upload(a), self._upload(b)
        self._c = self._blas.multiplier.sums(link.allocate(rows * columns * DOUBLE_BYTES), (m, n))
        self.run()

    @property
    def certificate(self) -> Any:
        return self.step.certificate

    def run(self, repeats: int = 1) -> float:
        """Pack, certify and multiply, and return the seconds for each product."""
        start = time.perf_counter()
        try:
            for _ in range(repeats):
                self._blas.forget_panels()
                self.step = self._blas.accumulate(1.0, *self._operands, 0.0, self._c)
            self._link.wait(self.step.events)
        finally:
            self._link.drain()
        return (time.perf_counter() - start) / repeats

    def run_packed(self, repeats: int = 1) -> float:
        """Launch the last step again as it is, and return the seconds for each launch."""
        start = time.perf_counter()
        try:
            self._link.wait([self._launch_packed() for _ in range(repeats)])
        finally:
            self._link.drain()
        return (time.perf_counter() - start) / repeats

    def result(self, alpha: float = 1.0, beta: float = 0.0, c: Matrix | float = np.nan) -> Matrix:
        """Return alpha a b + beta c."""
        result = np.full(self._c.shape, c, np.float64)
        self._link.wait([self._link.upload(result, self._c)])
        self.step.alpha, self.step.beta = alpha, beta
        self.run_packed()
        self._link.wait([self._link.download(result, self._c)])
        return result

    def _launch_packed(self) -> Event:
        self._blas.multiplier.unlaunched.append(self.step)
        self._blas.multiplier.launch()
        return self.step.events.pop()

    def _upload(self, matrix: Matrix) -> DeviceMatrix:
        along_rows = runs_along_rows(matrix)
        dense = np.ascontiguousarray(matrix if along_rows else matrix.T, np.float64)
        stored = DeviceMatrix.in_rows(self._link.allocate(dense.nbytes), dense.shape)
        self._link.wait([self._blas.upload(dense, stored)])
        return stored if along_rows else stored.T
