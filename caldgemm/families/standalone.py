"""A standalone product runs a kernel without the scheduler, on operands that stay on the device."""

import time
from typing import Any, cast

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, Matrix, round_up, runs_along_rows
from caldgemm.interfaces.device import Device, Event, Events, Link
from caldgemm.interfaces.emulation import AnyKernel, EmulatingKernel
from caldgemm.interfaces.kernel import Kernel, Panel, Plugin, Product, RawPanel, Side


def open_alone(device: Device, plugin: Plugin) -> tuple[Link, Kernel]:
    """Build with default settings, in a context that holds this device alone."""
    target = device.target()
    return device.link(target), device.build(plugin, target)


class _Resident:
    """These are a product's operands and result on a device."""

    def __init__(self, link: Link, kernel: AnyKernel, a: Matrix, b: Matrix) -> None:
        self.link, self._kernel = link, kernel
        self._shape = a.shape[0], b.shape[1]
        self.flops = 2 * a.shape[0] * a.shape[1] * b.shape[1]
        self._raw_a, self.a = self._place("a", a, kernel.facts.row_multiple)
        self._raw_b, self.b = self._place("b", b.T, kernel.facts.column_multiple)
        self.c = link.allocate(self.a.extent * self.b.extent * DOUBLE_BYTES)

    def pack(self, wait_for: Events = ()) -> Events:
        return [
            self.link.pack(self._kernel, "a", self._raw_a, self.a, wait_for),
            self.link.pack(self._kernel, "b", self._raw_b, self.b, wait_for),
        ]

    def result(self) -> Matrix:
        c = np.empty(self._shape)
        self.link.wait([self.link.download(c, self.c, 0, self.b.extent)])
        return c

    def _place(self, side: Side, operand: Matrix, multiple: int) -> tuple[RawPanel, Panel]:
        extent, depth = operand.shape
        depth_contiguous = runs_along_rows(operand)
        dense = np.ascontiguousarray(operand if depth_contiguous else operand.T, np.float64)
        raw = RawPanel(self.link.allocate(dense.nbytes), extent, depth, depth_contiguous)
        self.link.wait([self.link.upload(dense, raw.buffer, 0, dense.shape[1])])
        padded = round_up(extent, multiple), round_up(depth, self._kernel.facts.depth_multiple)
        return raw, Panel(self.link.allocate_panel(self._kernel, side, *padded), *padded)


class StandaloneProduct(_Resident):
    """This is a native kernel's product of float64 matrices in either storage order."""

    def run(self, repeats: int = 1, beta: float = 0.0) -> float:
        """Multiply, and return the seconds for each product, packing included."""
        start = time.perf_counter()
        kernel, product = cast(Kernel, self._kernel), Product(self.a, self.b, self.c, 1.0, beta)
        last: Events = ()
        try:
            for _ in range(repeats):
                last = [self.link.multiply(kernel, 0, product, self.pack(last))]
            self.link.wait(last)
        finally:
            self.link.drain()
        return (time.perf_counter() - start) / repeats


class StandaloneStep(_Resident):
    """This is one step of an emulating kernel. It starts out packed and certified."""

    _kernel: EmulatingKernel

    def __init__(self, link: Link, kernel: EmulatingKernel, a: Matrix, b: Matrix) -> None:
        super().__init__(link, kernel, a, b)
        element_bytes = kernel.residues.element_bytes(self.a.depth)
        self.scratch = link.allocate(self.a.extent * self.b.extent * element_bytes)
        link.commit([self.scratch])
        self.certify()

    def certify(self) -> None:
        """Pack both panels, and wait for their certificate."""
        packs = self.pack()
        self.certificate: Any = self.link.certify(self._kernel, self.a, self.b)
        self.link.wait([*packs, self.certificate.event])

    def multiply(self, alpha: float = 1.0, beta: float = 0.0) -> Event:
        product = Product(self.a, self.b, self.c, alpha, beta)
        return self.link.multiply_certified(self._kernel, product, self.certificate, self.scratch)

    def result(self, alpha: float = 1.0, beta: float = 0.0, c: Matrix | float = np.nan) -> Matrix:
        """Run the step, and return alpha * a * b + beta * c."""
        tile = np.zeros((self.a.extent, self.b.extent))
        tile[: self._shape[0], : self._shape[1]] = c
        self.link.wait([self.link.upload(tile, self.c, 0, self.b.extent)])
        self.link.wait([self.multiply(alpha, beta)])
        return super().result()

    def time_stages(self, repeats: int) -> tuple[float, float]:
        """Return the seconds to pack both panels and certify, and those to multiply."""
        try:
            start = time.perf_counter()
            self.certify()
            self.link.wait([self.multiply()])  # the first step may also make the residues
            middle = time.perf_counter()
            self.link.wait([self.multiply() for _ in range(repeats)])
            multiplying = (time.perf_counter() - middle) / repeats
        finally:
            self.link.drain()
        return middle - start - multiplying, multiplying
