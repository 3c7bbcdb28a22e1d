// This is as much of OpenCL C as the kernels use, so that NVRTC compiles the same files.
//
// Parameters
//   LOCAL_LIMIT   the most bytes of local memory that a work-group can have
typedef unsigned int uint;
typedef unsigned long ulong;

#define __kernel extern "C" __global__
#define __global
#define __constant const __constant__
#define restrict __restrict__
#define reqd_work_group_size(x, y, z) launch_bounds((x) * (y) * (z))
#define GROUPS_AT_ONCE(groups, items) __launch_bounds__(items, groups)  // on one multiprocessor
#define SM90A ""

// A pointer has no address space in CUDA, so only an array is marked as local.
#define __local
#define LOCAL_ARRAY __shared__
#define LOCAL_ADDRESS(pointer) ((uint)__cvta_generic_to_shared(pointer))
// Above 48 KiB, local memory is given at the launch. The host reads its size off a symbol's.
#define LOCAL_CHUNK_ARRAY(name, count) extern __shared__ __align__(128) uint4 name[]
#define RESERVE_LOCAL_CHUNKS(kernel, count)                            \
  static_assert((count) * 16 <= LOCAL_LIMIT, "too much local memory"); \
  extern "C" { __device__ uint4 kernel##_local_memory[count]; }

#define ALONG(axis, triple) ((size_t)((axis) == 0 ? triple.x : (axis) == 1 ? triple.y : triple.z))
#define get_local_id(axis) ALONG(axis, threadIdx)
#define get_group_id(axis) ALONG(axis, blockIdx)
#define get_num_groups(axis) ALONG(axis, gridDim)
#define get_global_id(axis) (get_group_id(axis) * ALONG(axis, blockDim) + get_local_id(axis))
#define get_global_size(axis) (get_num_groups(axis) * ALONG(axis, blockDim))

#define barrier(fence) __syncthreads()
#define atomic_add atomicAdd
#define atomic_max atomicMax
#define mul_hi __umulhi
#define clz __clzll
#define as_int __float_as_int
#define as_float __uint_as_float
#define as_double __longlong_as_double
#define as_ulong(x) ((ulong)__double_as_longlong(x))

inline double2 operator+(double2 a, double2 b) { return {a.x + b.x, a.y + b.y}; }
inline double2 operator*(double a, double2 b) { return {a * b.x, a * b.y}; }
inline double2 operator*(double2 a, double b) { return b * a; }
inline void operator+=(double2& a, double2 b) { a = a + b; }
inline double4 operator+(double4 a, double4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}
inline double4 operator*(double a, double4 b) { return {a * b.x, a * b.y, a * b.z, a * b.w}; }
inline void operator+=(double4& a, double4 b) { a = a + b; }
