// Turns stored weights into 16-bit numbers. docs/bundle.md has the layouts.
#pragma once

#include "kernels/common.cuh"

namespace specc {

enum class Format { kHalves, kInt8, kInt4, kFp4 };

// 16 bytes of a matrix's row, which lie within one block of weights.
template <class Half, Format kFormat>
struct Piece {
  static constexpr int kBits = kFormat == Format::kHalves ? 16 : kFormat == Format::kInt8 ? 8 : 4;
  static constexpr int kInputs = 128 / kBits, kChunks = kInputs / kChunk;
  uint4 bits;
  uint32_t scale;  // It is in both halves.

  __device__ uint4 chunk(int index) const {
    if constexpr (kBits == 16) {
      return bits;
    } else {
      return {pair(4 * index), pair(4 * index + 1), pair(4 * index + 2), pair(4 * index + 3)};
    }
  }

 private:
  // An integer in the low bits of a large power of two is a float, so no conversion is needed.
  __device__ uint32_t pair(int index) const {
    constexpr int kPerWord = 16 / kBits, kZero = 1 << (kBits - 1);
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    const uint32_t levels =
        words[index / kPerWord] >> index % kPerWord * kBits & ((1u << kBits) - 1) * 0x10001;
    if constexpr (kFormat == Format::kFp4) {
      // With its bits in a half's places, a float is too small by the difference of their biases.
      constexpr float kUnit = Half::kFractionBits == 10 ? 0x1p14f : 0x1p126f;
      const uint32_t small = (levels & 0x80008) << 12 | (levels & 0x70007)
                                                            << (Half::kFractionBits - 1);
      return Half::rescale(Half::rescale(small, 0, Half::pack(kUnit, kUnit)), 0, scale);
    } else if constexpr (kBits <= Half::kFractionBits) {
      constexpr float kBase = 1 << Half::kFractionBits;
      return Half::rescale(levels | Half::pack(kBase, kBase),
                           Half::pack(kBase + kZero, kBase + kZero), scale);
    } else {
      auto level = [](uint32_t low) {
        return __uint_as_float(0x4B000000 | low) - (0x1p23f + kZero);
      };
      return Half::rescale(Half::pack(level(levels & 0xFFFF), level(levels >> 16)), 0, scale);
    }
  }
};

}  // namespace specc
