// This is as much of OpenCL C as kernels/ozaki_*.cl use, so that NVRTC can compile them.
typedef unsigned int uint;
typedef unsigned long ulong;

#define __kernel extern "C" __global__
#define __global
#define __local
#define __constant __constant__
#define restrict __restrict__
#define reqd_work_group_size(x, y, z) launch_bounds(x)
#define LOCAL_ARRAY __shared__
// Above 48 KiB, CUDA's local memory must be dynamic. OpenCL's driver takes the first 128 bytes.
#define LOCAL_CHUNK_ARRAY(name, count)                                      \
  static_assert(128 + (count) * 16 <= LOCAL_LIMIT, "too much local memory"); \
  extern __shared__ __align__(128) uint4 name[]
#define LOCAL_ADDRESS(pointer) ((uint)__cvta_generic_to_shared(pointer))
#define SM90A ""

#define get_local_id(axis) threadIdx.x
#define get_group_id(axis) blockIdx.x
#define get_num_groups(axis) gridDim.x
#define get_global_id(axis) ((size_t)blockIdx.x * blockDim.x + threadIdx.x)
#define get_global_size(axis) ((size_t)gridDim.x * blockDim.x)
#define barrier(fence) __syncthreads()
#define atomic_add atomicAdd
#define atomic_max atomicMax
#define mul_hi __umulhi
#define clz __clzll
#define as_int __float_as_int
#define as_float __uint_as_float
#define as_double __longlong_as_double
