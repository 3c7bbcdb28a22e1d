// The integer products of the Ozaki scheme, one for each modulus, reduced to residues.
//
// The planes have the layouts of ozaki_common.cl. A work-group multiplies one block of C at a
// time, with the code of a variant, which comes before this file and defines
//   GROUP_ITEMS, LOCAL_CHUNKS   the size of a work-group and of its local memory, whose first
//                               chunk is free between blocks
//   start_pipeline(memory)      what a group does once, before its first block
//   next_job(counter, jobs, memory, steps_done)
//                               a group's next job, or at least `jobs` if it has no more
//   multiply_block(sums, a, b, steps, memory, steps_done)
//                               the sums of one block, from its strips of A and B; it returns
//                               whether this work-item holds any
// A warp is 32 work-items in a row. It holds its sums by tiles of 16 x 8 in row-major order, four
// sums of each tile in a lane. Sums of bytes stay below 2^31 up to a depth of 33025.
//
// Parameters
//   BLOCK_COLUMNS             a block is STRIP rows by this many columns
//   WARP_ROWS, WARP_COLUMNS   a warp's part of a block; multiples of 16 and 32
//   BAND                      work-groups walk C in bands of this many blocks, to reuse the cache

#define SUMS (WARP_ROWS * WARP_COLUMNS / 32)

// PoCL 5 gives all work-items one id behind a branch that it can prove to be the same for them.
#ifdef POCL_DEVICE_ADDRESS_BITS
#define OPAQUE volatile
#else
#define OPAQUE
#endif

// The corner in C of the block with this number.
INLINE place_t locate_block(int block, int rows, int columns) {
  const int band_blocks = BAND * (columns / BLOCK_COLUMNS), in_band = block % band_blocks;
  const int band_top = block / band_blocks * BAND, band_height = min(BAND, rows / STRIP - band_top);
  const place_t corner = {(band_top + in_band % band_height) * STRIP,
                          in_band / band_height * BLOCK_COLUMNS};
  return corner;
}

// The corner in C of the tile that holds this work-item's i-th sum.
INLINE place_t locate_tile(place_t block, int i) {
  const int warp = get_local_id(0) / 32, across = BLOCK_COLUMNS / WARP_COLUMNS;
  const place_t corner = {
      block.row + warp / across * WARP_ROWS + i / (WARP_COLUMNS / 2) * 16,
      block.column + warp % across * WARP_COLUMNS + i % (WARP_COLUMNS / 2) / 4 * 8};
  return corner;
}

// A job is one block of one plane. `counter` is 0 before and after. A block is left out if every
// column - row in it is above `diagonal`.
RESERVE_LOCAL_CHUNKS(products, LOCAL_CHUNKS)
KERNEL(GROUP_ITEMS) products(__global uint4* restrict c, __global const uint4* restrict a,
                             __global const uint4* restrict b, int rows, int columns, int depth,
                             int diagonal, int moduli, int planes_per_modulus,
                             __global uint* counter) {
  LOCAL_CHUNK_ARRAY(memory, LOCAL_CHUNKS);
  const int blocks = rows / STRIP * (columns / BLOCK_COLUMNS);
  const int jobs = moduli * planes_per_modulus * blocks;
  uint steps_done = 0;
  start_pipeline(memory);
  for (int job = get_group_id(0); job < jobs; job = next_job(counter, jobs, memory, &steps_done)) {
    const int plane = job / blocks, l = plane / planes_per_modulus;
    const place_t block = locate_block(job % blocks, rows, columns);
    __global const uint4* a_strip = a + ((size_t)plane * rows + block.row) * (depth / 16);
    __global const uint4* b_strip = b + ((size_t)plane * columns + block.column) * (depth / 16);
    uint sums[SUMS];
    OPAQUE const bool is_wanted = block.column - (block.row + STRIP - 1) <= diagonal;
    if (is_wanted && multiply_block(sums, a_strip, b_strip, depth / STEP, memory, &steps_done)) {
      UNROLL for (int first = 0; first < SUMS; first += 16) {
        chunk_t bytes = {{0}};
        UNROLL for (int i = 0; i < 16; i++)
          bytes.word[i / 4] |= reduce(sums[first + i], l) << i % 4 * 8;
        const place_t tile = locate_tile(block, first);
        const size_t fragment = ((size_t)plane * rows + tile.row) / 16 * columns + tile.column;
        c[fragment + get_local_id(0) % 32] = bytes.whole;
      }
    }
  }
}
