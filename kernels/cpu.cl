// C = alpha * A * B + beta * C for OpenCL CPU devices.
//
// C is row-major, `columns` wide. A is packed in strips of ITEM_ROWS and B in strips of
// ITEM_COLUMNS: [strip][p][x]. A work-item is a BLAS micro-kernel: it multiplies one strip by
// another with all its sums in vector registers. A work-group's items run in turn on one core,
// so they share their strips through its cache; local memory would only add a copy. Rows and
// columns are padded to the work-group's block.
//
// The code avoids vloadN and fma, which some runtimes compile to calls that are ten times slower.
//
// Parameters
//   GROUP_COLUMNS, GROUP_ROWS   the work-group's size
//   ITEM_ROWS, ITEM_COLUMNS     elements of C that a work-item sums; columns a multiple of WIDTH
//   WIDTH                       doubles in a vector: 2, 4 or 8
//   GROUPED                     the third dimension counts matrices. A and B advance by
//                               `a_step` and `b_step` panels for each, and C by its `height`
//                               unpadded rows, which are all that is stored
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT ON

#if WIDTH == 2
typedef double2 vector_t;
#elif WIDTH == 4
typedef double4 vector_t;
#else
typedef double8 vector_t;
#endif

#define UNROLL _Pragma("unroll")
#define VECTORS (ITEM_COLUMNS / WIDTH)

__kernel __attribute__((reqd_work_group_size(GROUP_COLUMNS, GROUP_ROWS, 1)))
void multiply(__global vector_t* restrict c, __global const double* restrict a,
              __global const vector_t* restrict b, int rows, int columns, int depth,
              double alpha, double beta
#ifdef GROUPED
              , int height, int a_step, int b_step
#endif
              ) {
#ifdef GROUPED
  a += get_group_id(2) * a_step * rows * depth;
  b += get_group_id(2) * b_step * columns * depth / WIDTH;
#endif
  const int blocks_across = columns / (GROUP_COLUMNS * ITEM_COLUMNS);
  const size_t a_strip = get_group_id(0) / blocks_across * GROUP_ROWS + get_local_id(1);
  const size_t b_strip = get_group_id(0) % blocks_across * GROUP_COLUMNS + get_local_id(0);
  a += a_strip * depth * ITEM_ROWS;
  b += b_strip * depth * VECTORS;

  const union { double part[WIDTH]; vector_t whole; } zero = {{0}};
  vector_t sum[ITEM_ROWS][VECTORS];
  UNROLL for (int r = 0; r < ITEM_ROWS; r++)
    UNROLL for (int j = 0; j < VECTORS; j++) sum[r][j] = zero.whole;

  // Ending on a pointer that differs by work-item stops PoCL from turning the loop inside out,
  // which would move the sums from registers to memory.
  for (__global const vector_t* end = b + (size_t)depth * VECTORS; b < end; b += VECTORS) {
    UNROLL for (int r = 0; r < ITEM_ROWS; r++)
      UNROLL for (int j = 0; j < VECTORS; j++) sum[r][j] = a[r] * b[j] + sum[r][j];
    a += ITEM_ROWS;
  }

  const size_t pitch = columns / WIDTH;
  c += a_strip * ITEM_ROWS * pitch + b_strip * VECTORS;
  UNROLL for (int r = 0; r < ITEM_ROWS; r++)
    UNROLL for (int j = 0; j < VECTORS; j++) {
      __global vector_t* out = c + r * pitch + j;
#ifdef GROUPED
      out += get_group_id(2) * height * pitch;
      if (a_strip * ITEM_ROWS + r < height)
#endif
      *out = beta == 0.0 ? alpha * sum[r][j] : alpha * sum[r][j] + beta * *out;
    }
}
