// Turns stored weights into 16-bit numbers. docs/bundle.md has the layouts.
#pragma once

#include "kernels/common.cuh"

namespace specc {

// 16 bytes of a matrix's row, which lie within one block of weights.
template <class Half, int kBits>
struct Piece {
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
    if constexpr (kBits <= Half::kFractionBits) {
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
