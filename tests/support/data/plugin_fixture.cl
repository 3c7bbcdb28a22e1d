// The kernels of plugin_fixture.c. Each assumes all that its type allows, and reads C at beta 0.
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

#if IMAGES
#define OPERAND __read_only image2d_t
double element(OPERAND image, int x, int y, int width) {
  const sampler_t exact = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
  const double2 pair = as_double2(read_imageui(image, exact, (int2)(x / 2, y)));
  return x % 2 ? pair.y : pair.x;
}
#else
#define OPERAND __global const double*
double element(OPERAND array, int x, int y, int width) { return array[y * width + x]; }
#endif

#if TRANSPOSE_A
#define TERM element(a, r, p, height2) * element(b, c, p, height1)
#else
#define TERM element(a, p, r, width) * element(b, p, c, width)
#endif

#define DGEMM(name, ALPHA, BETA, DEPTH)                                                       \
  __kernel void name(__global double* out, OPERAND a, OPERAND b, int height1, int height2,    \
                     int width, double alpha, double beta, int pitch, ulong offset) {         \
    const int r = get_global_id(1), first = get_global_id(0) * TILING_X;                      \
    for (int c = first; c < first + TILING_X; c++) {                                          \
      double sum = 0;                                                                         \
      for (int p = 0; p < DEPTH; p++) sum += TERM;                                            \
      __global double* at = out + offset + r * pitch + c;                                     \
      *at = ALPHA * sum + (BETAZERO ? 0 : BETA) * *at;                                        \
    }                                                                                         \
  }

DGEMM(general, alpha, beta, width)
DGEMM(alpha_one, 1, beta, width)
DGEMM(linpack, -1, 1, K)

#if IMAGES
__kernel void transposition(__global const double* source, __write_only image2d_t target, int width,
                            int height, int transpose) {
  for (int i = 0; i < 8; i++) {
    const int x = get_global_id(0) * 4, y = get_global_id(1) * 4, pair = i % 2 * 2, line = i / 2;
    const int at = transpose ? (y + pair) * width + x + line : (y + line) * width + x + pair;
    const double2 texel = (double2)(source[at], source[at + (transpose ? width : 1)]);
    const int2 place = transpose ? (int2)((y + pair) / 2, x + line) : (int2)((x + pair) / 2, y + line);
    write_imageui(target, place, as_uint4(texel));
  }
}
#else
__kernel void transposition(__global const double* source, __global double* target, int width,
                            int height, int transpose) {
  for (int i = 0; i < 16; i++) {
    const int x = get_global_id(0) * 4 + i % 4, y = get_global_id(1) * 4 + i / 4;
    target[x * height + y] = source[y * width + x];
  }
}
#endif
