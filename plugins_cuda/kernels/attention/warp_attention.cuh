// One warp's online softmax, held in the tensor cores' fragments.
//
// A band is 16 queries. Of a 16 x 8 fragment, lane 4 r + c holds columns 2 c and 2 c + 1 of the
// rows r and r + 8. So a lane has a part of two queries of each band, which are its `own` ones.
#pragma once

#include "kv_tile.cuh"
#include "partial.cuh"

namespace specc {

constexpr int kBandQueries = 16;

// With two bands, each key and value that is read from shared memory serves twice as many queries.
template <class Half, int kSize, int kBands>
class WarpAttention {
  using Shape = HeadShape<kSize>;
  static constexpr int kEntries = Shape::kTileEntries, kColumnSize = Shape::kColumnSize;
  static constexpr int kOwn = 2 * kBands;
  using Scores = float[kBands][kEntries / 8][4];

 public:
  static constexpr int kQueries = kBands * kBandQueries;

  // The warp takes the block's queries from `first` on, as far as there are any before `end`.
  __device__ WarpAttention(int first, int end, int column)
      : first_(first), end_(end), column_(column) {}

  __device__ bool is_idle() const { return first_ >= end_; }

  __device__ void clear() {
    SPECC_UNROLL
    for (int own = 0; own < kOwn; ++own) {
      peaks_[own] = kNoScore, total_weights_[own] = 0;
      SPECC_UNROLL
      for (int i = 0; i < kColumnSize / 4; ++i) weighted_value(own, i) = 0;
    }
  }

  // Takes in a tile, whose first entry has this position. `span_of` says what each query sees.
  template <class Queries, class SpanOf>
  __device__ void attend(const TreeAttention& call, Queries& queries, KvTile<kSize>& tile,
                         int position, SpanOf span_of) {
    Scores scores = {};
    score(scores, queries, tile);
    SPECC_UNROLL
    for (int own = 0; own < kOwn; ++own) {
      float weights[kEntries / 4];
      SPECC_UNROLL
      for (int i = 0; i < kEntries / 4; ++i) weights[i] = own_score(scores, own, i);
      to_weights(call, own, weights, position, span_of(query(own)));
      SPECC_UNROLL
      for (int i = 0; i < kEntries / 4; ++i) own_score(scores, own, i) = weights[i];
    }
    add_values(scores, tile);
  }

  // `partial_of` gives each query's place in the workspace.
  template <class PartialOf>
  __device__ void merge(PartialOf partial_of) {
    SPECC_UNROLL
    for (int own = 0; own < kOwn; ++own) {
      if (query(own) >= end_) continue;
      const Partial<kColumnSize>& part = *partial_of(query(own));
      const auto* pairs = reinterpret_cast<const float2*>(part.weighted_values) + lane_index() % 4;
      const Merge merge(peaks_[own], part.peak);
      peaks_[own] = merge.peak, total_weights_[own] = merge(total_weights_[own], part.total_weight);
      SPECC_UNROLL
      for (int n = 0; n < kColumnSize / 8; ++n) {
        const float2 pair = pairs[4 * n];
        weighted_value(own, 2 * n) = merge(weighted_value(own, 2 * n), pair.x);
        weighted_value(own, 2 * n + 1) = merge(weighted_value(own, 2 * n + 1), pair.y);
      }
    }
  }

  template <class PartialOf>
  __device__ void save(PartialOf partial_of) {
    __syncwarp();  // Other lanes may still be reading the peak that this replaces.
    SPECC_UNROLL
    for (int own = 0; own < kOwn; ++own) {
      if (query(own) >= end_) continue;
      Partial<kColumnSize>& part = *partial_of(query(own));
      auto* pairs = reinterpret_cast<float2*>(part.weighted_values) + lane_index() % 4;
      SPECC_UNROLL
      for (int n = 0; n < kColumnSize / 8; ++n) {
        pairs[4 * n] = {weighted_value(own, 2 * n), weighted_value(own, 2 * n + 1)};
      }
      if (lane_index() % 4 == 0) part.peak = peaks_[own], part.total_weight = total_weights_[own];
    }
    __syncwarp();
  }

 private:
  __device__ int query(int own) const { return first_ + 8 * own + lane_index() / 4; }

  __device__ float& weighted_value(int own, int i) {
    return weighted_values_[own / 2][i / 2][own % 2 * 2 + i % 2];
  }

  static __device__ float& own_score(Scores& scores, int own, int i) {
    return scores[own / 2][i / 2][own % 2 * 2 + i % 2];
  }

  template <class Queries>
  __device__ void score(Scores& scores, Queries& queries, KvTile<kSize>& tile) const {
    const int lane = lane_index(), entry = lane % 8 + lane / 16 * 8;
    SPECC_UNROLL_BY_4
    for (int step = 0; step < kSize / 16; ++step) {
      uint32_t bands[kBands][4];
      SPECC_UNROLL
      for (int band = 0; band < kBands; ++band) {  // Spare rows repeat the last query.
        const int query = min(first_ + band * kBandQueries + lane % 16, end_ - 1);
        load_matrices(bands[band], queries.at(query, 2 * step + lane / 16));
      }
      SPECC_UNROLL
      for (int n = 0; n < kEntries / 8; n += 2) {
        uint32_t keys[4];
        load_matrices(keys, tile.parts[kKeys].at(entry + 8 * n, 2 * step + lane / 8 % 2));
        SPECC_UNROLL
        for (int band = 0; band < kBands; ++band) {
          Half::multiply(scores[band][n], bands[band], keys[0], keys[1]);
          Half::multiply(scores[band][n + 1], bands[band], keys[2], keys[3]);
        }
      }
    }
  }

  // Turns a query's scores into softmax weights, and rescales its earlier sums to the new peak.
  __device__ void to_weights(const TreeAttention& call, int own, float (&scores)[kEntries / 4],
                             int position, Span span) {
    if (call.softcap > 0) {
      const float sharpness = __fdividef(2 * call.scale, call.softcap);
      SPECC_UNROLL
      for (float& score : scores) score = 2 * sigmoid(score * sharpness) - 1;  // This is tanh.
    }
    const float scale = (call.softcap > 0 ? call.softcap : call.scale) * kLog2E;
    float peak = peaks_[own], total = 0;
    SPECC_UNROLL
    for (int i = 0; i < kEntries / 4; ++i) {
      const int key = position + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      scores[i] = key >= span.oldest && key < span.end ? scores[i] * scale : -INFINITY;
      peak = max(peak, scores[i]);
    }
    peak = reduce_lanes<4>(peak, Larger{});
    SPECC_UNROLL
    for (float& score : scores) total += score = power_of_two(score - peak);
    total = reduce_lanes<4>(total, Sum{});
    if (peak != peaks_[own]) {
      const float kept = power_of_two(peaks_[own] - peak);
      peaks_[own] = peak, total_weights_[own] *= kept;
      SPECC_UNROLL
      for (int i = 0; i < kColumnSize / 4; ++i) weighted_value(own, i) *= kept;
    }
    total_weights_[own] += total;
  }

  __device__ void add_values(const Scores& weights, KvTile<kSize>& tile) {
    const int entry = lane_index() % 16, chunk = column_ * kColumnSize / kChunk + lane_index() / 16;
    SPECC_UNROLL
    for (int step = 0; step < kEntries / 16; ++step) {
      uint32_t bands[kBands][4];
      SPECC_UNROLL
      for (int i = 0; i < 4 * kBands; ++i) {
        const float* pair = weights[i / 4][2 * step + i / 2 % 2] + i % 2 * 2;
        bands[i / 4][i % 4] = Half::pack(pair[0], pair[1]);
      }
      SPECC_UNROLL
      for (int n = 0; n < kColumnSize / 8; n += 2) {
        uint32_t values[4];
        load_matrices_transposed(values, tile.parts[kValues].at(entry + 16 * step, n + chunk));
        SPECC_UNROLL
        for (int band = 0; band < kBands; ++band) {
          Half::multiply(weighted_values_[band][n], bands[band], values[0], values[1]);
          Half::multiply(weighted_values_[band][n + 1], bands[band], values[2], values[3]);
        }
      }
    }
  }

  const int first_, end_, column_;
  float weighted_values_[kBands][kColumnSize / 8][4];
  float peaks_[kOwn], total_weights_[kOwn];
};

}  // namespace specc
