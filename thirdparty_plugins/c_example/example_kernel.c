/* The host side of a kernel plugin: it describes example_kernel.cl, and builds it on request. */
#include <stdio.h>
#include <stdlib.h>

#include "caldgemm_plugin.h"

enum {
  GROUP = 16, /* a work-group is GROUP x GROUP work-items */
  ITEM = 4,   /* a work-item computes ITEM x ITEM elements of C */
  STEP = 16   /* steps of k that are held in local memory at once */
};

/* The assembler embeds the OpenCL source, so the library is the only file to ship. */
__asm__(".pushsection .rodata\n"
        "kernel_source: .incbin \"example_kernel.cl\"\n"
        ".byte 0\n"
        ".popsection");
extern const char kernel_source[] __attribute__((visibility("hidden")));

static cl_program program;

static void print_build_log(cl_program failed, cl_device_id device) {
  size_t size = 0;
  clGetProgramBuildInfo(failed, device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
  char* log = calloc(size + 1, 1);
  if (!log) return;
  clGetProgramBuildInfo(failed, device, CL_PROGRAM_BUILD_LOG, size, log, NULL);
  fprintf(stderr, "%s\n", log);
  free(log);
}

static cl_program build(cl_context context, int device_count, const cl_device_id* devices) {
  char options[64];
  snprintf(options, sizeof options, "-DGROUP=%d -DITEM=%d -DSTEP=%d", GROUP, ITEM, STEP);
  const char* source = kernel_source;
  cl_int status;
  cl_program built = clCreateProgramWithSource(context, 1, &source, NULL, &status);
  if (built) status = clBuildProgram(built, device_count, devices, options, NULL, NULL);
  if (status == CL_SUCCESS) return built;

  fprintf(stderr, "example_kernel.cl does not build: OpenCL status %d\n", status);
  if (built) {
    for (int i = 0; i < device_count; i++) print_build_log(built, devices[i]);
    clReleaseProgram(built);
  }
  return NULL;
}

int kernelLibInitialize(cl_platform_id platform) {
  (void)platform;
  return 0;
}

void kernelLibQuerySettings(int* tiling_x, int* tiling_y, bool* transposeA, bool* transposeB,
                            bool* texture_buffers, int* group_size_x, int* group_size_y,
                            int* min_tile_size, int* min_k) {
  *tiling_x = *tiling_y = ITEM;
  *transposeA = true;
  *transposeB = false;
  *texture_buffers = false;
  *group_size_x = *group_size_y = GROUP;
  *min_tile_size = GROUP * ITEM;
  *min_k = STEP;
}

size_t suggestedMaxHeight(void) { return 4096; }

cl_kernel kernelLibCreate(cl_context* context, int nDevices, cl_device_id* devices, int kernelType,
                          int k, int betazero) {
  (void)k, (void)betazero; /* hints, which a general kernel does not need */
  if (kernelType > CALDGEMM_KERNEL_LINPACK) return NULL;
  if (!program) program = build(*context, nDevices, devices);
  if (!program) return NULL;
  const char* name = kernelType == CALDGEMM_KERNEL_TRANSPOSITION ? "transposition" : "dgemm";
  return clCreateKernel(program, name, NULL);
}

size_t getAutoHeight(size_t m, size_t n, int nDevices, size_t k) {
  (void)m, (void)n, (void)nDevices, (void)k;
  return 0;
}

void modHeight(size_t edge_tile, size_t gpu_extent) { (void)edge_tile, (void)gpu_extent; }

void kernelLibTerminate(void) {
  if (program) clReleaseProgram(program);
  program = NULL;
}
