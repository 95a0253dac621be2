#pragma once

#include <cmath>

#include "calls.h"
#include "primitives.cuh"

namespace specc {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;
constexpr float kLog2E = 1.44269504f;

__host__ __device__ constexpr int ceil_div(int amount, int unit) {
  return (amount + unit - 1) / unit;
}

__device__ inline int clamp(int value, int low, int high) { return min(max(value, low), high); }
__device__ inline int lane_index() { return threadIdx.x % kWarp; }
__device__ inline int warp_index() { return threadIdx.x / kWarp; }

// An overlapped kernel calls this before it reads what the last kernel wrote, or writes anything.
// Since it waits first, at most two kernels ever run at once.
__device__ inline void take_turn() {
  wait_for_previous_kernel();
  allow_next_kernel();
}

// Calls `use` with Fp16 or Bf16.
template <class Use>
const char* with_half(Type type, Use use) {
  return type == Type::kFp16 ? use(Fp16{}) : use(Bf16{});
}

// Hands out the parts of a workspace. With a null start, it only measures them.
class Workspace {
 public:
  explicit Workspace(void* start) : start_(reinterpret_cast<uintptr_t>(start)) {}
  size_t bytes() const { return bytes_; }

  template <class T>
  T* take(size_t count) {
    T* part = reinterpret_cast<T*>(start_ + bytes_);
    bytes_ += (count * sizeof(T) + 255) / 256 * 256;
    return part;
  }

 private:
  uintptr_t start_;
  size_t bytes_ = 0;
};

// Combines a value over each group of kLanes neighbouring lanes.
template <int kLanes, class T, class Combine>
__device__ T reduce_lanes(T value, Combine combine) {
  SPECC_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Combines a value over a whole block. A barrier must come between two uses of one `per_warp`.
template <int kWarps, class T, class Combine>
__device__ T reduce_block(T value, T (&per_warp)[kWarps], Combine combine) {
  value = reduce_lanes<kWarp>(value, combine);
  if (lane_index() == 0) per_warp[warp_index()] = value;
  __syncthreads();
  return reduce_lanes<kWarps>(per_warp[threadIdx.x % kWarps], combine);
}

struct Larger {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

struct Smaller {
  __device__ int operator()(int a, int b) const { return min(a, b); }
};

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

// A rank orders logits, and then puts the lower index first. No index has the rank 0.
using Rank = unsigned long long;

__device__ inline Rank rank_of(float logit, int index) {
  const uint32_t bits = __float_as_uint(logit + 0.f);  // -0 ties with 0
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 1u << 31;
  return Rank{ordered} << 32 | static_cast<uint32_t>(~index);
}

__device__ inline int index_of(Rank rank) { return ~static_cast<uint32_t>(rank); }

}  // namespace specc
