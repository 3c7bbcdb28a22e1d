// The certificate: the fewest moduli with which every element of a step passes the proof's test.
//
// It follows ozaki_products.cl, whose blocks and parameters it uses. `screen` starts a verdict
// from the rows that `summarise` found worst, and `certify` finishes it. None needs scratch memory.
//
// Parameters
//   TOO_WIDE, OUT_OF_RANGE, NOT_FINITE   the outcomes that reject a step; TOO_WIDE is CHOICES

#define SUMMING_ITEMS (STRIP * BLOCK_COLUMNS / SUMS)

typedef struct {
  int outcome;  // a choice or a rejection; it only ever rises
  int settled;  // whether `screen` has left nothing to do
  int ample;    // the first choice that makes the whole step exact, or else the last choice
} verdict_t;

// Indexing by a variable would move the row out of registers.
INLINE float rounding_of(row_t row, int choice) {
  return choice == 0 ? row.rounding[0] : choice == 1 ? row.rounding[1] : row.rounding[2];
}

// The proof's E for one element, over eps. Here and in `accurate`, each sum is an explicit fma, so
// that every copy of the code rounds alike.
INLINE float error_bound(row_t a, row_t b, int choice) {
  return fma(rounding_of(a, choice), fmin(b.norm1, a.nonzeros * b.peak),
             rounding_of(b, choice) * fmin(a.norm1, b.nonzeros * a.peak));
}

// Whether E is at most what the element's L allows. L is twice the moment bound, or the product
// bound if `levels`, the dot product of the levels, gives more.
INLINE bool accurate(row_t a, row_t b, int choice, uint levels, float two_over_depth) {
  const float by_moments = fma(-a.spread, b.spread, 1.0f) * two_over_depth;
  const float size = fmax(by_moments, levels * a.level * b.level);
  return error_bound(a, b, choice) <= fmin(a.tau, b.tau) * size;
}

// A row that fails the moment bound, or any other check, wherever a or b does.
INLINE row_t worst_of(row_t a, row_t b) {
  a.norm1 = fmax(a.norm1, b.norm1);
  a.peak = fmax(a.peak, b.peak);
  a.spread = fmax(a.spread, b.spread);
  a.nonzeros = fmax(a.nonzeros, b.nonzeros);
  a.tau = fmin(a.tau, b.tau);
  UNROLL for (int i = 0; i < CHOICES; i++) a.rounding[i] = fmax(a.rounding[i], b.rounding[i]);
  a.shift[0] = min(a.shift[0], b.shift[0]);
  a.shift[CHOICES - 1] = max(a.shift[CHOICES - 1], b.shift[CHOICES - 1]);
  a.finite &= b.finite;
  return a;
}

// The worst of `count` rows, found by the whole work-group.
INLINE row_t worst_row(__global const row_t* rows, int count, __local row_t* worst) {
  const int item = get_local_id(0);
  worst[item] = zero_row();
  for (int i = item; i < count; i += ITEMS) worst[item] = worst_of(worst[item], rows[i]);
  for (int span = ITEMS / 2; span; span /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < span) worst[item] = worst_of(worst[item], worst[item + span]);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return worst[0];
}

// The last part of packing: after a panel's rows comes the worst of every ITEMS of them.
KERNEL(ITEMS) summarise(__global row_t* rows, int extent) {
  LOCAL_ARRAY row_t worst[ITEMS];
  const int first = get_group_id(0) * ITEMS;
  const row_t row = worst_row(rows + first, min(extent - first, ITEMS), worst);
  if (get_local_id(0) == 0) rows[extent + get_group_id(0)] = row;
}

// One work-group tests the worst row of A against the worst of B, which settles most steps.
KERNEL(ITEMS) screen(__global verdict_t* verdicts, int slot, __global const row_t* a,
                     __global const row_t* b, int rows, int columns, float two_over_depth) {
  LOCAL_ARRAY row_t worst[2][ITEMS];
  const row_t x = worst_row(a + rows, (rows + ITEMS - 1) / ITEMS, worst[0]);
  const row_t y = worst_row(b + columns, (columns + ITEMS - 1) / ITEMS, worst[1]);
  if (get_local_id(0)) return;

  const bool in_range =
      x.shift[0] + y.shift[0] >= -896 && x.shift[CHOICES - 1] + y.shift[CHOICES - 1] <= 1074;
  const int outcome = !(x.finite && y.finite) ? NOT_FINITE : !in_range ? OUT_OF_RANGE : 0;
  verdicts[slot].outcome = outcome;
  verdicts[slot].settled = outcome || accurate(x, y, 0, 0, two_over_depth);
  verdicts[slot].ample = error_bound(x, y, 0) == 0 ? 0 : error_bound(x, y, 1) == 0 ? 1 : 2;
}

// Whether the moment bound passes this work-item's share of a block, which lies in one column.
INLINE bool moments_suffice(__global const row_t* a, __global const row_t* b, int choice,
                            float two_over_depth) {
  const int item = get_local_id(0);
  const row_t column = b[item % BLOCK_COLUMNS];
  a += item / BLOCK_COLUMNS * SUMS;
  bool passed = true;
  NO_UNROLL for (int first = 0; passed && first < SUMS; first += 4)
    UNROLL for (int i = 0; i < 4; i++)
      passed &= accurate(a[first + i], column, choice, 0, two_over_depth);
  return passed;
}

// The first choice from `choice` on with which all of this work-item's sums of levels pass.
// What passes with some moduli passes with more, so no tile is visited again.
INLINE int first_accurate_choice(const uint* sums, __global const row_t* a, __global const row_t* b,
                                 place_t block, int choice, float two_over_depth) {
  volatile uint levels[SUMS];  // in memory, so that the loop below need not be unrolled
  UNROLL for (int i = 0; i < SUMS; i++) levels[i] = sums[i];
  const int lane = get_local_id(0) % 32;
  NO_UNROLL for (int first = 0; first < SUMS && choice < CHOICES;) {
    const place_t tile = locate_tile(block, first);
    const int row = tile.row + lane / 4, column = tile.column + lane % 4 * 2;
    bool passed = true;
    UNROLL for (int i = 0; i < 4; i++)
      passed &= accurate(a[row + i / 2 * 8], b[column + i % 2], choice, levels[first + i],
                         two_over_depth);
    if (passed)
      first += 4;
    else
      choice++;
  }
  return choice;
}

// Any number of work-groups share out the blocks. Each block tries the moment bound with the
// moduli that others have already needed, and multiplies its levels only if that fails. The
// outcome is the greatest need of any element, whatever the order.
RESERVE_LOCAL_CHUNKS(certify, LOCAL_CHUNKS)
KERNEL(GROUP_ITEMS) certify(__global verdict_t* verdicts, int slot,
                            __global const row_t* restrict a, __global const row_t* restrict b,
                            __global const uint4* a_levels, __global const uint4* b_levels,
                            int rows, int columns, int depth, float two_over_depth) {
  LOCAL_CHUNK_ARRAY(memory, LOCAL_CHUNKS);
  const int item = get_local_id(0);
  const int blocks = verdicts[slot].settled ? 0 : rows / STRIP * (columns / BLOCK_COLUMNS);
  uint steps_done = 0;
  start_pipeline(memory);
  for (int job = get_group_id(0); job < blocks; job += get_num_groups(0)) {
    const place_t block = locate_block(job, rows, columns);
    if (item == 0) {
      memory[0].x = atomic_max(&verdicts[slot].outcome, 0);
      memory[0].y = 0;  // the work-items whose moment bound has failed
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const int choice = memory[0].x;
    if (choice < CHOICES && item < SUMMING_ITEMS &&
        !moments_suffice(a + block.row, b + block.column, choice, two_over_depth))
      atomic_add((__local uint*)memory + 1, 1u);
    barrier(CLK_LOCAL_MEM_FENCE);
    const bool open = memory[0].y;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (choice == TOO_WIDE) break;

    uint sums[SUMS];
    if (open && multiply_block(sums, a_levels + (size_t)block.row * (depth / 16),
                               b_levels + (size_t)block.column * (depth / 16), depth / STEP, memory,
                               &steps_done)) {
      const int needed = first_accurate_choice(sums, a, b, block, choice, two_over_depth);
      if (needed > choice) atomic_max(&verdicts[slot].outcome, needed);
    }
    barrier(CLK_LOCAL_MEM_FENCE);  // so that the next block starts from this one's need
  }
}
