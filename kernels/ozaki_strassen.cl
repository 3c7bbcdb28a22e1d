// One level of Strassen's algorithm on the residues, which saves a deep step 1/8 of its products.
//
// Sums modulo p are exact, so C has the same bits as without it. A panel is cut in two along its
// rows and along k. Each modulus has seven planes of a quarter's size in place of one: for a panel
// the sums of its quarters, and for C their products M1 to M7. A sum is a byte that is congruent to
// its residue, but may exceed p.

#define EVEN_BYTES 0x00FF00FFu

// x + y modulo p, for each of four bytes, or x - y if `sign` is -1. The bytes of y are below p.
INLINE uint add_residues(uint x, int sign, uint y, int l) {
  const uint p = -divisors[l][1];
  uint word = 0;
  UNROLL for (int bit = 0; bit < 16; bit += 8) {
    const uint term = y >> bit & EVEN_BYTES;
    const uint sum = (x >> bit & EVEN_BYTES) + (sign > 0 ? term : p * 0x10001 - term);
    word |= (sum - p * (sum >> 8 & 0x10001)) << bit;
  }
  return word;
}

INLINE void store_sums(__global uint* planes, const uint* sums, int l) {
  UNROLL for (int i = 0; i < 7; i++) planes[(7 * l + i) * get_global_size(0)] = sums[i];
}

// A work-item makes one word of every plane, from four elements of each quarter.
KERNEL(ITEMS) strassen_sums(__global const ulong2* restrict copy,
                            __global const row_t* restrict rows, __global uint* restrict planes,
                            int extent, int depth, int choice, int is_a) {
  const size_t id = get_global_id(0);
  const uint slab = id / 4 / SLAB, steps = depth / 2 / STEP, word = id % (4 * CHUNKS);
  const size_t top = slab / steps * STRIP + id / 4 % SLAB / CHUNKS;
  ulong integers[4][4];
  UNROLL for (int quarter = 0; quarter < 4; quarter++) {
    const size_t row = top + quarter / 2 * (extent / 2);
    UNROLL for (int i = 0; i < 2; i++) {
      const uint p = quarter % 2 * (depth / 2) + slab % steps * STEP + 2 * (i * 4 * CHUNKS + word);
      const ulong2 pair = copy[(row * depth + p) / 2];
      integers[quarter][2 * i] = biased_integer(pair.x, rows[row].shift[choice], p);
      integers[quarter][2 * i + 1] = biased_integer(pair.y, rows[row].shift[choice], p + 1);
    }
  }

  planes += 4 * plane_index(top, slab % steps * CHUNKS + word / 4, depth / 2) + word % 4;
  for (int l = 0; l < FEWEST_MODULI + choice; l++) {
    uint x[4];
    UNROLL for (int quarter = 0; quarter < 4; quarter++)
      x[quarter] = four_residues(integers[quarter], l);
#define SUM(first, sign, second) add_residues(x[first], sign 1, x[second], l)
    if (is_a) {  // the quarters are A11, A12, A21 and A22
      const uint sums[7] = {SUM(0, +, 3), SUM(2, +, 3), x[0], x[3],
                            SUM(0, +, 1), SUM(2, -, 0), SUM(1, -, 3)};
      store_sums(planes, sums, l);
    } else {  // B11, B21, B12 and B22, since B is stored transposed
      const uint sums[7] = {SUM(0, +, 3), x[0], SUM(2, -, 3), SUM(1, -, 0),
                            x[3], SUM(0, +, 2), SUM(1, +, 3)};
      store_sums(planes, sums, l);
    }
  }
}

// C11 = M1 + M4 + M7 - M5, C12 = M3 + M5, C21 = M2 + M4, and C22 = M1 + M3 + M6 - M2.
__constant int quarter_terms[4][4] = {{1, 4, 7, 5}, {3, 5, 0, 0}, {2, 4, 0, 0}, {1, 3, 6, 2}};

// Four work-groups in a row take the same words for the four quarters of C, and so share the cache.
KERNEL(ITEMS) strassen_reconstruct(C_PARAMETERS, __global const uint* restrict planes,
                                   __global const row_t* restrict a,
                                   __global const row_t* restrict b, int rows, int columns,
                                   int choice, double alpha) {
  const size_t id = get_group_id(0) / 4 * ITEMS + get_local_id(0);
  const int quarter = get_group_id(0) % 4;
#define TERM(i) planes[(7 * l + quarter_terms[quarter][i] - 1) * (get_global_size(0) / 4) + id]
  uint bytes[MOST_MODULI] = {0};
  UNROLL for (int l = 0; l < MOST_MODULI; l++)
    if (l < FEWEST_MODULI || l < FEWEST_MODULI + choice)
      bytes[l] = add_residues(TERM(0), 1, TERM(1), l);
  if (quarter_terms[quarter][2])
    UNROLL for (int l = 0; l < MOST_MODULI; l++)
      if (l < FEWEST_MODULI || l < FEWEST_MODULI + choice)
        bytes[l] = add_residues(add_residues(bytes[l], 1, TERM(2), l), -1, TERM(3), l);
  place_t place = locate_word(id, columns / 2);
  place.row += quarter / 2 * (rows / 2);
  place.column += quarter % 2 * (columns / 2);
  update_word(C_ARGUMENTS, bytes, a, b, place, choice, alpha);
}
