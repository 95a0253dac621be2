// Attention over a part of the keys, in a form that merges with the other parts.
#pragma once

#include "common.cuh"

namespace specc {

constexpr float kNoScore = -1e30f;  // It is finite, so that two empty parts merge without a NaN.
constexpr int kSliceSize = 4;
constexpr int kMergeThreads = 128;

// One query's online softmax state. A key's weight is 2^(score - peak).
template <int kHeadSize>
struct alignas(16) Partial {
  float weighted_values[kHeadSize];
  float peak, total_weight;
  float padding[6];  // It puts neighbouring queries in different banks.
};

// One thread's share of a Partial.
struct Slice {
  float4 weighted_values{};
  float peak = kNoScore, total_weight = 0;

  template <int kHeadSize>
  __device__ void merge(const Partial<kHeadSize>& part, int slice) {
    const float4 theirs = reinterpret_cast<const float4*>(part.weighted_values)[slice];
    const float4 ours = weighted_values;
    const float top = max(peak, part.peak);
    const float kept = power_of_two(peak - top), added = power_of_two(part.peak - top);
    weighted_values = {ours.x * kept + theirs.x * added, ours.y * kept + theirs.y * added,
                       ours.z * kept + theirs.z * added, ours.w * kept + theirs.w * added};
    total_weight = total_weight * kept + part.total_weight * added;
    peak = top;
  }

  template <int kHeadSize>
  __device__ void save(Partial<kHeadSize>& part, int slice) const {
    reinterpret_cast<float4*>(part.weighted_values)[slice] = weighted_values;
    if (slice == 0) part.peak = peak, part.total_weight = total_weight;
  }

  template <class Half>
  __device__ void finish(uint16_t* head, int slice) const {
    const float share = total_weight > 0 ? __fdividef(1, total_weight) : 0;
    const auto [a, b, c, d] = weighted_values;
    reinterpret_cast<uint2*>(head)[slice] = {Half::pack(a * share, b * share),
                                             Half::pack(c * share, d * share)};
  }
};

// Merges the splits' results, which lie in the workspace as [rows, heads, splits].
template <class Half, int kHeadSize>
__global__ void __launch_bounds__(kMergeThreads) merge_splits(TreeAttention call, int splits) {
  constexpr int kSlices = kHeadSize / kSliceSize;
  const int thread = blockIdx.x * kMergeThreads + threadIdx.x;
  const int query = thread / kSlices, slice = thread % kSlices, row = query / call.heads;
  const bool live = row < call.rows && is_slot(call, call.slots[row]);
  wait_for_previous_kernel();
  if (!live) return;

  const auto* parts = static_cast<const Partial<kHeadSize>*>(call.workspace) + query * splits;
  Slice sum;
  for (int split = 0; split < splits; ++split) sum.merge(parts[split], slice);
  sum.finish<Half>(call.output + query * kHeadSize, slice);
}

}  // namespace specc
