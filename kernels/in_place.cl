// Kernels that work on windows of a matrix where they lie, with no packing and no padding.
//
// A window is a buffer, an offset and two strides, so a transpose or a reversal costs nothing.
// Work-groups have ITEMS work-items and are numbered along one axis. Where a kernel takes a
// `diagonal`, it touches only the elements whose column - row is at most that.
//
// Parameters
//   INSTRUCTION   of `multiply`: M16N8K8 (sm_90), M8N8K4 (sm_80) or PLAIN (any device)
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT ON

// cuda_prelude.cuh spells these in other ways.
#ifndef LOCAL_ARRAY
#define LOCAL_ARRAY __local
#define GROUPS_AT_ONCE(groups, items) __attribute__((reqd_work_group_size(items, 1, 1)))
#endif

// PoCL's compiler loses values across barriers unless they are hidden from its analyses.
#ifdef POCL_DEVICE_ADDRESS_BITS
#define OPAQUE volatile
#else
#define OPAQUE
#endif

#define ITEMS 128
#define KERNEL __kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define WINDOW(m) __global double* m, long m##_offset, long m##_down, long m##_across
#define PASS(m) m, m##_offset, m##_down, m##_across
#define AT(m, row, column) m[m##_offset + (row) * m##_down + (column) * m##_across]

// c = a + beta * c. A work-group takes 8 rows by ITEMS columns.
KERNEL merge(WINDOW(c), WINDOW(a), int rows, int columns, int diagonal, double beta) {
  const int across = (columns + ITEMS - 1) / ITEMS, group = get_group_id(0);
  const int top = group / across * 8, column = group % across * ITEMS + get_local_id(0);
  // Every load comes before the stores, so that all are in flight together.
  double sums[8];
  UNROLL for (int i = 0; i < 8; i++)
    if (top + i < rows && column < columns && column - top - i <= diagonal)
      sums[i] = AT(a, top + i, column) + (beta == 0 ? 0 : beta * AT(c, top + i, column));
  UNROLL for (int i = 0; i < 8; i++)
    if (top + i < rows && column < columns && column - top - i <= diagonal)
      AT(c, top + i, column) = sums[i];
}

// Add each column's magnitudes to `sums`, for the elements with lowest <= column - row <= highest.
KERNEL add_magnitudes(WINDOW(sums), WINDOW(a), int rows, int columns, int lowest, int highest) {
  LOCAL_ARRAY double parts[ITEMS];
  const int item = get_local_id(0), column = get_group_id(0) * 16 + item % 16;
  const int end = column < columns ? min(rows, column - lowest + 1) : 0;
  double sum = 0;
  _Pragma("unroll 8") for (int row = max(0, column - highest) + item / 16; row < end; row += 8)
    sum += fabs(AT(a, row, column));
  parts[item] = sum;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item < 16 && column < columns) {
    for (int part = 1; part < 8; part++) sum += parts[16 * part + item];
    AT(sums, 0, column) += sum;
  }
}

// --- multiply: c = alpha * a * b' + beta * c, with a and b both extent by depth ---
//
// A work-group has 64 x 64 of c, and each of its warps 32 x 32. Lane 4g + q holds rows g + 8i and
// columns 8j + 2q and 8j + 2q + 1 of those, as the mma instruction does.

#define PLAIN 0
#define M8N8K4 1
#define M16N8K8 2
#define SLICE 16
#define SLICE_PITCH 20  // so that 4 rows by 4 steps of k lie in different banks

// sum += 16 rows by 8 steps of k at `a`, times 8 columns likewise at `b`.
INLINE void mma(double* sum, __local const double* a, __local const double* b, int g, int q) {
  a += g * SLICE_PITCH;
  __local const double* const lower = a + 8 * SLICE_PITCH;
#if INSTRUCTION == M16N8K8
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
      "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
      : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3])
      : "d"(a[q]), "d"(lower[q]), "d"(a[q + 4]), "d"(lower[q + 4]), "d"(b[g * SLICE_PITCH + q]),
        "d"(b[g * SLICE_PITCH + q + 4]));
#elif INSTRUCTION == M8N8K4
  UNROLL for (int p = 0; p < 8; p += 4)
    UNROLL for (int i = 0; i < 4; i += 2)
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1},{%2},{%3},{%0,%1};"
          : "+d"(sum[i]), "+d"(sum[i + 1])
          : "d"((i ? lower : a)[p + q]), "d"(b[g * SLICE_PITCH + p + q]));
#else
  _Pragma("unroll 2") for (int p = 0; p < 8; p++)  // in full, it would spill
    UNROLL for (int i = 0; i < 4; i++)
      sum[i] += (i / 2 ? lower : a)[p] * b[(2 * q + i % 2) * SLICE_PITCH + p];
#endif
}

typedef struct {
  int row, column;
} place_t;

// An item's first element of a slice. Its others are 8, 16, ... rows further down. Neighbours read
// neighbours in either order of storage, and write to different banks.
INLINE place_t share_of_slice(long down, long across) {
  const int item = get_local_id(0);
  const place_t along_rows = {item / 16, item % 16};
  const place_t along_columns = {item % 4 + item / 16 % 2 * 4, item / 4 % 4 + item / 32 * 4};
  return across * across <= down * down ? along_rows : along_columns;
}

// Read an item's `count` elements of the slice at (top, left). Those outside the window are 0.
INLINE void read_slice(double* held, int count, WINDOW(m), int top, int left, int rows,
                       int columns) {
  const place_t own = share_of_slice(m_down, m_across);
  __global const double* next = &AT(m, top + own.row, left + own.column);
  const int rows_left = left + own.column < columns ? rows - top - own.row : 0;
  UNROLL for (int i = 0; i < count; i++, next += 8 * m_down)  // an index takes 64-bit products
    held[i] = 8 * i < rows_left ? *next : 0;
}

INLINE void show_slice(__local double* slice, int pitch, const double* held, int count, long down,
                       long across) {
  const place_t own = share_of_slice(down, across);
  UNROLL for (int i = 0; i < count; i++) slice[(own.row + 8 * i) * pitch + own.column] = held[i];
}

// Without tensor cores, a third group on a multiprocessor would leave too few registers.
__kernel GROUPS_AT_ONCE(INSTRUCTION == PLAIN ? 2 : 3, ITEMS) void multiply(
    WINDOW(c), WINDOW(a), WINDOW(b), int rows, int columns, int depth, int diagonal, double alpha,
    double beta) {
  LOCAL_ARRAY double a_slice[64 * SLICE_PITCH], b_slice[64 * SLICE_PITCH];
  // Work-groups walk c in bands of 16 blocks' height, so that their operands stay in the cache.
  const int group = get_group_id(0), in_band = 16 * ((columns + 63) / 64);
  const int band_top = group / in_band * 16, band_height = min(16, (rows + 63) / 64 - band_top);
  const int top = (band_top + group % in_band % band_height) * 64;
  const int left = group % in_band / band_height * 64;
  OPAQUE const bool is_above = left - top - 63 > diagonal;  // or PoCL 5 gives all items one id
  if (is_above) depth = 0;
  const int item = get_local_id(0), g = item % 32 / 4, q = item % 4;
  const int warp_top = item / 32 % 2 * 32, warp_left = item / 64 * 32;

  double sum[2][4][4] = {{{0}}}, a_held[8], b_held[8];  // the next slices load during the products
  read_slice(a_held, 8, PASS(a), top, 0, rows, depth);
  read_slice(b_held, 8, PASS(b), left, 0, columns, depth);
  for (int first = 0; first < depth; first += SLICE) {
    show_slice(a_slice, SLICE_PITCH, a_held, 8, a_down, a_across);
    show_slice(b_slice, SLICE_PITCH, b_held, 8, b_down, b_across);
    barrier(CLK_LOCAL_MEM_FENCE);
    read_slice(a_held, 8, PASS(a), top, first + SLICE, rows, depth);
    read_slice(b_held, 8, PASS(b), left, first + SLICE, columns, depth);
    UNROLL for (int p = 0; p < SLICE; p += 8)
      UNROLL for (int i = 0; i < 2; i++)
        UNROLL for (int j = 0; j < 4; j++)
          mma(sum[i][j], a_slice + (warp_top + 16 * i) * SLICE_PITCH + p,
              b_slice + (warp_left + 8 * j) * SLICE_PITCH + p, g, q);
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  const int first_row = top + warp_top + g, first_column = left + warp_left + 2 * q;
  UNROLL for (int i = 0; i < 2; i++) {
    int lengths[2];  // of two rows, from the item's first column on
    __global double* starts[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const int row = first_row + 16 * i + 8 * r;
      lengths[r] = row < rows ? min(columns, row + diagonal + 1) - first_column : 0;
      starts[r] = &AT(c, row, first_column);
    }
#define ALONG_ROW(e) ((e) / 4 * 8 + (e) % 2)
#define IS_IN_C(e) (ALONG_ROW(e) < lengths[(e) / 2 % 2])
#define C(e) starts[(e) / 2 % 2][ALONG_ROW(e) * c_across]
    double old[16];  // these loads come before the stores, so that they are in flight together
    UNROLL for (int e = 0; e < 16; e++) old[e] = beta != 0 && IS_IN_C(e) ? C(e) : 0;
    UNROLL for (int e = 0; e < 16; e++)
      if (IS_IN_C(e)) C(e) = alpha * sum[i][e / 4][e % 4] + beta * old[e];
  }
}

// --- substitute: b = inverse(t) * b, for a lower triangular t of order at most ITEMS ---
//
// A work-group has 2 * SLICE columns of b, and each item every eighth row of two of those. Rows are
// finished a slice at a time: one item solves each column's slice, and then all update their rows.

#define TILE_PITCH (SLICE + 1)
#define SOLVED(half, row, column) solved[((half) * SLICE + (row)) * TILE_PITCH + (column)]

INLINE void solve_slice(__local double* column, __local const double* t,
                        __local const double* reciprocals, const bool may_multiply) {
  double x[SLICE];
  UNROLL for (int i = 0; i < SLICE; i++) x[i] = column[i * TILE_PITCH];
  UNROLL for (int j = 0; j < SLICE; j++) {
    x[j] = may_multiply ? x[j] * reciprocals[j] : x[j] / t[j * TILE_PITCH + j];
    UNROLL for (int i = 0; i < SLICE; i++)
      if (i > j) x[i] -= t[i * TILE_PITCH + j] * x[j];
  }
  UNROLL for (int i = 0; i < SLICE; i++) column[i * TILE_PITCH] = x[i];
}

KERNEL substitute(WINDOW(b), WINDOW(t), int order, int columns, int is_unit) {
  LOCAL_ARRAY double tile[ITEMS * TILE_PITCH], solved[2 * SLICE * TILE_PITCH], reciprocals[ITEMS];
  LOCAL_ARRAY int must_divide;  // since a reciprocal is out of range
  const int item = get_local_id(0), part = item / SLICE, column = item % SLICE;
  const int left = get_group_id(0) * 2 * SLICE;
  double x[2][ITEMS / 8], held[ITEMS / 8];  // x starts at the slice that is next
  const double pivot = is_unit || item >= order ? 1 : AT(t, item, item);
  UNROLL for (int h = 0; h < 2; h++)
    read_slice(x[h], ITEMS / 8, PASS(b), 0, left + h * SLICE, order, columns);
  read_slice(held, ITEMS / 8, PASS(t), 0, 0, order, order);
  if (!item) must_divide = 0;
  UNROLL for (int h = 0; h < 2; h++) {
    show_slice(tile, TILE_PITCH, x[h], ITEMS / 8, b_down, b_across);
    barrier(CLK_LOCAL_MEM_FENCE);
    OPAQUE __local const double* const shown = tile;  // or PoCL 7 reads it after it has changed
    UNROLL for (int i = 0; i < ITEMS / 8; i++)
      x[h][i] = shown[(8 * i + part) * TILE_PITCH + column];
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  }
  reciprocals[item] = 1 / pivot;
  if (!(fabs(pivot) >= 0x1p-1022 && fabs(pivot) <= 0x1p1022)) atomic_max(&must_divide, 1);

  for (int first = 0; first < order; first += SLICE) {
    show_slice(tile, TILE_PITCH, held, ITEMS / 8, t_down, t_across);
    UNROLL for (int h = 0; h < 2; h++)
      UNROLL for (int i = 0; i < 2; i++) SOLVED(h, 8 * i + part, column) = x[h][i];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < 2 * SLICE) {  // one branch for the whole slice, so that no load waits behind another
      if (must_divide)
        solve_slice(&SOLVED(part, 0, column), tile, reciprocals + first, false);
      else
        solve_slice(&SOLVED(part, 0, column), tile, reciprocals + first, true);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    read_slice(held, ITEMS / 8, PASS(t), first + SLICE, first + SLICE, order, order);

    const place_t own = share_of_slice(b_down, b_across);
    UNROLL for (int h = 0; h < 2; h++)
      for (int row = own.row; row < own.row + SLICE; row += 8)
        if (first + row < order && left + h * SLICE + own.column < columns)
          AT(b, first + row, left + h * SLICE + own.column) = SOLVED(h, row, own.column);

    UNROLL for (int top = 0; top < ITEMS / 8 - 2; top += 4)
      if (first + SLICE + 8 * top < order)
        UNROLL for (int j = 0; j < SLICE; j++)
          UNROLL for (int i = top; i < top + 4; i++)
            UNROLL for (int h = 0; h < 2; h++)
              if (i < ITEMS / 8 - 2)
                x[h][i] = x[h][j ? i : i + 2] -
                          tile[(SLICE + 8 * i + part) * TILE_PITCH + j] * SOLVED(h, j, column);
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}

// --- cholesky: a = L L' in the lower triangle, of order at most 64, in one work-group ---
//
// An item holds what is left of one row. A pivot that is not positive stays as it is, so the host
// finds LAPACK's info on the diagonal.

KERNEL cholesky(WINDOW(a), int order) {
  LOCAL_ARRAY double root, column[ITEMS];
  const int row = get_local_id(0);
  double x[64];
  __global const double* next = &AT(a, row, 0);
  UNROLL for (int c = 0; c < 64; c++, next += a_across) x[c] = c <= row && row < order ? *next : 0;
  for (int j = 0; j < order; j++) {
    if (row == j) root = x[0] > 0 ? sqrt(x[0]) : x[0];
    barrier(CLK_LOCAL_MEM_FENCE);
    double own = 0;
    if (j <= row && row < order) AT(a, row, j) = own = row == j ? root : x[0] / root;
    column[row] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int first = 1; first < 64; first += 21)
      if (j + first < order)
        UNROLL for (int c = first; c < first + 21; c++) x[c - 1] = x[c] - own * column[j + c];
  }
}

// --- swap_rows: swap each row from `first` up to `end` with its pivot, in turn or in reverse ---
//
// A work-group has 16 columns. It takes 32 swaps at a time, finds where each of the 64 rows that
// they touch comes from, and moves those all at once.

KERNEL swap_rows(WINDOW(a), WINDOW(pivots), int columns, int first, int end, int backwards) {
  LOCAL_ARRAY int pairs[64], sources[64];  // swap s is of rows pairs[s] and pairs[32 + s]
  const int item = get_local_id(0), column = get_group_id(0) * 16 + item % 16, own = item / 16 * 8;
  for (int done = 0; done < end - first; done += 32) {
    if (item < 32) {
      const int row = backwards ? end - 1 - done - item : first + done + item;
      const bool exists = first <= row && row < end;
      pairs[item] = exists ? row : -1;
      pairs[32 + item] = exists ? (int)AT(pivots, 0, row) : -1;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < 64) {
      int row = pairs[item];
      UNROLL for (int s = 31; s >= 0; s--)
        row = row == pairs[s] ? pairs[32 + s] : row == pairs[32 + s] ? pairs[s] : row;
      sources[item] = row;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    double x[8];
    int targets[8];
    UNROLL for (int i = 0; i < 8; i++) {
      targets[i] = column < columns && sources[own + i] != pairs[own + i] ? pairs[own + i] : -1;
      x[i] = targets[i] < 0 ? 0 : AT(a, sources[own + i], column);
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    UNROLL for (int i = 0; i < 8; i++)
      if (targets[i] >= 0) AT(a, targets[i], column) = x[i];
    barrier(CLK_GLOBAL_MEM_FENCE);
  }
}
