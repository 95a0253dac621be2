// Layout fp32-p16: values [panels, blocks, kBlock inputs, kLanes outputs].
#pragma once

#include "kernels/linear.h"

namespace specc {
namespace {

template <class Isa>
struct Fp32Weights {
  static constexpr int kBlockValues = kBlock * kLanes, kBlockBytes = kBlockValues * sizeof(float);
  static constexpr int kTileRows = Isa::kFloatTileRows, kTilePanels = 1;

  struct Group {
    float values[kGroup];
  };

  static SPECC_INLINE void encode(const float* inputs, Group& group) {
    std::memcpy(group.values, inputs, sizeof group.values);
  }

  template <int Rows, int Panels>
  static SPECC_INLINE void tile(const Tile<Group>& tile, WeightPrefetcher& ahead) {
    const float* values =
        static_cast<const float*>(tile.weights.values) + tile.block * kBlockValues;
    for (int g = 0; g < tile.groups; ++g, values += kGroup * kLanes) {
      const float* inputs = tile.inputs[g * tile.input_stride].values;
      multiply_add<Isa, Rows, Panels>(
          tile.sums, kTaskOutputs, inputs, kGroup, kGroup, [&](int64_t i, int p) {
            if (p == 0 && i * Panels % kPanelsPerTask == 0) ahead.keep_pace<Panels>();
            return values + p * tile.block_stride * kBlockValues + i * kLanes;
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
