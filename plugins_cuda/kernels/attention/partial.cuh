// Attention over a part of the keys, in a form that merges with the other parts.
#pragma once

#include "positions.cuh"

namespace specc {

constexpr float kNoScore = -1e30f;  // It is finite, so that two empty parts merge without a NaN.

// One query's online softmax state, for one column. A key's weight is 2^(score - peak).
template <int kColumnSize>
struct alignas(16) Partial {
  float weighted_values[kColumnSize];
  float peak, total_weight;
};

// The one formula that merges two parts. It is symmetric, and an empty part changes nothing.
struct Merge {
  float peak, ours, theirs;

  __device__ Merge(float our_peak, float their_peak)
      : peak(max(our_peak, their_peak)),
        ours(power_of_two(our_peak - peak)),
        theirs(power_of_two(their_peak - peak)) {}

  __device__ float operator()(float our, float their) const { return our * ours + their * theirs; }
};

// How far the shared tiles took a query.
struct alignas(16) Progress {
  int sequence, next_tile;
  int partials;  // The last holds one split, which may be unfinished. The first may hold several.
};

// What the first attention kernel leaves in the workspace for the second.
template <int kSize>
struct Partials {
  using Shape = HeadShape<kSize>;
  using Own = Partial<Shape::kColumnSize>;
  Progress* progress;  // [queries]
  Own* all;            // [queries, columns, room]
  int room;

  __device__ Own* of(size_t query, int column) const {
    return all + (query * Shape::kColumns + column) * room;
  }
};

}  // namespace specc
