// A tiled DGEMM kernel and a transposition kernel for the interface in caldgemm_plugin.h.
//
// The layout is transposeA: A(r, p) is at p * rows + r and B(p, c) at p * columns + c, so
// neighbouring work-items read neighbouring doubles of both.
//
// Parameters, from example_kernel.c
//   GROUP  a work-group is GROUP x GROUP work-items
//   ITEM   a work-item keeps ITEM x ITEM sums in registers, GROUP apart each way
//   STEP   steps of k that are held in local memory at once; a multiple of GROUP
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

#define BLOCK (GROUP * ITEM)  // the edge of a work-group's part of C
#define FOR_ITEM(i) _Pragma("unroll") for (int i = 0; i < ITEM; i++)

__kernel __attribute__((reqd_work_group_size(GROUP, GROUP, 1))) void dgemm(
    __global double* restrict c, __global const double* restrict a,
    __global const double* restrict b, int columns, int rows, int depth, double alpha, double beta,
    int pitch, ulong offset) {
  __local double a_block[STEP][BLOCK], b_block[STEP][BLOCK];
  const int x = get_local_id(0), y = get_local_id(1);
  const int left = get_group_id(0) * BLOCK, top = get_group_id(1) * BLOCK;
  double sums[ITEM][ITEM];
  FOR_ITEM(i) FOR_ITEM(j) sums[i][j] = 0.0;

  for (int first = 0; first < depth; first += STEP) {
#pragma unroll
    for (int pass = 0; pass < STEP; pass += GROUP) {
      const size_t p = first + pass + y;
      FOR_ITEM(i) {
        a_block[pass + y][x + i * GROUP] = a[p * rows + top + x + i * GROUP];
        b_block[pass + y][x + i * GROUP] = b[p * columns + left + x + i * GROUP];
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
    for (int p = 0; p < STEP; p++) {
      FOR_ITEM(i) FOR_ITEM(j) sums[i][j] += a_block[p][y + i * GROUP] * b_block[p][x + j * GROUP];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  FOR_ITEM(i) FOR_ITEM(j) {
    __global double* element = c + offset + (size_t)(top + y + i * GROUP) * pitch + left + x + j * GROUP;
    *element = alpha * sums[i][j] + (beta == 0.0 ? 0.0 : beta * *element);
  }
}

// The interface fixes the launch: groups of 16 x 16, each for a square of 64 x 64 doubles. A group
// turns its square in local memory, a quarter at a time, so that reads and writes both coalesce.
// `transpose` is 0 only for image operands, which this plugin does not use.
__kernel __attribute__((reqd_work_group_size(16, 16, 1))) void transposition(
    __global const double* restrict source, __global double* restrict target, int width, int height,
    int transpose) {
  __local double patch[32][33];  // the odd pitch spreads a column over the banks
  const int x = get_local_id(0), y = get_local_id(1);

  for (int quarter = 0; quarter < 4; quarter++) {
    const size_t left = get_group_id(0) * 64 + quarter % 2 * 32;
    const size_t top = get_group_id(1) * 64 + quarter / 2 * 32;
#pragma unroll
    for (int part = 0; part < 4; part++) {
      const int i = y + part / 2 * 16, j = x + part % 2 * 16;
      patch[i][j] = source[(top + i) * width + left + j];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
    for (int part = 0; part < 4; part++) {
      const int i = y + part / 2 * 16, j = x + part % 2 * 16;
      target[(left + i) * height + top + j] = patch[j][i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
