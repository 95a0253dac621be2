// All that the kernels use of CUDA beyond its keywords, thread indices, barrier and shuffle.
// The tests put a stand-in of the same name in its place, to run the kernels on a CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

#define SPECC_UNROLL _Pragma("unroll")
#define SPECC_UNROLL_BY_4 _Pragma("unroll 4")
#define SPECC_NO_UNROLL _Pragma("unroll 1")

namespace specc {

// Computes d[16 x 8] += a[16 x 16] * b[16 x 8], with each matrix spread over a warp's lanes.
#define SPECC_TILE_PRODUCT(type)                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class To, class From>
__device__ To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A uint32_t holds two 16-bit numbers, the first in its low half.
struct Fp16 {
  static constexpr int kFractionBits = 10;
  static __device__ uint32_t pack(float first, float second) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return pair.x | uint32_t{pair.y} << 16;
  }
  static __device__ float widen(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
  // Returns (pair - offset) * scale, for both halves.
  static __device__ uint32_t rescale(uint32_t pair, uint32_t offset, uint32_t scale) {
    return same_bits<uint32_t>(
        __hmul2_rn(__hsub2_rn(same_bits<__half2>(pair), same_bits<__half2>(offset)),
                   same_bits<__half2>(scale)));
  }
  static __device__ void multiply(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    SPECC_TILE_PRODUCT("f16");
  }
};

struct Bf16 {
  static constexpr int kFractionBits = 7;
  static __device__ uint32_t pack(float first, float second) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return pair.x | uint32_t{pair.y} << 16;
  }
  static __device__ float widen(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }
  static __device__ uint32_t rescale(uint32_t pair, uint32_t offset, uint32_t scale) {
    using Pair = __nv_bfloat162;
    return same_bits<uint32_t>(__hmul2_rn(
        __hsub2_rn(same_bits<Pair>(pair), same_bits<Pair>(offset)), same_bits<Pair>(scale)));
  }
  static __device__ void multiply(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    SPECC_TILE_PRODUCT("bf16");
  }
};

#undef SPECC_TILE_PRODUCT

template <class T>
__device__ T& shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Loads four 8 x 8 matrices from shared memory. Lane 8 m + r names row r of matrix m.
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
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
}

// The same for the first `bytes` of one word. The rest of the word becomes zeros.
__device__ inline void start_word_copy(uint32_t* to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeft>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

__device__ inline uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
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
  cudaGetDevice(&device);  // A failure shows at the launch.
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

// Returns null, or an error message.
inline const char* copy_on_device(void* to, const void* from, size_t bytes, void* stream) {
  const cudaError_t status =
      cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream));
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

struct Launch {
  dim3 blocks;
  int threads;
  size_t shared_bytes;
  void* stream;
  bool overlapped = false;

  // Returns null, or an error message.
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
