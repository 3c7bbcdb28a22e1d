"""The shortest kind of plugin: an OpenCL source, and what it needs of the engine."""

from caldgemm.plugins import SourcePlugin

SOURCE = """
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

__kernel void multiply(__global double* c, __global const double* a, __global const double* b,
                       int rows, int columns, int depth, double alpha, double beta) {
  const size_t column = get_global_id(0), row = get_global_id(1);
  double sum = 0.0;
  for (size_t p = 0; p < depth; p++) sum += a[row * depth + p] * b[p * columns + column];
  c[row * columns + column] = alpha * sum + beta * c[row * columns + column];
}
"""

plugin = SourcePlugin(name="python example", source=SOURCE, work_group=(16, 8))
