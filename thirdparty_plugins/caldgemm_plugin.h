/* The C interface of a caldgemm kernel plugin. It is binary compatible with CALDGEMM's, so a
 * library built for either runs in both. docs/plugins.md is the guide.
 *
 * A plugin exports all seven functions below. caldgemm calls them one at a time, though not always
 * from the same thread, in this order:
 *
 *   kernelLibInitialize, kernelLibQuerySettings, suggestedMaxHeight
 *   kernelLibCreate, for each device and kernel type
 *   getAutoHeight, when it plans a product
 *   kernelLibTerminate, after it has released the kernels
 *
 * Each engine loads a private copy of the library for each OpenCL context, so globals may hold
 * that context's program. The library need not link OpenCL: the host's is in scope.
 *
 *
 * The DGEMM kernel computes C = alpha * A * B + beta * C for one tile:
 *
 *   __kernel void name(__global double* C, __global const double* A, __global const double* B,
 *                      int columns, int rows, int depth, double alpha, double beta,
 *                      int pitch, ulong offset)
 *
 *   global size   (columns / tiling_x, rows / tiling_y)
 *   local size    (group_size_x, group_size_y)
 *   C(r, c)       C[offset + r * pitch + c]
 *
 *                 with transposeA        with transposeB
 *   A(r, p)       A[p * rows + r]        A[r * depth + p]
 *   B(p, c)       B[p * columns + c]     B[c * depth + p]
 *
 * columns and rows are multiples of min_tile_size, and depth of min_k; caldgemm pads with zeros.
 * The kernel may read C when beta is 0, since C is cleared first.
 *
 * With texture_buffers, A and B are `__read_only image2d_t` (CL_RGBA, CL_UNSIGNED_INT32). Texel
 * (x, y) holds the bits of doubles 2x and 2x + 1 of row y of the array above. An image may be
 * larger than the array, which starts at (0, 0).
 *
 *
 * The transposition kernel, which runs only with -Ot, turns `height` rows of `width` doubles into
 * `width` rows of `height`:
 *
 *   __kernel void name(__global const double* source, __global double* target,
 *                      int width, int height, int transpose)
 *
 *   global size   (width / 4, height / 4); both sizes are multiples of 64
 *   local size    (16, 16)
 *
 * With texture_buffers the target is a `__write_only image2d_t`, and transpose may be 0, which
 * asks for a plain copy.
 */
#ifndef CALDGEMM_PLUGIN_H
#define CALDGEMM_PLUGIN_H

#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 120
#endif
#include <CL/cl.h>
#include <stdbool.h>
#include <stddef.h>

#define CALDGEMM_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* What a kernel may take for granted. One general kernel serves all the DGEMM types. */
enum caldgemm_kernel_type {
  CALDGEMM_KERNEL_GENERAL = 0,       /* nothing, not even k */
  CALDGEMM_KERNEL_ALPHA_ONE = 1,     /* alpha is 1 */
  CALDGEMM_KERNEL_HOST_MERGED = 2,   /* alpha is 1 and depth is k; only CALDGEMM asks for it */
  CALDGEMM_KERNEL_TRANSPOSITION = 3, /* the transposition kernel */
  CALDGEMM_KERNEL_LINPACK = 4        /* alpha is -1, beta is 1 and depth is k */
};

/* Returns 0, or anything else to refuse this platform. */
CALDGEMM_EXPORT int kernelLibInitialize(cl_platform_id platform);

/* Sets all nine. A work-item computes tiling_x columns by tiling_y rows. Exactly one of transposeA
 * and transposeB is true. min_tile_size is a multiple of tiling_x * group_size_x and of
 * tiling_y * group_size_y. */
CALDGEMM_EXPORT void kernelLibQuerySettings(int* tiling_x, int* tiling_y, bool* transposeA,
                                            bool* transposeB, bool* texture_buffers,
                                            int* group_size_x, int* group_size_y,
                                            int* min_tile_size, int* min_k);

/* The longest tile edge to use unless the user sets one, or 0 for no opinion. */
CALDGEMM_EXPORT size_t suggestedMaxHeight(void);

/* Returns a new kernel, which the host releases, built for all the devices. On failure, print the
 * reason and return NULL. betazero would allow a kernel to ignore beta; caldgemm always passes 0. */
CALDGEMM_EXPORT cl_kernel kernelLibCreate(cl_context* context, int nDevices, cl_device_id* devices,
                                          int kernelType, int k, int betazero);

/* The tile edge for an m by n product of depth k, or 0 to let the host choose. */
CALDGEMM_EXPORT size_t getAutoHeight(size_t m, size_t n, int nDevices, size_t k);

/* Must exist. Its arguments come by value, so it can change nothing, and caldgemm never calls it. */
CALDGEMM_EXPORT void modHeight(size_t edge_tile, size_t gpu_extent);

/* Releases what the library made. It is unloaded next. */
CALDGEMM_EXPORT void kernelLibTerminate(void);

#ifdef __cplusplus
}
#endif

#endif
