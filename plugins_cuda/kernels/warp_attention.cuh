// One warp's online softmax for 16 queries, held in the tensor cores' fragments.
//
// Of a 16 x 8 fragment, lane 4 r + c holds columns 2 c and 2 c + 1 of the rows r and r + 8. Arrays
// of two below are for those two queries.
#pragma once

#include "kv_tile.cuh"
#include "partial.cuh"

namespace specc {

constexpr int kWarpQueries = 16;

// The warp handles kEntries entries of each tile.
template <class Half, int kHeadSize, int kEntries>
class WarpAttention {
  using Tile = KvTile<kHeadSize>;
  using Scores = float[kEntries / 8][4];

 public:
  static __device__ int own_query(int side) { return lane() / 4 + 8 * side; }

  __device__ void load_query(int side, const uint16_t* query, const uint32_t* mask, int oldest) {
    const uint32_t* pairs = reinterpret_cast<const uint32_t*>(query) + lane() % 4;
    masks_[side] = mask;
    oldest_[side] = oldest;
    SPECC_UNROLL
    for (int step = 0; step < kHeadSize / 16; ++step) {
      queries_[step][side] = pairs[8 * step];
      queries_[step][side + 2] = pairs[8 * step + 4];
    }
  }

  // Takes in the entries from `first` on, which lie in `tile`.
  __device__ void attend(Tile& tile, int first, Entries entries, float scale) {
    Scores scores = {};
    score(scores, tile, first % kTileEntries<kHeadSize>, scale * kLog2E);
    if (first + kEntries > entries.prefix_len || first < max(oldest_[0], oldest_[1])) {
      hide_unseen(scores, first, entries);
    }
    to_weights(scores);
    add_values(scores, tile, first % kTileEntries<kHeadSize>);
  }

  __device__ void save(Partial<kHeadSize> (&parts)[kWarpQueries]) const {
    SPECC_UNROLL
    for (int side = 0; side < 2; ++side) {
      Partial<kHeadSize>& part = parts[own_query(side)];
      auto* pairs = reinterpret_cast<float2*>(part.weighted_values) + lane() % 4;
      SPECC_UNROLL
      for (int n = 0; n < kHeadSize / 8; ++n) {
        pairs[4 * n] = {weighted_values_[n][2 * side], weighted_values_[n][2 * side + 1]};
      }
      const float total = reduce_lanes<4>(lane_weights_[side], Sum{});
      if (lane() % 4 == 0) part.peak = peaks_[side], part.total_weight = total;
    }
  }

 private:
  static __device__ int lane() { return threadIdx.x % kWarp; }

  __device__ void score(Scores& scores, Tile& tile, int first, float scale) const {
    const int entry = first + lane() % 8 + lane() / 16 * 8, chunk = lane() / 8 % 2;
    SPECC_UNROLL
    for (int step = 0; step < kHeadSize / 16; ++step) {
      SPECC_UNROLL
      for (int n = 0; n < kEntries / 8; n += 2) {
        uint32_t keys[4];
        load_matrices(keys, tile.at(Tile::kKeys, entry + 8 * n, 2 * step + chunk));
        Half::multiply(scores[n], queries_[step], keys[0], keys[1]);
        Half::multiply(scores[n + 1], queries_[step], keys[2], keys[3]);
      }
    }
    SPECC_UNROLL
    for (int i = 0; i < kEntries / 2; ++i) scores[i / 4][i % 4] *= scale;
  }

  __device__ void hide_unseen(Scores& scores, int first, Entries entries) const {
    SPECC_UNROLL
    for (int i = 0; i < kEntries / 2; ++i) {
      const int entry = first + i / 4 * 8 + lane() % 4 * 2 + i % 2;
      const int bit = entry - entries.prefix_len;
      const bool seen =
          bit < 0 || (entry < entries.end && masks_[i / 2 % 2][bit / 32] >> bit % 32 & 1);
      if (!seen || entry < oldest_[i / 2 % 2]) scores[i / 4][i % 4] = -INFINITY;
    }
  }

  // Turns scores into softmax weights, and rescales the earlier sums to the new peak.
  __device__ void to_weights(Scores& scores) {
    SPECC_UNROLL
    for (int side = 0; side < 2; ++side) {
      float peak = peaks_[side];
      SPECC_UNROLL
      for (int i = 0; i < kEntries / 4; ++i) peak = max(peak, scores[i / 2][2 * side + i % 2]);
      peak = reduce_lanes<4>(peak, Larger{});

      const float kept = power_of_two(peaks_[side] - peak);
      peaks_[side] = peak;
      lane_weights_[side] *= kept;
      SPECC_UNROLL
      for (int i = 0; i < kHeadSize / 4; ++i) weighted_values_[i / 2][2 * side + i % 2] *= kept;
      SPECC_UNROLL
      for (int i = 0; i < kEntries / 4; ++i) {
        float& score = scores[i / 2][2 * side + i % 2];
        score = power_of_two(score - peak);
        lane_weights_[side] += score;
      }
    }
  }

  __device__ void add_values(const Scores& weights, Tile& tile, int first) {
    const int entry = first + lane() % 16, chunk = lane() / 16;
    SPECC_UNROLL
    for (int step = 0; step < kEntries / 16; ++step) {
      const float *low = weights[2 * step], *high = weights[2 * step + 1];
      const uint32_t halves[4] = {Half::pack(low[0], low[1]), Half::pack(low[2], low[3]),
                                  Half::pack(high[0], high[1]), Half::pack(high[2], high[3])};
      SPECC_UNROLL
      for (int n = 0; n < kHeadSize / 8; n += 2) {
        uint32_t values[4];
        load_matrices_transposed(values, tile.at(Tile::kValues, entry + 16 * step, n + chunk));
        Half::multiply(weighted_values_[n], halves, values[0], values[1]);
        Half::multiply(weighted_values_[n + 1], halves, values[2], values[3]);
      }
    }
  }

  uint32_t queries_[kHeadSize / 16][4];
  const uint32_t* masks_[2];
  int oldest_[2];
  float weighted_values_[kHeadSize / 8][4] = {};
  float peaks_[2] = {kNoScore, kNoScore};
  float lane_weights_[2] = {};  // This lane's part of the total weight.
};

}  // namespace specc
