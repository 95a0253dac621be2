#pragma once

#include <cmath>

#include "api.h"
#include "primitives.cuh"

namespace specc {

constexpr int kWarp = 32;
constexpr int kChunk = 8;  // A uint4, the unit of every copy, holds this many 16-bit numbers.
constexpr unsigned kAllLanes = ~0u;
constexpr float kLog2E = 1.44269504f;

__host__ __device__ constexpr int ceil_div(int amount, int unit) {
  return (amount + unit - 1) / unit;
}

// This many threads share a head, one for each chunk. It is a power of two, so some may be idle.
template <int kHeadSize>
constexpr int kHeadLanes = (kHeadSize == 96 ? 128 : kHeadSize) / kChunk;

__device__ inline int clamp(int value, int low, int high) { return min(max(value, low), high); }

__device__ inline bool is_slot(const TreeAttention& call, int slot) {
  return slot >= 0 && slot / kPageSize < call.pages;
}

// Points to one head's keys in a page, which its values follow.
template <int kHeadSize>
__device__ uint4* head_page(const TreeAttention& call, int page, int kv_head) {
  const size_t index = static_cast<size_t>(page) * call.kv_heads + kv_head;
  return reinterpret_cast<uint4*>(call.kv_pages + index * 2 * kPageSize * kHeadSize);
}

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
  if (threadIdx.x % kWarp == 0) per_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return reduce_lanes<kWarps>(per_warp[threadIdx.x % kWarps], combine);
}

struct Larger {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

}  // namespace specc
