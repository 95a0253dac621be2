// Rounds a row of activations to bytes, with one scale for each span of inputs.
//
// Both operands are scaled so that half a block's dot product fits in 16 bits. A "half" is the
// first or the second pair of every quad, which is what one 16-bit lane of a register multiplies.
// The compiler keeps each half of the weights within a Euclidean norm of 240 and `encode` keeps the
// activations' within 136, so by Cauchy-Schwarz the sum is at most 32640. A processor without a
// dot-product instruction can therefore widen once a block instead of once a multiply, and gets
// the same integers as one that has it. By the same bound, 64 nibbles' whole product fits in 16
// bits.
#pragma once

#include "kernels/linear.h"

namespace specc {
namespace {

constexpr int kQuads = kBlock / 4;

// The rounded inputs of one or two spans.
template <int Span>
struct alignas(Span > kPadding ? kCacheLine : 4) InputGroup {
  static constexpr int kBlocks = Span > kPadding ? Span / kBlock : kPadding / kBlock;
  int32_t quads[kBlocks][kQuads];
  // A sum that starts at a block starts at its offset, which cancels the weights' zero point.
  int32_t offsets[kBlocks];
  float scales[kBlocks * kBlock / Span];
  int16_t negated_sums[kBlocks];  // If the weights have grids: the sum of each one's inputs.
};

template <class Isa, int Span, int ZeroPoint, int GridSpan>
class QuantisedInputs {
 public:
  using Group = InputGroup<Span>;
  static constexpr int kBlocksPerSpan = Span / kBlock, kGroupBlocks = Group::kBlocks;
  // This many blocks are summed before the sum is widened or multiplied.
  static constexpr int kBlocksPerSum = GridSpan             ? GridSpan / kBlock
                                       : Isa::kSumsIn16Bits ? 1
                                                            : kBlocksPerSpan;

  static SPECC_INLINE void encode(const float* inputs, int blocks, Group* group, int64_t stride) {
    float scales[kEncodedInputs / kBlock];
    for (int block = 0; block < blocks; block += 4) {
      smallest_scales(inputs + block * kBlock, scales + block);
    }
    for (int first = 0; first < blocks; first += kBlocksPerSpan) {
      const int end = smaller(first + kBlocksPerSpan, blocks);
      float scale = 0, nan = 0;  // A NaN must reach the scale, since the bytes cannot hold it.
      for (int block = first; block < end; ++block) {
        scale = larger(scale, scales[block]), nan += 0 * scales[block];
      }
      Group& own = group[first / kGroupBlocks * stride];
      own.scales[first % kGroupBlocks / kBlocksPerSpan] = scale + nan;
      // Below this scale the squares underflow, so the span is taken to be zero.
      const float inverse = scale + nan > 1e-18f ? 1 / scale : 0;
      if (GridSpan)
        std::memset(own.negated_sums, 0, sizeof own.negated_sums);  // A span may be short.
      for (int block = first; block < end;) {
        const int place = block % kGroupBlocks;
        Ints sums = {};
        for (const int last = smaller(block + kBlocksPerSum, end); block < last; ++block) {
          sums += round_block(inputs + block * kBlock, inverse, own.quads[block % kGroupBlocks]);
        }
        const Ints halves = halves_of(sums);
        if (GridSpan) {
          own.negated_sums[place / kBlocksPerSum] = -(halves[0] + halves[2]);
        } else {
          own.offsets[place] = Isa::start_of_sums(halves[0] * -ZeroPoint, halves[2] * -ZeroPoint);
        }
      }
    }
  }

 private:
  using L = Lanes<Isa>;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  // Finds the smallest scale of each of four blocks. Each block takes four lanes.
  static SPECC_INLINE void smallest_scales(const float* blocks, float* scales) {
    // Rounding adds up to 2 to a half's norm, and up to 1 to a pair's sum of magnitudes. A pair
    // within 128 cannot saturate a 16-bit multiply-add with weights of up to 255.
    constexpr float kNormLimit = 136 - 2, kPairLimit = 128 - 1;
    SPECC_UNROLL for (int part = 0; part < L::kParts; ++part) {
      Floats squares = {}, pairs = {};
      SPECC_UNROLL for (int q = 0; q < kQuads; ++q) {
        const Floats x = load_quads<Floats>(blocks + part * L::kWidth / 4 * kBlock + 4 * q, kBlock);
        const Floats size = (Floats)((Ints)x & 0x7fffffff);
        squares += x * x;
        pairs = larger(pairs, size + swapped<1>(size));
      }
      squares += swapped<1>(squares);
      Floats norms;
      for (int lane = 0; lane < L::kWidth; ++lane) norms[lane] = __builtin_sqrtf(squares[lane]);
      const Floats halves = larger(pairs * (1 / kPairLimit), norms * (1 / kNormLimit));
      const Floats both = larger(halves, swapped<2>(halves)) + 0 * (norms + swapped<2>(norms));
      SPECC_UNROLL for (int lane = 0; lane < L::kWidth; lane += 4)* scales++ = both[lane];
    }
  }

  // Returns the sums of the bytes, lane by lane.
  static SPECC_INLINE Ints round_block(const float* block, float factor, int32_t* quads) {
    Ints sums = {};
    SPECC_UNROLL for (int i = 0; i < kBlock; i += L::kWidth) {
      const Ints bits = (Ints)(load_as<Floats>(block + i) * factor + kRounder);
      Isa::store_bytes(reinterpret_cast<int8_t*>(quads) + i, bits);
      sums += (Ints)((Unsigned<Ints>)bits << 24) >> 24;
    }
    return sums;
  }

  // Lane 0 of the result has the sum of the first half, and lane 2 that of the second.
  static SPECC_INLINE Ints halves_of(Ints sums) {
    if constexpr (L::kWidth > 8) sums += swapped<8>(sums);
    if constexpr (L::kWidth > 4) sums += swapped<4>(sums);
    return sums + swapped<1>(sums);
  }
};

}  // namespace
}  // namespace specc
