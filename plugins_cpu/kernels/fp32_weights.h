// Layout fp32-p16: values [panels, blocks, kBlock inputs, kLanes outputs].
#pragma once

#include "kernels/linear.h"

namespace specc {
namespace {

template <class Isa>
struct Fp32Weights {
  static constexpr int kBlockValues = kBlock * kLanes, kBlockBytes = kBlockValues * sizeof(float);
  static constexpr int kTileRows = Isa::kFloatTileRows, kTilePanels = 1;

  static constexpr int kSpan = 0, kSpanHalves = 0;

  struct Group {
    static constexpr int kBlocks = kPadding / kBlock;
    float values[kPadding];
  };

  static SPECC_INLINE void encode(const float* inputs, int blocks, Group* group, int64_t stride) {
    for (int block = 0; block < blocks; block += Group::kBlocks, group += stride) {
      std::memcpy(group->values, inputs + block * kBlock, sizeof group->values);
    }
  }

  template <int Rows, int Panels>
  static SPECC_INLINE void tile(const Tile<Group>& tile, WeightPrefetcher& ahead) {
    const Group* group = tile.inputs;
    for (int block = 0; block < tile.blocks; block += Group::kBlocks, group += tile.input_stride) {
      const uint8_t* values = tile.values + block * kBlockBytes;
      multiply_add<Isa, Rows, Panels>(
          tile.sums, kTaskOutputs, kPadding, [&](int r, int64_t i) { return group[r].values[i]; },
          [&](int64_t i, int p) {
            if (p == 0 && i * Panels % kPanelsPerTask == 0) ahead.keep_pace<Panels>();
            return reinterpret_cast<const float*>(values + p * tile.stride) + i * kLanes;
          });
    }
  }

  static void unpack(const PackedMatrix& weights, int64_t output, int64_t count, float* to) {
    const float* panel =
        static_cast<const float*>(weights.values) + output / kLanes * weights.blocks * kBlockValues;
    for (int64_t i = 0; i < count; ++i) to[i] = panel[i * kLanes + output % kLanes];
  }
};

}  // namespace
}  // namespace specc
