// What the kernels of the Ozaki scheme share. docs/accuracy.md has the method and its proof.
//
// A row is a row of op(A) or a column of op(B). A plane holds one unsigned byte for each element
// of a panel: its level, or its residue for one modulus. A plane is cut into slabs of STRIP rows
// by STEP of k, in the order [strip][step], and a slab into chunks of 16 bytes. A slab is stored
// as the tensor cores want it in local memory, swizzled, so a plain copy loads it.
//
// The product of two planes is a plane of fragments, in row-major order. A fragment is 16 x 32 of
// C in 32 chunks. Word j of chunk 4g + q holds C[g][c], C[g][c+1], C[g+8][c] and C[g+8][c+1], with
// c = 8j + 2q, which is the order in which the lanes of a warp hold their sums.
//
// A choice is 0, 1 or 2, for a product with 14, 15 or 16 moduli.
//
// Parameters
//   STRIP, STEP           the size of a slab; STEP is 64 or 128
//   DOT                   dot products of bytes: PTX, KHR (cl_khr_integer_dot_product) or PLAIN
//   ITEMS                 the size of a work-group in the kernels that multiply no planes
//   DIVISORS              for each modulus p, ceil(2^39 / p) and 2^32 - p
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

#define PLAIN 0
#define KHR 1
#define PTX 2

#define FEWEST_MODULI 14
#define MOST_MODULI 16
#define CHOICES 3
#define CHUNKS (STEP / 16)     // in a row of a slab
#define SLAB (STRIP * CHUNKS)  // chunks in a slab

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INLINE static inline __attribute__((always_inline))
#define KERNEL(items) __kernel __attribute__((reqd_work_group_size(items, 1, 1))) void

// cuda_prelude.cuh spells these in other ways. Copies to unaligned local memory are much slower.
#ifndef LOCAL_ARRAY
#define LOCAL_ARRAY __local
#define RESERVE_LOCAL_CHUNKS(kernel, count)  // announces the kernel's LOCAL_CHUNK_ARRAY
#define LOCAL_CHUNK_ARRAY(name, count) __local uint4 name[count] __attribute__((aligned(128)))
#define LOCAL_ADDRESS(pointer) ((uint)(size_t)(pointer))  // for PTX's shared state space
#endif

typedef union {
  uint word[4];
  uint4 whole;
} chunk_t;

typedef struct {
  int row, column;
} place_t;

// The statistics of a row. The unit of its floats is the sum T of the row's clamped levels.
typedef struct __attribute__((aligned(16))) {
  float norm1, peak;
  float spread;             // V / T, rounded up, where V^2 = k * (the sum of squares) - T^2
  float level;              // one level, 1 / T
  float nonzeros, tau;      // their count n, and min(sqrt(n - 1), (n - 1) / 4)
  float rounding[CHOICES];  // what E counts for an entry's rounding, over eps; 0 if exact
  int shift[CHOICES];       // the row becomes integers after it is scaled by 2^shift
  int finite, unused[3];
} row_t;

// A row of zeros. Its tau and its shifts are such that it never is the worst of several rows.
INLINE row_t zero_row(void) {
  const row_t row = {0, 0, 0, 0, 0, 1 << 16, {0, 0, 0}, {1 << 16, 0, -(1 << 16)}, 1, {0, 0, 0}};
  return row;
}

__constant uint divisors[MOST_MODULI][2] = DIVISORS;

// x modulo the l-th modulus, for x < 2^31.
INLINE uint reduce(uint x, int l) { return x + (mul_hi(x, divisors[l][0]) >> 7) * divisors[l][1]; }

// A chunk's place in its slab. Eight rows of one column of chunks fall into different banks.
INLINE int swizzled(int row, int chunk) {
  return row * CHUNKS + (chunk ^ row * CHUNKS / 8 % CHUNKS);
}

// sum plus the dot product of four bytes with four bytes.
INLINE uint dot4(uint a, uint b, uint sum) {
#if DOT == PTX
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#elif DOT == KHR
  sum += dot_4x8packed_uu_uint(a, b);
#else
  UNROLL for (int bit = 0; bit < 32; bit += 8) sum += (a >> bit & 255) * (b >> bit & 255);
#endif
  return sum;
}
