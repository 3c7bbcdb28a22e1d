// C = alpha * A * B + beta * C in OpenCL 1.2, for any GPU.
//
// C is row-major, `columns` wide. A work-group owns a block of C, and A and B are packed in
// strips as wide as that block: [strip][p][x]. The group streams both strips through local
// memory, STEP of k at a time, in two buffers so that one barrier a step is enough. A work-item
// keeps its sums in registers. Its vectors interleave with its neighbours', which keeps local
// reads free of bank conflicts and stores to C coalesced. All sizes are padded: rows and columns
// to the block, depth to STEP.
//
// Parameters
//   GROUP_COLUMNS, GROUP_ROWS   the work-group's size
//   ITEM_ROWS, ITEM_COLUMNS     elements of C that a work-item sums; multiples of WIDTH
//   WIDTH                       doubles in a vector: 1, 2 or 4
//   STEP                        steps of k between barriers
//   GROUPED                     the third dimension counts matrices. A and B advance by
//                               `a_step` and `b_step` panels for each, and C by its `height`
//                               unpadded rows, which are all that is stored
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

// cuda_prelude.cuh spells this in another way.
#ifndef LOCAL_ARRAY
#define LOCAL_ARRAY __local
#endif

#if WIDTH == 1
typedef double vector_t;
#elif WIDTH == 2
typedef double2 vector_t;
#else
typedef double4 vector_t;
#endif
typedef union { vector_t whole; double part[WIDTH]; } lanes_t;

#define UNROLL _Pragma("unroll")
#define BAND 16  // work-groups walk C in bands of this many blocks, to share strips in the cache
#define ITEMS (GROUP_ROWS * GROUP_COLUMNS)
#define ROW_VECTORS (ITEM_ROWS / WIDTH)
#define COLUMN_VECTORS (ITEM_COLUMNS / WIDTH)
#define A_STEP (STEP * GROUP_ROWS * ROW_VECTORS)  // vectors in one step of a strip
#define B_STEP (STEP * GROUP_COLUMNS * COLUMN_VECTORS)
#define SHARE(count) (((count) + ITEMS - 1) / ITEMS)

// Run `statement` for this work-item's share of `count` vectors: its i-th is number `at`.
#define FOR_SHARE(count, statement)                       \
  UNROLL for (int i = 0; i < SHARE(count); i++) {         \
    const int at = i * ITEMS + item;                      \
    if ((count) % ITEMS == 0 || at < (count)) statement;  \
  }

__kernel __attribute__((reqd_work_group_size(GROUP_COLUMNS, GROUP_ROWS, 1)))
void multiply(__global vector_t* restrict c, __global const vector_t* restrict a,
              __global const vector_t* restrict b, int rows, int columns, int depth,
              double alpha, double beta
#ifdef GROUPED
              , int height, int a_step, int b_step
#endif
              ) {
#ifdef GROUPED
  a += get_group_id(2) * a_step * rows * depth / WIDTH;
  b += get_group_id(2) * b_step * columns * depth / WIDTH;
#endif
  LOCAL_ARRAY vector_t a_local[2][A_STEP], b_local[2][B_STEP];
  const int x = get_local_id(0), y = get_local_id(1), item = y * GROUP_COLUMNS + x;
  const int band_groups = BAND * (columns / (GROUP_COLUMNS * ITEM_COLUMNS));
  const int band_top = get_group_id(0) / band_groups * BAND, in_band = get_group_id(0) % band_groups;
  const int band_height = min(BAND, rows / (GROUP_ROWS * ITEM_ROWS) - band_top);
  const int block_row = band_top + in_band % band_height, block_column = in_band / band_height;
  const int steps = depth / STEP;
  a += (size_t)block_row * steps * A_STEP;
  b += (size_t)block_column * steps * B_STEP;

  lanes_t zero;
  UNROLL for (int lane = 0; lane < WIDTH; lane++) zero.part[lane] = 0.0;
  vector_t sum[ITEM_ROWS][COLUMN_VECTORS];
  UNROLL for (int r = 0; r < ITEM_ROWS; r++)
    UNROLL for (int j = 0; j < COLUMN_VECTORS; j++) sum[r][j] = zero.whole;

  vector_t a_next[SHARE(A_STEP)], b_next[SHARE(B_STEP)];
  FOR_SHARE(A_STEP, a_next[i] = a[at])
  FOR_SHARE(B_STEP, b_next[i] = b[at])
  for (int step = 0; step < steps; step++) {
    const int side = step % 2;
    FOR_SHARE(A_STEP, a_local[side][at] = a_next[i])
    FOR_SHARE(B_STEP, b_local[side][at] = b_next[i])
    barrier(CLK_LOCAL_MEM_FENCE);

    // These loads finish behind the arithmetic below.
    const size_t next = min(step + 1, steps - 1);
    FOR_SHARE(A_STEP, a_next[i] = a[next * A_STEP + at])
    FOR_SHARE(B_STEP, b_next[i] = b[next * B_STEP + at])

    UNROLL for (int p = 0; p < STEP; p++) {
      vector_t b_row[COLUMN_VECTORS];
      UNROLL for (int j = 0; j < COLUMN_VECTORS; j++)
        b_row[j] = b_local[side][(p * COLUMN_VECTORS + j) * GROUP_COLUMNS + x];
      UNROLL for (int i = 0; i < ROW_VECTORS; i++) {
        const lanes_t a_column = {a_local[side][(p * ROW_VECTORS + i) * GROUP_ROWS + y]};
        UNROLL for (int lane = 0; lane < WIDTH; lane++)
          UNROLL for (int j = 0; j < COLUMN_VECTORS; j++)
            sum[i * WIDTH + lane][j] += a_column.part[lane] * b_row[j];
      }
    }
  }

  const size_t pitch = columns / WIDTH;
  c += (block_row * GROUP_ROWS * ITEM_ROWS + y * WIDTH) * pitch +
       block_column * GROUP_COLUMNS * COLUMN_VECTORS + x;
  UNROLL for (int r = 0; r < ITEM_ROWS; r++)
    UNROLL for (int j = 0; j < COLUMN_VECTORS; j++) {
      __global vector_t* out =
          c + (r / WIDTH * GROUP_ROWS * WIDTH + r % WIDTH) * pitch + j * GROUP_COLUMNS;
#ifdef GROUPED
      out += get_group_id(2) * height * pitch;
      if ((block_row * ITEM_ROWS + r / WIDTH * WIDTH) * GROUP_ROWS + y * WIDTH + r % WIDTH < height)
#endif
      *out = beta == 0.0 ? alpha * sum[r][j] : alpha * sum[r][j] + beta * *out;
    }
}
