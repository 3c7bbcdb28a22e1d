// LU with partial pivoting of WIDTH columns, all the way down a row-major matrix.
//
// Rows stay where they are and only change their numbers: swap_rows of in_place.cl moves them
// afterwards. For each column, every work-group posts its best row on a board. Then every group
// reads all the bids, finds the same pivot, and eliminates with it. The board has two halves, used
// in turn, so that a quick group never overwrites what a slow one has yet to read.
//
// Something must lie between the posting and the reading. OpenCL promises no progress between
// groups, so there it is the end of a launch, with one launch for each column. CUDA can run all the
// groups at once, so there the rows stay in registers, and a group waits for the others' tags.
//
// The pitch and the offset are multiples of WIDTH, and the padding may be overwritten.
//
// Parameters
//   WIDTH         columns, at most 32
//   ITEMS         in a work-group
//   MOST_GROUPS   that the board has room for
//   ROWS          that an item holds in registers, or 0 for one launch a column
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT ON

// cuda_prelude.cuh spells this in another way.
#ifndef LOCAL_ARRAY
#define LOCAL_ARRAY __local
#endif

#define KERNEL __kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define NO_ROW 0x7FFFFFFF

typedef struct {
  double value;
  int row, tag;
} entry_t;

#define BOARD(step, column, group) (board + (((step) & 1) * WIDTH + (column)) * MOST_GROUPS + (group))

#if ROWS
// An entry moves as one word with its tag, which saves a fence on either side.
INLINE void write_entry(entry_t* place, entry_t entry) {
  asm volatile("{.reg .b128 t; mov.b128 t, {%1, %2}; st.relaxed.gpu.global.b128 [%0], t;}"
               :: "l"(place), "l"(as_ulong(entry.value)), "l"((ulong)entry.tag << 32 | entry.row)
               : "memory");
}

INLINE entry_t read_entry(const entry_t* place, int tag) {
  ulong value, rest;
  do asm volatile("{.reg .b128 t; ld.relaxed.gpu.global.b128 t, [%2]; mov.b128 {%0, %1}, t;}"
                  : "=l"(value), "=l"(rest) : "l"(place) : "memory");
  while ((int)(rest >> 32) != tag);
  return {as_double(value), (int)rest, tag};
}
#else
#define write_entry(place, entry) (*(place) = (entry))
#define read_entry(place, tag) (*(place))
#endif

// The largest key wins, and the first row among equals, as in LAPACK.
typedef struct {
  ulong key;
  int row, owner;
} bid_t;

INLINE bid_t no_bid(void) {
  const bid_t none = {0, NO_ROW, -1};
  return none;
}

// A magnitude's bits order as it does. As in LAPACK, a NaN wins on the diagonal and nowhere else.
INLINE bid_t with_bid(bid_t best, double value, int row, int step, int owner) {
  const bid_t bid = {isnan(value) && row != step ? 0 : as_ulong(fabs(value)), row, owner};
  const bool wins = bid.key > best.key || (bid.key == best.key && row < best.row);
  return row >= step && wins ? bid : best;
}

// Return the row of the group's best bid. The three words must be 0.
INLINE int best_row(bid_t bid, __local uint* words) {
  const uint high = bid.key >> 32, low = bid.key;
  atomic_max(words, high);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (words[0] == high) atomic_max(words + 1, low);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (words[0] == high && words[1] == low) atomic_max(words + 2, (uint)(NO_ROW - bid.row));
  barrier(CLK_LOCAL_MEM_FENCE);
  return NO_ROW - words[2];
}

INLINE void post(__global entry_t* board, const double* x, int row, int step, int tag) {
  UNROLL for (int c = 0; c < WIDTH; c++)
    if (c >= step) {
      const entry_t entry = {x[c], row, tag};
      write_entry(BOARD(step, c, get_group_id(0)), entry);
    }
}

// Return the row that wins on the board, and show it. This takes four words that are 0.
INLINE int choose(__global const entry_t* board, int groups, int step, int tag, __local uint* words,
                  __local double* pivot_row) {
  const int item = get_local_id(0);
  bid_t bid = no_bid();
  for (int group = item; group < groups; group += ITEMS) {
    const entry_t entry = read_entry(BOARD(step, step, group), tag);
    bid = with_bid(bid, entry.value, entry.row, step, group);
  }
  const int row = best_row(bid, words);
  if (bid.row == row && row != NO_ROW) words[3] = bid.owner;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (groups && step <= item && item < WIDTH)
    pivot_row[item] = read_entry(BOARD(step, item, words[3]), tag).value;
  barrier(CLK_LOCAL_MEM_FENCE);
  return row;
}

INLINE int after_swap(int row, int step, int pivot) {
  return row == pivot ? step : row == step ? pivot : row;
}

// A private array stays in registers only if every index is a constant.
INLINE double element(const double* x, int column) {
  double value = 0;
  UNROLL for (int c = 0; c < WIDTH; c++) value = c == column ? x[c] : value;
  return value;
}

INLINE void eliminate(double* x, int step, __local const double* pivot_row) {
  const double pivot = pivot_row[step], own = element(x, step);
  const double factor = pivot == 0 ? own : own / pivot;
  UNROLL for (int c = 0; c < WIDTH; c++)
    if (c >= step) x[c] = c == step ? factor : x[c] - factor * pivot_row[c];
}

INLINE void load_row(double* x, __global const double* row, int first) {
  UNROLL for (int c = 0; c < WIDTH; c += 2) {
    const double2 zero = {0, 0}, pair = c + 1 >= first ? *(__global const double2*)(row + c) : zero;
    x[c] = pair.x, x[c + 1] = pair.y;
  }
}

INLINE void store_row(__global double* row, const double* x, int first) {
  UNROLL for (int c = 0; c < WIDTH; c += 2) {
    const double2 pair = {x[c], x[c + 1]};
    if (c + 1 >= first) *(__global double2*)(row + c) = pair;
  }
}

// Rows count from the leaf's top, which is row `top` of the matrix that `pivots` speaks of.
#define LEAF_PARAMETERS                                                                      \
  __global double* a, long offset, long pitch, int height, int top, __global double* pivots, \
      __global entry_t* board

#if ROWS

// No earlier launch may have used the tags from `tag` on.
KERNEL factor(LEAF_PARAMETERS, int steps, int tag) {
  LOCAL_ARRAY uint words[WIDTH][8];
  LOCAL_ARRAY double pivot_row[WIDTH];
  if (get_local_id(0) < WIDTH * 8) words[get_local_id(0) / 8][get_local_id(0) % 8] = 0;
  double x[ROWS][WIDTH] = {{0}};
  int rows[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    const int home = get_global_id(0) + r * get_global_size(0);
    rows[r] = home < height ? home : -1;
    if (home < height) load_row(x[r], a + offset + home * pitch, 0);
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  UNROLL for (int step = 0; step < WIDTH; step++)
    if (step < steps) {
      bid_t bid = no_bid();
      UNROLL for (int r = 0; r < ROWS; r++) bid = with_bid(bid, x[r][step], rows[r], step, r);
      const int best = best_row(bid, words[step]);
      UNROLL for (int r = 0; r < ROWS; r++)
        if (rows[r] == best) post(board, x[r], best, step, tag + step);
      if (best == NO_ROW && !get_local_id(0))
        write_entry(BOARD(step, step, get_group_id(0)), {0, NO_ROW, tag + step});
      const int pivot = choose(board, get_num_groups(0), step, tag + step, words[step] + 3, pivot_row);
      if (!get_global_id(0)) pivots[top + step] = top + pivot;
      UNROLL for (int r = 0; r < ROWS; r++)
        if ((rows[r] = after_swap(rows[r], step, pivot)) > step) eliminate(x[r], step, pivot_row);
    }

  UNROLL for (int r = 0; r < ROWS; r++) {
    const int home = get_global_id(0) + r * get_global_size(0);
    if (home < height) store_row(a + offset + home * pitch, x[r], 0);
  }
}

#else

// Eliminate the column before `step`, if there is one, and post the bids for this one.
KERNEL factor(LEAF_PARAMETERS, int steps, int step) {
  LOCAL_ARRAY uint words[8];
  LOCAL_ARRAY int earlier[WIDTH];
  LOCAL_ARRAY double pivot_row[WIDTH];
  const int item = get_local_id(0), last = step - 1;
  if (item < 8) words[item] = 0;
  if (item < last) earlier[item] = (int)pivots[top + item] - top;
  barrier(CLK_LOCAL_MEM_FENCE);
  const int pivot = choose(board, step ? get_num_groups(0) : 0, last, 0, words, pivot_row);
  if (step && !get_global_id(0)) pivots[top + last] = top + pivot;

  double x[WIDTH];
  bid_t bid = no_bid();
  for (long home = get_global_id(0); home < height; home += get_global_size(0)) {
    int row = home;
    for (int j = 0; j < step; j++) row = after_swap(row, j, j < last ? earlier[j] : pivot);
    if (row < step) continue;
    load_row(x, a + offset + home * pitch, last);
    if (step) {
      eliminate(x, last, pivot_row);
      store_row(a + offset + home * pitch, x, last);
    }
    bid = with_bid(bid, element(x, step), row, step, home);
  }

  const int best = best_row(bid, words + 4);
  if (step < steps && (best == NO_ROW ? !item : bid.row == best)) {
    load_row(x, a + offset + max(bid.owner, 0) * pitch, best == NO_ROW ? WIDTH : step);
    post(board, x, best, step, 0);
  }
}

#endif
