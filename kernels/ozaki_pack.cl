// Packing for the Ozaki scheme: the statistics, levels and residues of a panel, without FP64.
//
// Both kernels read the panel as a plain matrix [row][p], padded with zeros to `depth`, and write
// the planes of ozaki_common.cl. A work-item makes a chunk at a time, from pairs of elements that
// interleave with its neighbours'. That coalesces the loads, and permutes k alike in A and B.
//
// Parameters
//   NORM_LIMITS    for each choice, the bits of the float 0.49 P, the largest squared 2-norm
//   BYTE_WEIGHTS   for each modulus, 256^i mod p in the bytes of two words, and -2^63 mod p

#define FRACTION ((1UL << 52) - 1)
#define KEY_BIAS (1023 + 256)
#define KEY_EXPONENT 0xFFF00000u
#define SLACK (1 + 0x1p-7f)  // covers every rounding error of the certificate itself

__constant int norm_limits[CHOICES] = NORM_LIMITS;
__constant uint byte_weights[MOST_MODULI][3] = BYTE_WEIGHTS;

INLINE void load_chunk(ulong* bits, __global const ulong2* copy, size_t row, int chunk, int depth) {
  copy += (row * depth + chunk / CHUNKS * STEP) / 2 + chunk % CHUNKS;
  UNROLL for (int i = 0; i < 8; i++) {
    const ulong2 pair = copy[i * CHUNKS];
    bits[2 * i] = pair.x;
    bits[2 * i + 1] = pair.y;
  }
}

INLINE size_t plane_index(size_t row, int chunk, int depth) {
  const size_t slab = row / STRIP * (depth / STEP) + chunk / CHUNKS;
  return slab * SLAB + swizzled(row % STRIP, chunk % CHUNKS);
}

// The magnitude of a double is significand * 2^exponent.
INLINE ulong significand(ulong bits) {
  return (bits & FRACTION) | (ulong)(bits << 1 >> 53 != 0) << 52;
}

INLINE int exponent(ulong bits) { return max((int)(bits >> 52) & 2047, 1) - 1075; }

// A key is a magnitude, rounded down, with 12 bits of exponent and 20 of fraction. Keys have no
// subnormals and compare as integers, Inf and NaN included. Only zero has the key 0.
INLINE uint key_of(ulong bits) {
  const uint high = (uint)(bits >> 32) & 0x7FFFFFFF;
  if (high >> 20) return high + (256 << 20);
  const ulong fraction = bits & FRACTION;
  const int zeros = (int)clz(fraction) - 11;
  return fraction ? (uint)(fraction << zeros >> 32) + ((256 - zeros) << 20) : 0;
}

// A key as a float, in units of the peak's power of two. What would underflow is rounded down.
INLINE float relative(uint key, uint peak) {
  const uint least = (peak & KEY_EXPONENT) - (127 << 20);
  return as_float((max(key, least) - least) << 3);
}

INLINE float power_of_two(int exponent) { return as_float((exponent + 127) << 23); }

// The norms of part of a row. The sums are relative to the peak, so they cannot overflow.
typedef struct {
  uint peak, nonzeros;
  int lowest_bit;  // the exponent of the lowest bit that is set in any entry
  float sum, squares;
} norms_t;

INLINE norms_t no_norms(void) {
  const norms_t none = {0, 0, 1024, 0, 0};
  return none;
}

INLINE norms_t merge_norms(norms_t a, norms_t b) {
  const uint peak = max(a.peak, b.peak);
  const float x = relative(a.peak & KEY_EXPONENT, peak), y = relative(b.peak & KEY_EXPONENT, peak);
  const norms_t both = {peak, a.nonzeros + b.nonzeros, min(a.lowest_bit, b.lowest_bit),
                        a.sum * x + b.sum * y, a.squares * x * x + b.squares * y * y};
  return both;
}

// The norms of a chunk. The upper halves of its keys go to `saved`.
INLINE norms_t measure_chunk(const ulong* bits, __global uint4* saved) {
  norms_t norms = no_norms();
  uint keys[16];
  UNROLL for (int i = 0; i < 16; i++) {
    keys[i] = key_of(bits[i]);
    norms.peak = max(norms.peak, keys[i]);
    norms.nonzeros += keys[i] != 0;
    const ulong digits = bits[i] | 1UL << 52;
    const int lowest_bit = exponent(bits[i]) + 63 - (int)clz(digits & -digits);
    if (keys[i]) norms.lowest_bit = min(norms.lowest_bit, lowest_bit);
  }
  chunk_t halves[2] = {{{0}}};
  UNROLL for (int i = 0; i < 16; i++) {
    const float magnitude = relative(keys[i], norms.peak);
    norms.sum += magnitude;
    norms.squares += magnitude * magnitude;
    halves[i / 8].word[i / 2 % 4] |= keys[i] >> 16 << i % 2 * 16;
  }
  UNROLL for (int i = 0; i < 2; i++) saved[i] = halves[i].whole;
  return norms;
}

// `scale` turns the norms into levels. `total` and `squares` are sums of the clamped levels.
INLINE row_t describe_row(norms_t norms, float scale, ulong total, ulong squares, int raw_depth) {
  row_t row = zero_row();
  if (!norms.nonzeros) return row;
  const int top = (int)(norms.peak >> 20) - KEY_BIAS;
  row.finite = top < 1024;
  row.level = 1.0f / total;
  row.norm1 = norms.sum * scale * row.level;
  row.peak = relative(norms.peak, norms.peak) * scale * row.level;
  row.spread = sqrt((float)(raw_depth * squares - total * total)) * row.level * (1 + 0x1p-18f);
  row.nonzeros = norms.nonzeros;
  row.tau = fmin(sqrt(row.nonzeros - 1), (row.nonzeros - 1) / 4);
  UNROLL for (int choice = 0; choice < CHOICES; choice++) {
    const int room = (norm_limits[choice] - as_int(norms.squares)) >> 24;  // half the binary log
    row.shift[choice] = room - top;
    // An entry moves by less than 1. Only the last choice runs without a spare modulus, which makes
    // that 1/8, so the others may count it as 1/2.
    const int halved = choice < CHOICES - 1;
    if (norms.lowest_bit + row.shift[choice] < 0)
      row.rounding[choice] = SLACK * power_of_two(52 - halved - room) * scale * row.level;
  }
  return row;
}

// A work-group takes one row: first its norms, and then its levels, which depend on them.
// `keys` is scratch memory of 2 bytes an element, which spares a second pass over the doubles.
KERNEL(ITEMS) statistics(__global const ulong2* restrict copy, __global uint4* restrict keys,
                         __global uint4* restrict levels, __global row_t* restrict rows, int depth,
                         int raw_depth) {
  LOCAL_ARRAY norms_t parts[ITEMS];
  LOCAL_ARRAY uint moments[2];
  const size_t row = get_group_id(0);
  const int item = get_local_id(0);
  keys += row * (depth / 8);

  norms_t norms = no_norms();
  for (int chunk = item; chunk < depth / 16; chunk += ITEMS) {
    ulong bits[16];
    load_chunk(bits, copy, row, chunk, depth);
    norms = merge_norms(norms, measure_chunk(bits, keys + 2 * chunk));
  }
  parts[item] = norms;
  if (item < 2) moments[item] = 0;
  for (int span = ITEMS / 2; span; span /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < span) parts[item] = merge_norms(parts[item], parts[item + span]);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  norms = parts[0];

  // The mean nonzero lies at 16 to 32 levels. Clamping keeps the large entries out of the spread.
  const float mean = norms.nonzeros ? norms.sum / norms.nonzeros : 1;
  const float scale = power_of_two(4 + 127 - (as_int(mean) >> 23));
  const uint ceiling = (uint)(1.25f * mean * scale) + 1;
  uint total = 0, squares = 0;
  for (int chunk = item; chunk < depth / 16; chunk += ITEMS) {
    chunk_t halves[2], bytes = {{0}};
    UNROLL for (int i = 0; i < 2; i++) halves[i].whole = keys[2 * chunk + i];
    UNROLL for (int i = 0; i < 16; i++) {
      const uint key = halves[i / 8].word[i / 2 % 4] >> i % 2 * 16 << 16;
      const uint level = min((uint)(relative(key, norms.peak) * scale), 255u);
      const uint clamped = min(level, ceiling);
      bytes.word[i / 4] |= level << i % 4 * 8;
      total += clamped;
      squares += clamped * clamped;
    }
    levels[plane_index(row, chunk, depth)] = bytes.whole;
  }
  atomic_add(&moments[0], total);
  atomic_add(&moments[1], squares);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item == 0) rows[row] = describe_row(norms, scale, moments[0], moments[1], raw_depth);
}

// A fraction of 32 bits that looks random, and depends only on an entry's place along k.
INLINE uint dither(uint p) {
  const uint mixed = (p + 1) * 0x9E3779B9u;
  return (mixed ^ mixed >> 15) * 0x85EBCA6Bu;
}

// A double times 2^shift as an integer, plus 2^63. Its magnitude gains the dither of its place p,
// and is rounded down. To nearest, equal entries would all err alike, and their errors add up.
INLINE ulong biased_integer(ulong bits, int shift, uint p) {
  const int left = exponent(bits) + shift, right = min(-left, 63);
  ulong magnitude = significand(bits);
  if (left >= 0)
    magnitude <<= min(left, 63);
  else
    magnitude = (magnitude + ((ulong)dither(p) << 32 >> (64 - right))) >> right;
  return (1UL << 63) + (bits >> 63 ? -magnitude : magnitude);
}

// The residues of four biased integers for the l-th modulus, as the bytes of a word.
INLINE uint four_residues(const ulong* integers, int l) {
  uint word = 0;
  UNROLL for (int i = 0; i < 4; i++) {
    const uint low = dot4(integers[i], byte_weights[l][0], byte_weights[l][2]);
    word |= reduce(dot4(integers[i] >> 32, byte_weights[l][1], low), l) << i * 8;
  }
  return word;
}

// A work-item makes one chunk of every plane, and a work-group's chunks lie together.
KERNEL(ITEMS) residues(__global const ulong2* restrict copy, __global const row_t* restrict rows,
                       __global uint4* restrict planes, int depth, int choice) {
  const size_t id = get_global_id(0);
  const uint slab = id / SLAB, steps = depth / STEP;
  const size_t row = slab / steps * STRIP + id % SLAB / CHUNKS;
  const int chunk = slab % steps * CHUNKS + id % CHUNKS, shift = rows[row].shift[choice];
  ulong integers[16];
  load_chunk(integers, copy, row, chunk, depth);
  const uint first = slab % steps * STEP + id % CHUNKS * 2;
  UNROLL for (int i = 0; i < 16; i++)
    integers[i] = biased_integer(integers[i], shift, first + i / 2 * 2 * CHUNKS + i % 2);

  planes += plane_index(row, chunk, depth);
  for (int l = 0; l < FEWEST_MODULI + choice; l++) {
    chunk_t bytes;
    UNROLL for (int i = 0; i < 4; i++) bytes.word[i] = four_residues(integers + 4 * i, l);
    planes[l * get_global_size(0)] = bytes.whole;
  }
}
