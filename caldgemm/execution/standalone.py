"""A standalone product runs a kernel without the scheduler, on operands that stay on the device."""

import time
from functools import partial
from typing import cast

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, Matrix, round_up, runs_along_rows
from caldgemm.interfaces.device import Device, Events, Link
from caldgemm.interfaces.emulation import AnyKernel, EmulatingKernel
from caldgemm.interfaces.kernel import Kernel, Panel, Plugin, Product, RawPanel, Side


def open_alone(device: Device, plugin: Plugin) -> tuple[Link, Kernel]:
    """Build with default settings, in a context that holds this device alone."""
    target = device.target()
    return device.link(target), device.build(plugin, target)


class StandaloneProduct:
    def __init__(self, link: Link, kernel: AnyKernel, a: Matrix, b: Matrix) -> None:
        """Upload `a` and `b`, which are float64 matrices in either storage order."""
        self._link, self._kernel, facts = link, kernel, kernel.facts
        self._shape = a.shape[0], b.shape[1]
        self.flops = 2 * a.shape[0] * a.shape[1] * b.shape[1]
        self._operands: dict[Side, tuple[RawPanel, Panel]] = {
            "a": self._place("a", a, facts.row_multiple),
            "b": self._place("b", b.T, facts.column_multiple),
        }
        self._a, self._b = (panel for _, panel in self._operands.values())
        self._c = link.allocate(self._a.extent * self._b.extent * DOUBLE_BYTES)

    def run(self, repeats: int = 1, beta: float = 0.0) -> float:
        """Multiply, and return the seconds for each product, packing included."""
        start = time.perf_counter()
        link, kernel = self._link, cast(Kernel, self._kernel)
        product, operands = Product(self._a, self._b, self._c, 1.0, beta), self._operands.items()
        last: Events = ()
        try:
            for _ in range(repeats):
                packs = [link.pack(kernel, side, *panels, last) for side, panels in operands]
                last = [link.multiply(kernel, 0, product, packs)]
            link.wait(last)
        finally:
            link.drain()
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
        kernel = self._kernel
        padded = round_up(extent, multiple), round_up(depth, kernel.facts.depth_multiple)
        return raw, Panel(self._link.allocate_panel(kernel, side, *padded), *padded)


class StandaloneEmulation(StandaloneProduct):
    """This is one step of an emulating kernel, whose packing can be timed apart."""

    def time_stages(self, scratch_element_bytes: int, repeats: int) -> tuple[float, float]:
        """Return the seconds to pack both panels and certify, and those to multiply."""
        link, kernel = self._link, cast(EmulatingKernel, self._kernel)
        product = Product(self._a, self._b, self._c, 1.0, 0.0)
        scratch = link.allocate(product.rows * product.columns * scratch_element_bytes)
        link.commit([scratch])
        try:
            start = time.perf_counter()
            packs = [link.pack(kernel, side, *panels) for side, panels in self._operands.items()]
            certificate = link.certify(kernel, self._a, self._b)
            link.wait([*packs, certificate.event])
            multiply = partial(link.multiply_certified, kernel, product, certificate, scratch)
            link.wait([multiply()])  # the first step also makes the residues
            middle = time.perf_counter()
            link.wait([multiply() for _ in range(repeats)])
            multiplying = (time.perf_counter() - middle) / repeats
        finally:
            link.drain()
        return middle - start - multiplying, multiplying
