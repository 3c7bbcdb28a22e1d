// A block of an integer product in OpenCL 1.2, for any device. See ozaki_products.cl.
//
// The block is square. A work-group copies one slab of A and one of B at a time to local memory,
// and a work-item keeps the same sums that its lane would hold on a tensor core.
//
// Parameters
//   WARP_ROWS, WARP_COLUMNS   32 work-items in a row take this part of the block

#define GROUP_ITEMS (STRIP / WARP_ROWS * (STRIP / WARP_COLUMNS) * 32)
#define LOCAL_CHUNKS (2 * SLAB)
#define ITEM_ROWS (WARP_ROWS / 8)
#define ITEM_COLUMNS (WARP_COLUMNS / 4)

INLINE void start_pipeline(__local uint4* memory) {}
INLINE int next_job(__global uint* counter, int jobs, __local uint4* memory, uint* steps_done) {
  return jobs;  // every job has a work-group of its own
}

INLINE bool multiply_block(uint* sums, __global const uint4* a, __global const uint4* b, int steps,
                           __local uint4* memory, uint* steps_done) {
  const int item = get_local_id(0), warp = item / 32, lane = item % 32;
  const int top = warp / (STRIP / WARP_COLUMNS) * WARP_ROWS + lane / 4;
  const int left = warp % (STRIP / WARP_COLUMNS) * WARP_COLUMNS + lane % 4 * 2;
  UNROLL for (int i = 0; i < ITEM_ROWS * ITEM_COLUMNS; i++) sums[i] = 0;

  for (int step = 0; step < steps; step++) {
    UNROLL for (int first = 0; first < SLAB; first += GROUP_ITEMS) {
      memory[first + item] = a[step * SLAB + first + item];
      memory[SLAB + first + item] = b[step * SLAB + first + item];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    NO_UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
      uint4 columns[ITEM_COLUMNS];
      UNROLL for (int j = 0; j < ITEM_COLUMNS; j++)
        columns[j] = memory[SLAB + swizzled(left + j / 2 * 8 + j % 2, chunk)];
      UNROLL for (int r = 0; r < ITEM_ROWS; r++) {
        const uint4 x = memory[swizzled(top + r * 8, chunk)];
        UNROLL for (int j = 0; j < ITEM_COLUMNS; j++) {
          const uint4 y = columns[j];
          const int i = r / 2 * 2 * ITEM_COLUMNS + j / 2 * 4 + r % 2 * 2 + j % 2;
          sums[i] = dot4(x.x, y.x, dot4(x.y, y.y, dot4(x.z, y.z, dot4(x.w, y.w, sums[i]))));
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  return true;
}
