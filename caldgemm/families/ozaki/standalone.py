"""These steps run on an emulating kernel directly, without the engine."""

import numpy as np
import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES, Matrix, round_up, runs_along_rows
from caldgemm.families.ozaki.kernel import SCRATCH_ELEMENT_BYTES, OzakiKernel
from caldgemm.interfaces.kernel import Panel, Product, RawPanel, Side


def upload(context: cl.Context, rows: Matrix) -> RawPanel:
    """Upload A or the transpose of B, in either storage order."""
    depth_contiguous = runs_along_rows(rows)
    dense = np.ascontiguousarray(rows if depth_contiguous else rows.T, np.float64)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=dense)
    return RawPanel(buffer, rows.shape[0], rows.shape[1], depth_contiguous)


def packed(kernel: OzakiKernel, queue: cl.CommandQueue, side: Side, raw: RawPanel) -> Panel:
    facts = kernel.facts
    multiple = facts.row_multiple if side == "a" else facts.column_multiple
    size = round_up(raw.extent, multiple), round_up(raw.depth, facts.depth_multiple)
    panel = Panel(kernel.allocate_panel(side, *size), *size)
    kernel.pack(queue, side, raw, panel, []).wait()
    return panel


class StandaloneStep:
    """This is one step whose operands stay on the device, packed and certified."""

    def __init__(self, kernel: OzakiKernel, queue: cl.CommandQueue, a: Matrix, b: Matrix) -> None:
        self._kernel, self._queue, self._shape = kernel, queue, (a.shape[0], b.shape[1])
        context = queue.context
        self.a = packed(kernel, queue, "a", upload(context, a))
        self.b = packed(kernel, queue, "b", upload(context, b.T))
        self.certificate = kernel.certify(queue, self.a, self.b, [])
        self.c, self.scratch = (
            cl.Buffer(context, cl.mem_flags.READ_WRITE, self.a.extent * self.b.extent * size)
            for size in (DOUBLE_BYTES, SCRATCH_ELEMENT_BYTES)
        )

    def result(self, alpha: float = 1.0, beta: float = 0.0, c: Matrix | float = np.nan) -> Matrix:
        """Run the step, and return alpha * a * b + beta * c."""
        tile = np.zeros((self.a.extent, self.b.extent))
        window = tile[: self._shape[0], : self._shape[1]]
        window[...] = c
        cl.enqueue_copy(self._queue, self.c, tile)
        product = Product(self.a, self.b, self.c, alpha, beta)
        self._kernel.multiply_certified(self._queue, product, self.certificate, self.scratch, [])
        cl.enqueue_copy(self._queue, tile, self.c)
        return window
