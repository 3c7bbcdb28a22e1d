// C = alpha * A * B + beta * C from the residues of A * B, by the Chinese remainder theorem.
//
// C is a window with any strides. The residues are the planes of fragments of ozaki_common.cl,
// padded to `columns`. A work-item takes one word of each plane, which is 2 x 2 of C. With the
// weights w, the exact product is sum(residue * w) - quotient * P. It is found in eight limbs of 16
// bits, modulo 2^128, and rounded once. Only alpha and beta need FP64.
//
// Parameters, each a list by choice. P and the weights are scaled by 2^z to 127 bits.
//   CRT_SHIFTS        z
//   CRT_WEIGHTS       [pair of moduli][limb], with the two weights' limbs in the halves of a word
//   CRT_COMPLEMENTS   the limbs of 2^128 - P
//   CRT_RECIPROCALS   2^156 / P

#define LIMBS 8

__constant int crt_shifts[CHOICES] = CRT_SHIFTS;
__constant uint crt_weights[CHOICES][MOST_MODULI / 2][LIMBS] = CRT_WEIGHTS;
__constant uint crt_complements[CHOICES][LIMBS] = CRT_COMPLEMENTS;
__constant uint crt_reciprocals[CHOICES] = CRT_RECIPROCALS;

// sum plus the dot product of the halves of a with the lower or the upper two bytes of b.
INLINE uint dot2(uint a, uint b, bool upper, uint sum) {
#if DOT == PTX
  if (upper)
    asm("dp2a.hi.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  else
    asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
#else
  if (upper) b >>= 16;
  return sum + (a & 0xFFFF) * (b & 255) + (a >> 16) * (b >> 8 & 255);
#endif
}

// The double nearest to a signed integer of 128 bits times 2^-shift. The certificate has proved
// that it does not overflow, and that it is exact if it is subnormal.
INLINE double nearest_double(ulong high, ulong low, int shift) {
  const ulong sign = high & 1UL << 63;
  if (sign) {
    low = -low;
    high = ~high + !low;
  }
  if (!high) {
    high = low;
    low = 0;
    shift += 64;
  }
  if (!high) return 0;
  const int zeros = clz(high), biased = 1022 + 127 - zeros - shift;
  const ulong top = high << zeros | low >> 1 >> (63 - zeros) | (low << zeros != 0);
  const ulong digits = (top >> 11) + ((((uint)top & 2047) + 1023 + ((uint)top >> 11 & 1)) >> 11);
  return as_double(sign | (biased >= 0 ? ((ulong)biased << 52) + digits : digits >> -biased));
}

INLINE double recombine(const uint* sums, int choice, int shift) {
  // The product is within 0.491 P of 0, so an estimate that is good to 2^-10 finds the quotient.
  const uint top = sums[LIMBS - 1] + (sums[LIMBS - 2] >> 16);
  const uint quotient = (mul_hi(top, crt_reciprocals[choice]) + (1 << 11)) >> 12;
  uint words[LIMBS / 2] = {0}, limb = 0;
  UNROLL for (int d = 0; d < LIMBS; d++) {
    limb = (limb >> 16) + sums[d] + quotient * crt_complements[choice][d];
    words[d / 2] |= (limb & 0xFFFF) << d % 2 * 16;
  }
  return nearest_double((ulong)words[3] << 32 | words[2], (ulong)words[1] << 32 | words[0],
                        shift + crt_shifts[choice]);
}

// The corner in C of the four elements in a plane's word with this number.
INLINE place_t locate_word(size_t id, int columns) {
  const uint fragment = id / 128, across = columns / 32, lane = id / 4 % 32;
  const place_t corner = {(int)(fragment / across * 16 + lane / 4),
                          (int)(fragment % across * 32 + id % 4 * 8 + lane % 4 * 2)};
  return corner;
}

// Only the elements within `height` and `width`, whose column - row is at most `diagonal`, change.
#define C_PARAMETERS                                                                            \
  __global double* c, long offset, long down, long across, int height, int width, int diagonal, \
      double beta
#define C_ARGUMENTS c, offset, down, across, height, width, diagonal, beta

// Update those four elements from their word for each modulus. Any congruent byte will do.
INLINE void update_word(C_PARAMETERS, const uint* bytes, __global const row_t* a,
                        __global const row_t* b, place_t place, int choice, double alpha) {
  c += offset + place.row * down + place.column * across;
  double2 pairs[2] = {{0, 0}, {0, 0}};
  int row_shifts[2], column_shifts[2], counts[2];
  bool is_pair[2];
  UNROLL for (int i = 0; i < 2; i++) {
    const int row = place.row + 8 * i;
    __global const double* const first = c + 8 * i * down;
    counts[i] = row < height ? min(width, row + diagonal + 1) - place.column : 0;
    is_pair[i] = counts[i] > 1 && across == 1 && (offset + row * down) % 2 == 0;
    if (beta != 0 && is_pair[i]) {
      pairs[i] = *(__global const double2*)first;
    } else if (beta != 0) {
      if (counts[i] > 0) pairs[i].x = first[0];
      if (counts[i] > 1) pairs[i].y = first[across];
    }
    row_shifts[i] = a[place.row + 8 * i].shift[choice];
    column_shifts[i] = b[place.column + i].shift[choice];
  }

  uint sums[4][LIMBS] = {{0}};
  UNROLL for (int l = 0; l < MOST_MODULI; l += 2)
    if (l < FEWEST_MODULI || choice) {
      const uint left = (bytes[l] & 0x00FF00FF) | (bytes[l + 1] << 8 & 0xFF00FF00);
      const uint right = (bytes[l] >> 8 & 0x00FF00FF) | (bytes[l + 1] & 0xFF00FF00);
      UNROLL for (int d = 0; d < LIMBS; d++)
        UNROLL for (int i = 0; i < 4; i++)
          sums[i][d] = dot2(crt_weights[choice][l / 2][d], i % 2 ? right : left, i / 2, sums[i][d]);
    }

  UNROLL for (int i = 0; i < 2; i++) {
    const double x = recombine(sums[2 * i], choice, row_shifts[i] + column_shifts[0]);
    const double y = recombine(sums[2 * i + 1], choice, row_shifts[i] + column_shifts[1]);
    pairs[i].x = alpha * x + beta * pairs[i].x;
    pairs[i].y = alpha * y + beta * pairs[i].y;
    __global double* const first = c + 8 * i * down;
    if (is_pair[i]) {
      *(__global double2*)first = pairs[i];
    } else {
      if (counts[i] > 0) first[0] = pairs[i].x;
      if (counts[i] > 1) first[across] = pairs[i].y;
    }
  }
}

KERNEL(ITEMS) reconstruct(C_PARAMETERS, __global const uint* restrict planes,
                          __global const row_t* restrict a, __global const row_t* restrict b,
                          int columns, int choice, double alpha) {
  const size_t id = get_global_id(0);
  const place_t place = locate_word(id, columns);
  if (place.column - (place.row + 8) > diagonal) return;
  // Every load comes before the arithmetic, so that all are in flight together.
  uint bytes[MOST_MODULI] = {0};
  UNROLL for (int l = 0; l < MOST_MODULI; l++)
    if (l < FEWEST_MODULI || l < FEWEST_MODULI + choice)
      bytes[l] = planes[l * get_global_size(0) + id];
  update_word(C_ARGUMENTS, bytes, a, b, place, choice, alpha);
}
