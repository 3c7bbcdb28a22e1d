// C = alpha * A * B + beta * C on NVIDIA's FP64 tensor cores, by inline PTX.
//
// C is row-major, `columns` wide. A comes in strips of 64 rows and B in strips of 32 columns,
// packed by pack.cl in the order that the lanes of the mma instruction read them. Every load
// is then 16 coalesced bytes a lane, and the cache does the work of local memory. A warp owns
// 64 x 32 of C. All sizes are padded: rows and columns to the work-group's block, depth to 16.
//
// Lane 4g + q holds, of one 16 x 8 x 8 product,
//   A[2g][2q], A[2g+1][2q];  A[2g][2q+1], A[2g+1][2q+1];  B[2q][g], B[2q+1][g];
//   C[2g][2q], C[2g][2q+1], C[2g+1][2q], C[2g+1][2q+1].
// PTX numbers these rows g and g + 8, and these steps of k q and q + 4. Renumbering changes
// no sum, and makes neighbours in registers neighbours in memory.
//
// Parameters
//   INSTRUCTION               M16N8K8 (sm_90 and later), M8N8K4 (sm_80) or STAND_IN (any device)
//   WARP_ROWS, WARP_COLUMNS   warps in a work-group, whose size is (32 * WARP_COLUMNS, WARP_ROWS)
//   BAND                      work-groups walk C in bands of this many blocks, to reuse L2
//   GROUPED                   the third dimension counts matrices. A and B advance by
//                             `a_step` and `b_step` panels for each, and C by its `height`
//                             unpadded rows, which are all that is stored
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

// cuda_prelude.cuh spells this in another way.
#ifndef LOCAL_ARRAY
#define LOCAL_ARRAY __local
#endif

#define M16N8K8 0
#define M8N8K4 1
#define STAND_IN 2

#if INSTRUCTION == STAND_IN

// The instruction's meaning in plain OpenCL, so that the indexing can be tested anywhere.
#define UNROLL
#define WARP_SCRATCH(warp)                                        \
  LOCAL_ARRAY double2 scratch[WARP_ROWS * WARP_COLUMNS][3 * 32];  \
  __local double2* const shared = scratch[warp];
#define MMA(c, a_even, a_odd, b) exchange_and_multiply(c, a_even, a_odd, b, shared)

inline void exchange_and_multiply(double* c, double2 a_even, double2 a_odd, double2 b,
                                  __local double2* shared) {
  const int lane = get_local_id(0) % 32, g = lane / 4, q = lane % 4;
  shared[lane] = a_even;
  shared[32 + lane] = a_odd;
  shared[64 + lane] = b;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int column = 0; column < 2; column++)
    for (int step = 0; step < 4; step++) {
      const double2 b_pair = shared[64 + (2 * q + column) * 4 + step];
      const double2 sum = shared[g * 4 + step] * b_pair.x + shared[32 + g * 4 + step] * b_pair.y;
      c[column] += sum.x;
      c[2 + column] += sum.y;
    }
  barrier(CLK_LOCAL_MEM_FENCE);
}

#else

#define UNROLL _Pragma("unroll")
#define WARP_SCRATCH(warp)
#define MMA(c, a_even, a_odd, b) mma(c, a_even, a_odd, b)

#if INSTRUCTION == M16N8K8
inline void mma(double* c, double2 a_even, double2 a_odd, double2 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
      "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a_even.x), "d"(a_even.y), "d"(a_odd.x), "d"(a_odd.y), "d"(b.x), "d"(b.y));
}
#else
inline void quarter_mma(double* c, double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1},{%2},{%3},{%0,%1};"
               : "+d"(c[0]), "+d"(c[1])
               : "d"(a), "d"(b));
}

inline void mma(double* c, double2 a_even, double2 a_odd, double2 b) {
  quarter_mma(c, a_even.x, b.x);
  quarter_mma(c + 2, a_even.y, b.x);
  quarter_mma(c, a_odd.x, b.y);
  quarter_mma(c + 2, a_odd.y, b.y);
}
#endif

#endif

#define A_SLICE 256  // double2 in 64 rows by 8 of k
#define B_SLICE 128  // double2 in 32 columns by 8 of k

#define LOAD(set, slice)                                                \
  UNROLL for (int j = 0; j < 4; j++)                                    \
    b_regs[set][j] = b[(size_t)(slice) * B_SLICE + j * 32];             \
  UNROLL for (int i = 0; i < 4; i++) {                                  \
    a_regs[set][i][0] = a[(size_t)(slice) * A_SLICE + i * 64];          \
    a_regs[set][i][1] = a[(size_t)(slice) * A_SLICE + i * 64 + 32];     \
  }

#define MULTIPLY(set)                                                   \
  UNROLL for (int i = 0; i < 4; i++)                                    \
    UNROLL for (int j = 0; j < 4; j++)                                  \
      MMA(sum[i][j], a_regs[set][i][0], a_regs[set][i][1], b_regs[set][j]);

__kernel __attribute__((reqd_work_group_size(32 * WARP_COLUMNS, WARP_ROWS, 1)))
void multiply(__global double2* restrict c, __global const double2* restrict a,
              __global const double2* restrict b, int rows, int columns, int depth,
              double alpha, double beta
#ifdef GROUPED
              , int height, int a_step, int b_step
#endif
              ) {
#ifdef GROUPED
  a += get_group_id(2) * a_step * rows * depth / 2;
  b += get_group_id(2) * b_step * columns * depth / 2;
#endif
  const int lane = get_local_id(0) % 32, warp_column = get_local_id(0) / 32;
  WARP_SCRATCH(get_local_id(1) * WARP_COLUMNS + warp_column)
  const int band_groups = BAND * (columns / (32 * WARP_COLUMNS));
  const int band_top = get_group_id(0) / band_groups * BAND, in_band = get_group_id(0) % band_groups;
  const int band_height = min(BAND, rows / (64 * WARP_ROWS) - band_top);
  const int a_strip = (band_top + in_band % band_height) * WARP_ROWS + get_local_id(1);
  const int b_strip = in_band / band_height * WARP_COLUMNS + warp_column;
  const int slices = depth / 8;
  a += (size_t)a_strip * slices * A_SLICE + lane;
  b += (size_t)b_strip * slices * B_SLICE + lane;

  double sum[4][4][4] = {{{0}}};
  double2 a_regs[2][4][2], b_regs[2][4];  // one set loads while the other multiplies
  LOAD(0, 0)
  for (int slice = 0; slice < slices; slice += 2) {
    // Warps that share a strip stay close enough for one's loads to serve the others from L1.
    if (INSTRUCTION != STAND_IN && slice % 8 == 0) barrier(CLK_LOCAL_MEM_FENCE);
    LOAD(1, slice + 1)
    MULTIPLY(0)
    LOAD(0, min(slice + 2, slices - 1))
    MULTIPLY(1)
  }

  const size_t pitch = columns / 2;
  c += (a_strip * 64 + lane / 4 * 2) * pitch + b_strip * 16 + lane % 4;
#ifdef GROUPED
  c += get_group_id(2) * height * pitch;
#endif
  UNROLL for (int half_strip = 0; half_strip < 2; half_strip++) {
    // All of a half's loads come before its stores, so that they are in flight together.
    const double2 zero = {0.0, 0.0};
    double2 old[4][4];
    UNROLL for (int r = 0; r < 4; r++)
      UNROLL for (int j = 0; j < 4; j++)
        old[r][j] = beta == 0.0 ? zero : c[(half_strip * 32 + r / 2 * 16 + r % 2) * pitch + j * 4];
    UNROLL for (int r = 0; r < 4; r++)
      UNROLL for (int j = 0; j < 4; j++) {
        const double* first = &sum[half_strip * 2 + r / 2][j][r % 2 * 2];
        const double2 pair = {first[0], first[1]};
#ifdef GROUPED
        if (a_strip * 64 + lane / 4 * 2 + half_strip * 32 + r / 2 * 16 + r % 2 < height)
#endif
        c[(half_strip * 32 + r / 2 * 16 + r % 2) * pitch + j * 4] = alpha * pair + beta * old[r][j];
      }
  }
}
