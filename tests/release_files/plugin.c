/* A kernel library written against the released header. Today's header must agree with these
 * definitions, and today's engine must call them as the release did.
 * Compile with -DTRANSPOSE_A=0|1 -DIMAGES=0|1. */
#include <stdio.h>

#include "caldgemm_plugin.h"

_Static_assert(CALDGEMM_KERNEL_GENERAL == 0 && CALDGEMM_KERNEL_ALPHA_ONE == 1 &&
                   CALDGEMM_KERNEL_HOST_MERGED == 2 && CALDGEMM_KERNEL_TRANSPOSITION == 3 &&
                   CALDGEMM_KERNEL_LINPACK == 4,
               "the kernel types");

#define TEXT(...) #__VA_ARGS__

static const char* source[] = {
    "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n",
#if IMAGES
    "#define OPERAND __read_only image2d_t\n",
    TEXT(double at(OPERAND image, int x, int y, int width) {
      const sampler_t exact = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
      const double2 pair = as_double2(read_imageui(image, exact, (int2)(x / 2, y)));
      return x % 2 ? pair.y : pair.x;
    }),
#else
    "#define OPERAND __global const double*\n",
    TEXT(double at(OPERAND array, int x, int y, int width) { return array[y * width + x]; }),
    TEXT(__kernel __attribute__((reqd_work_group_size(16, 16, 1))) void transposition(
        OPERAND source, __global double* target, int width, int height, int transpose) {
      for (int i = 0; i < 16; i++) {
        const int x = get_global_id(0) * 4 + i % 4, y = get_global_id(1) * 4 + i / 4;
        target[x * height + y] = source[y * width + x];
      }
    }),
#endif
    /* Each type assumes all that it may. */
    TEXT(__kernel __attribute__((reqd_work_group_size(4, 2, 1))) void dgemm(
        __global double* out, OPERAND a, OPERAND b, int columns, int rows, int depth, double alpha,
        double beta, int pitch, ulong offset) {
      if (TYPE == 1) alpha = 1;
      if (TYPE == 4) alpha = -1, beta = 1, depth = K;
      const int r = get_global_id(1), first = get_global_id(0) * 2;
      for (int c = first; c < first + 2; c++) {
        double sum = 0;
        for (int p = 0; p < depth; p++)
          sum += TRANSPOSE_A ? at(a, r, p, rows) * at(b, c, p, columns)
                             : at(a, p, r, depth) * at(b, p, c, depth);
        out[offset + r * pitch + c] = alpha * sum + beta * out[offset + r * pitch + c];
      }
    })};

static int initialized;

CALDGEMM_EXPORT int kernelLibInitialize(cl_platform_id platform) {
  size_t size;
  initialized = clGetPlatformInfo(platform, CL_PLATFORM_NAME, 0, NULL, &size) == CL_SUCCESS;
  return !initialized;
}

void kernelLibQuerySettings(int* tiling_x, int* tiling_y, bool* transposeA, bool* transposeB,
                            bool* texture_buffers, int* group_size_x, int* group_size_y,
                            int* min_tile_size, int* min_k) {
  *tiling_x = 2, *tiling_y = 1;
  *transposeA = TRANSPOSE_A, *transposeB = !TRANSPOSE_A, *texture_buffers = IMAGES;
  *group_size_x = 4, *group_size_y = 2;
  *min_tile_size = 8, *min_k = 4;
}

size_t suggestedMaxHeight(void) { return 128; }

cl_kernel kernelLibCreate(cl_context* context, int nDevices, cl_device_id* devices, int kernelType,
                          int k, int betazero) {
  if (!initialized || k != 1024 || betazero) return NULL;
  char options[64];
  snprintf(options, sizeof options, "-DTYPE=%d -DK=%d -DTRANSPOSE_A=%d", kernelType, k, TRANSPOSE_A);
  cl_program program =
      clCreateProgramWithSource(*context, sizeof source / sizeof *source, source, NULL, NULL);
  clBuildProgram(program, nDevices, devices, options, NULL, NULL);
  cl_kernel kernel = clCreateKernel(program, kernelType == 3 ? "transposition" : "dgemm", NULL);
  clReleaseProgram(program);
  return kernel;
}

size_t getAutoHeight(size_t m, size_t n, int nDevices, size_t k) {
  return m == 640 && n == 512 && nDevices == 1 && k == 256 ? 64 : 0;
}

void modHeight(size_t edge_tile, size_t gpu_extent) {}

void kernelLibTerminate(void) { initialized = 0; }
