// All that the kernels use of CUDA beyond its keywords, thread indices, barrier and shuffle.
// The tests put a stand-in of the same name in its place, to run the kernels on a CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#define SPECC_UNROLL _Pragma("unroll")

namespace specc {

// d[16 x 8] += a[16 x 16] * b[16 x 8], with each matrix spread over the lanes of a warp.
#define SPECC_TILE_PRODUCT(type)                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpgroups = true;
#else
constexpr bool kHasWarpgroups = false;
#endif

// Starts d[64 x 64] += a[64 x 16] * b[16 x 64] for a warpgroup, which is four warps. Each holds 16
// rows of a, and of d as eight fragments. A row of `panel` is a column of b, or a row if kByRows.
#define SPECC_FRAGMENT(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define SPECC_PANEL_PRODUCT(type)                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                       \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,"    \
               "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, " \
               "%37;"                                                                            \
               : SPECC_FRAGMENT(0), SPECC_FRAGMENT(1), SPECC_FRAGMENT(2), SPECC_FRAGMENT(3),     \
                 SPECC_FRAGMENT(4), SPECC_FRAGMENT(5), SPECC_FRAGMENT(6), SPECC_FRAGMENT(7)      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_panel(panel)),         \
                 "n"(int{kByRows}))

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// PTX's matrix descriptor, for rows of 128 swizzled bytes. Eight rows take an aligned kilobyte.
__device__ inline uint64_t describe_panel(const uint4* start) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kStride = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kStride | 1 << 16 | (shared_address(start) / 16 & 0x3FFF);
}

// A uint32_t holds two 16-bit numbers, the first in its low half.
struct Fp16 {
  static __device__ uint32_t pack(float first, float second) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return pair.x | uint32_t{pair.y} << 16;
  }
  static __device__ float widen(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
  static __device__ void multiply(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    SPECC_TILE_PRODUCT("f16");
  }
  template <bool kByRows>
  static __device__ void start_product(float (*d)[4], const uint32_t (&a)[4], const uint4* panel) {
    SPECC_PANEL_PRODUCT("f16");
  }
};

struct Bf16 {
  static __device__ uint32_t pack(float first, float second) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return pair.x | uint32_t{pair.y} << 16;
  }
  static __device__ float widen(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }
  static __device__ void multiply(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    SPECC_TILE_PRODUCT("bf16");
  }
  template <bool kByRows>
  static __device__ void start_product(float (*d)[4], const uint32_t (&a)[4], const uint4* panel) {
    SPECC_PANEL_PRODUCT("bf16");
  }
};

#undef SPECC_TILE_PRODUCT
#undef SPECC_PANEL_PRODUCT

// Runs `start`, which starts a warpgroup's products into d, and waits for them.
template <int kFragments, class Start>
__device__ void warpgroup_products(float (&d)[kFragments][4], Start start) {
  auto pin = [&] {  // the compiler must not move a use of d into the products' time
    SPECC_UNROLL
    for (int n = 0; n < kFragments; ++n) asm volatile("" : SPECC_FRAGMENT(n) : : "memory");
  };
  pin();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin();
}

#undef SPECC_FRAGMENT

template <class T>
__device__ T& shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

// Four 8 x 8 matrices from shared memory. Lane 8 m + r names row r of matrix m.
__device__ inline void load_matrices(uint32_t (&m)[4], const uint4* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&m)[4], const uint4* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// Starts a copy from global to shared memory. Unless `wanted`, it reads nothing and writes zeros.
__device__ inline void start_copy(uint4* to, const uint4* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeft>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
  // A warpgroup's product reads shared memory by another path than the one that wrote it.
  if constexpr (kHasWarpgroups) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

// From sm_90 on, a kernel launched as `overlapped` may start once the one before it allows that.
// It must then wait before it touches anything that the earlier one does.
__device__ inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  cudaGetDevice(&device);  // a failure shows at the launch
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

struct Launch {
  dim3 blocks;
  int threads;
  size_t shared_bytes;
  void* stream;
  bool overlapped = false;

  // Returns null, or what went wrong.
  template <class... Arguments>
  const char* operator()(void (*kernel)(Arguments...), Arguments... arguments) const {
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = blocks;
    config.blockDim = threads;
    config.dynamicSmemBytes = shared_bytes;
    config.stream = static_cast<cudaStream_t>(stream);
    config.attrs = &overlap;
    config.numAttrs = overlapped && device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9;

    cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                              static_cast<int>(shared_bytes));
    if (status == cudaSuccess) status = cudaLaunchKernelEx(&config, kernel, arguments...);
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
  }
};

}  // namespace specc
