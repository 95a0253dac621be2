// Layout fp32-p16: values [panels, blocks, kBlock inputs, kLanes outputs].
#pragma once

#include "kernels/linear.h"

namespace specc {
namespace {

template <class Isa>
struct Fp32Weights {
  static constexpr int kBlockValues = kBlock * kLanes;

  struct Block {
    float values[kBlock];
  };

  static SPECC_INLINE void encode(const float* inputs, Block& block) {
    std::memcpy(block.values, inputs, sizeof block.values);
  }

  static SPECC_INLINE void accumulate(const PackedMatrix& weights, int64_t panel,
                                      int64_t panel_stride, int64_t index, const Block* blocks,
                                      int rows, float* sums) {
    const size_t stride = panel_stride * weights.blocks * kBlockValues;
    const float* values =
        static_cast<const float*>(weights.values) + (panel * weights.blocks + index) * kBlockValues;
    for (int p = 0; p < kPanelsPerTask; ++p) {
      prefetch_next_block<kBlockValues * sizeof(float), 1>(values, stride * sizeof(float), p);
      for_each_tile<Isa::kFloatTileRows>(0, rows, [&](int row, auto tile) {
        multiply_add<Isa, tile.value>(
            sums + row * kTaskOutputs + p * kLanes, kTaskOutputs, blocks[row].values, kBlock,
            kBlock, [&](int64_t i, int) { return values + p * stride + i * kLanes; });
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
