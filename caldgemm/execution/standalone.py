"""One product whose operands stay on the device: a kernel on its own, without the scheduler."""

import time

import numpy as np
import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES, Matrix, round_up, runs_along_rows
from caldgemm.backends.opencl.devices import Device, context_for
from caldgemm.backends.opencl.link import Link
from caldgemm.interfaces.kernel import Panel, Plugin, Product, RawPanel, Side, Target


def link_to(device: Device, plugin: Plugin) -> Link:
    """With default settings, and in a context that holds this device alone."""
    target = Target(context=context_for(device, [device], exclude_cpu=True), device=device.handle)
    return Link(target, plugin.build(target))


class StandaloneProduct:
    def __init__(self, link: Link, a: Matrix, b: Matrix) -> None:
        """`a` and `b` are float64 matrices in either storage order."""
        self._link = link
        facts = link.kernel.facts
        self._shape = a.shape[0], b.shape[1]
        self.flops = 2 * a.shape[0] * a.shape[1] * b.shape[1]
        self._operands: dict[Side, tuple[RawPanel, Panel]] = {
            "a": self._place("a", a, facts.row_multiple),
            "b": self._place("b", b.T, facts.column_multiple),
        }
        self._a, self._b = (panel for _, panel in self._operands.values())
        self._c = link.allocate(self._a.extent * self._b.extent * DOUBLE_BYTES)

    def run(self, repeats: int = 1, beta: float = 0.0) -> float:
        """Seconds for each product, packing included."""
        start = time.perf_counter()
        last: list[cl.Event] = []
        try:
            for _ in range(repeats):
                packs = [
                    self._link.pack(side, *both, last) for side, both in self._operands.items()
                ]
                last = [
                    self._link.multiply(0, Product(self._a, self._b, self._c, 1.0, beta), packs)
                ]
            self._link.wait(last)
        finally:
            self._link.drain()
        return (time.perf_counter() - start) / repeats

    def result(self) -> Matrix:
        c = np.empty(self._shape)
        self._link.wait([self._link.download(c, self._c, 0, self._b.extent)])
        return c

    def _place(self, side: Side, operand: Matrix, multiple: int) -> tuple[RawPanel, Panel]:
        extent, depth = operand.shape
        depth_contiguous = runs_along_rows(operand)
        dense = np.ascontiguousarray(operand if depth_contiguous else operand.T, np.float64)
        raw = RawPanel(self._link.allocate(dense.nbytes), extent, depth, depth_contiguous)
        self._link.wait([self._link.upload(dense, raw.buffer, 0, dense.shape[1])])
        kernel = self._link.kernel
        padded = round_up(extent, multiple), round_up(depth, kernel.facts.depth_multiple)
        return raw, Panel(kernel.allocate_panel(side, *padded), *padded)
