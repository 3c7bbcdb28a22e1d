// Packing: rearrange one uploaded panel into the layout that a multiply kernel reads.
//
// A panel is `extent` rows of op(A), or columns of op(B), by `depth` steps of k. Element
// (x, p) of the source is x * source_pitch + p after `offset` if `depth_contiguous`, else
// p * source_pitch + x, so one kernel serves both storage orders and both transposes. The packed
// panel is `padded_extent` by `padded_depth`, and its padding is zero. The range's third dimension
// counts panels, which follow one another on both sides.
//
// Parameters
//   LAYOUT        one of the five below
//   STRIP         width of a strip, for the layouts that have strips
//   GROUP_ROWS    a work-group is PATCH x GROUP_ROWS work-items and moves one square patch
//   GUARDED_ONLY  leave out the variant for exact fits
//   EXACT_RANGE   build only the variant that runs on the unrounded range
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

// cuda_prelude.cuh spells this in another way.
#ifndef LOCAL_ARRAY
#define LOCAL_ARRAY __local
#endif

#define DEPTH_CONTIGUOUS 0   // a plain matrix, [x][p]
#define EXTENT_CONTIGUOUS 1  // a plain matrix, [p][x]
#define STRIPS 2             // [x / STRIP][p][x % STRIP]
#define FRAGMENTS_A 3        // strips, each slice of 8 p in the order that mma's lanes read
#define FRAGMENTS_B 4        //   (see tensor_core.cl)

inline size_t packed_index(uint x, uint p, uint padded_extent, uint padded_depth) {
#if LAYOUT == DEPTH_CONTIGUOUS
  return (size_t)x * padded_depth + p;
#elif LAYOUT == EXTENT_CONTIGUOUS
  return (size_t)p * padded_extent + x;
#else
  const size_t strip = (size_t)(x / STRIP) * STRIP * padded_depth;
  x %= STRIP;
#if LAYOUT == STRIPS
  return strip + (size_t)p * STRIP + x;
#elif LAYOUT == FRAGMENTS_A
  const uint lane = x % 16 / 2 * 4 + p % 8 / 2;
  return strip + (size_t)(p / 8) * 8 * STRIP + x / 16 * 128 + p % 2 * 64 + lane * 2 + x % 2;
#else
  return strip + (size_t)(p / 8) * 8 * STRIP + x * 8 + p % 8;
#endif
#endif
}

#define TO_OWN_PANEL                                                                       \
  source += offset + get_group_id(2) * (depth_contiguous ? extent : depth) * source_pitch; \
  packed += get_group_id(2) * padded_extent * padded_depth;

#ifdef EXACT_RANGE

// One work-item for each source element, unless the source has more rows than a range can have.
// The host zeroes the padding beforehand.
__kernel void pack_unrounded(__global const double* restrict source,
                             __global double* restrict packed, uint extent, uint depth,
                             uint padded_extent, uint padded_depth,
                             uint depth_contiguous, ulong offset, uint source_pitch) {
  TO_OWN_PANEL
  const uint along = get_global_id(0), height = depth_contiguous ? extent : depth;
  for (uint across = get_global_id(1); across < height; across += get_global_size(1)) {
    const uint x = depth_contiguous ? across : along, p = depth_contiguous ? along : across;
    packed[packed_index(x, p, padded_extent, padded_depth)] =
        source[(size_t)across * source_pitch + along];
  }
}

#else

#define PATCH 32

typedef struct {
  uint x, p;
} position_t;

// The place of a patch's i-th element in packed order. Writing in this order coalesces.
inline position_t patch_position(uint i) {
#if LAYOUT == DEPTH_CONTIGUOUS
  const position_t at = {i / PATCH, i % PATCH};
#elif LAYOUT == FRAGMENTS_A
  const position_t at = {i / 128 % 2 * 16 + i / 8 % 8 * 2 + i % 2,
                         i / 256 * 8 + i / 2 % 4 * 2 + i / 64 % 2};
#elif LAYOUT == FRAGMENTS_B
  const position_t at = {i / 8 % PATCH, i / 256 * 8 + i % 8};
#else
  const position_t at = {i % PATCH, i / PATCH};
#endif
  return at;
}

// Read along the source's rows, turn in local memory, write in packed order.
inline void move_patch(__global const double* restrict source, __global double* restrict packed,
                       uint extent, uint depth, uint padded_extent, uint padded_depth,
                       uint depth_contiguous, ulong offset, uint source_pitch,
                       __local double* patch, bool guarded) {
  TO_OWN_PANEL
  const uint pitch = PATCH + 1;  // odd, so that a column spreads over the banks
  const uint width = depth_contiguous ? depth : extent, height = depth_contiguous ? extent : depth;
  const uint patches_along = ((depth_contiguous ? padded_depth : padded_extent) + PATCH - 1) / PATCH;
  const uint left = get_group_id(0) % patches_along * PATCH;
  const uint top = get_group_id(0) / patches_along * PATCH;
  const uint along = get_local_id(0);

#pragma unroll
  for (uint pass = 0; pass < PATCH; pass += GROUP_ROWS) {
    const uint across = pass + get_local_id(1);
    const bool inside = !guarded || (top + across < height && left + along < width);
    patch[depth_contiguous ? across * pitch + along : along * pitch + across] =
        inside ? source[(size_t)(top + across) * source_pitch + left + along] : 0.0;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

#pragma unroll
  for (uint pass = 0; pass < PATCH; pass += GROUP_ROWS) {
    const position_t at = patch_position((pass + get_local_id(1)) * PATCH + along);
    const uint x = (depth_contiguous ? top : left) + at.x, p = (depth_contiguous ? left : top) + at.p;
    if (!guarded || (x < padded_extent && p < padded_depth))
      packed[packed_index(x, p, padded_extent, padded_depth)] = patch[at.x * pitch + at.p];
  }
}

#define PACK_KERNEL(name, guarded)                                                            \
  __kernel __attribute__((reqd_work_group_size(PATCH, GROUP_ROWS, 1))) void name(             \
      __global const double* restrict source, __global double* restrict packed, uint extent,  \
      uint depth, uint padded_extent, uint padded_depth,                                      \
      uint depth_contiguous, ulong offset, uint source_pitch) {                               \
    LOCAL_ARRAY double patch[PATCH * (PATCH + 1)];                                            \
    move_patch(source, packed, extent, depth, padded_extent, padded_depth, depth_contiguous,  \
               offset, source_pitch, patch, guarded);                                         \
  }

PACK_KERNEL(pack_guarded, true)
#ifndef GUARDED_ONLY
PACK_KERNEL(pack_exact_fit, false)  // whole patches and no padding
#endif

#endif
