"""A Python kernel, as the released docs/plugins.md shows it."""

import numpy as np
import pyopencl as cl

from caldgemm.plugins import KernelFacts, PlainPanels, build_program

SOURCE = """
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

__kernel void dots(__global double* c, __global const double* a, __global const double* b,
                   int depth, double alpha, double beta) {
  const size_t column = get_global_id(0), row = get_global_id(1);
  double sum = 0.0;
  for (size_t p = 0; p < depth; p++) sum += a[row * depth + p] * b[column * depth + p];
  c += row * get_global_size(0) + column;
  *c = alpha * sum + (beta == 0.0 ? 0.0 : beta * *c);
}
"""


class Dots(PlainPanels):
    facts = KernelFacts(name="dots", row_multiple=8, column_multiple=8, work_group=(8, 8))

    def __init__(self, target):
        super().__init__(target, transpose_b=True)
        self.dots = cl.Kernel(build_program(target, SOURCE), "dots")
        self.dots.set_scalar_arg_dtypes([None, None, None, np.int32, np.float64, np.float64])

    def multiply(self, queue, product, wait_for):
        buffers = product.c, product.a.memory, product.b.memory
        scalars = product.depth, product.alpha, product.beta
        size = product.columns, product.rows
        return self.dots(queue, size, (8, 8), *buffers, *scalars, wait_for=wait_for)


def build(target):
    return Dots(target)
