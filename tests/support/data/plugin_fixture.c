/* A kernel library that takes every liberty of CALDGEMM's interface. Macros choose its settings
 * and its faults. It declares the interface itself, as one built for CALDGEMM does. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "choices.h"

#define NOTE(...)                          \
  do {                                     \
    FILE* calls = fopen(CALLS_FILE, "a");  \
    fprintf(calls, __VA_ARGS__);           \
    fputc('\n', calls);                    \
    fclose(calls);                         \
  } while (0)

/* Not static: a second load of this library must not bind to the first one's. */
cl_program program;

int defined_nowhere(void);
int never_called(void) { return UNDEFINED_UNUSED ? defined_nowhere() : 0; }

int kernelLibInitialize(cl_platform_id platform) {
  NOTE("initialize");
  char name[256];
  if (clGetPlatformInfo(platform, CL_PLATFORM_NAME, sizeof name, name, NULL)) return 99;
  if (INITIALIZE_STATUS) puts("this platform will not do");
  return INITIALIZE_STATUS;
}

void kernelLibQuerySettings(int* tiling_x, int* tiling_y, bool* transposeA, bool* transposeB,
                            bool* texture_buffers, int* group_size_x, int* group_size_y,
                            int* min_tile_size, int* min_k) {
  NOTE("query");
  *tiling_x = TILING_X, *tiling_y = 1;
  *transposeA = TRANSPOSE_A, *transposeB = TRANSPOSE_B, *texture_buffers = IMAGES;
  *group_size_x = GROUP_X, *group_size_y = 2;
  *min_tile_size = MIN_TILE, *min_k = MIN_K;
}

size_t suggestedMaxHeight(void) { return MAX_HEIGHT; }

cl_kernel kernelLibCreate(cl_context* context, int nDevices, cl_device_id* devices, int kernelType,
                          int k, int betazero) {
  NOTE("create type=%d devices=%d k=%d betazero=%d", kernelType, nDevices, k, betazero);
  if (CRASHES) raise(SIGSEGV);
  while (HANGS) pause();
  if (UNDEFINED_USED) defined_nowhere();
  if (kernelType == REFUSED_TYPE) return NULL;
  if (!program) {
    char options[256], log[4096] = "";
    snprintf(options, sizeof options,
             "-DK=%d -DBETAZERO=%d -DTRANSPOSE_A=%d -DIMAGES=%d -DTILING_X=%d", k, betazero,
             TRANSPOSE_A, IMAGES, TILING_X);
    const char* source = SOURCE;
    cl_program built = clCreateProgramWithSource(*context, 1, &source, NULL, NULL);
    if (clBuildProgram(built, nDevices, devices, options, NULL, NULL)) {
      clGetProgramBuildInfo(built, devices[0], CL_PROGRAM_BUILD_LOG, sizeof log, log, NULL);
      printf("the log: %s\n", log);
      return NULL;
    }
    program = built;
  }
  const char* names[] = {"general", "alpha_one", "", TRANSPOSITION_NAME, "linpack"};
  return clCreateKernel(program, names[kernelType], NULL);
}

size_t getAutoHeight(size_t m, size_t n, int nDevices, size_t k) {
  NOTE("height m=%zu n=%zu devices=%d k=%zu", m, n, nDevices, k);
  return AUTO_HEIGHT;
}

#if !LACKS_MOD_HEIGHT
void modHeight(size_t over, size_t gpu) {}
#endif

void kernelLibTerminate(void) {
  NOTE("terminate");
  if (program) clReleaseProgram(program); /* and it stays dangling, since unloading comes next */
}
