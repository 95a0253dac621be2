// Layout int8-p16-g64: values [panels, blocks, 8 quads, kLanes outputs, 4 inputs], stored plus 128.
// Layout int4-p16-g32: the same, stored plus 8, with quads 4 to 7 in the high nibbles of 0 to 3.
//
// Both operands are scaled so that half a block's dot product fits in 16 bits. A "half" is the
// first or the second pair of every quad, which is what one 16-bit lane of a register multiplies.
// The compiler keeps each half of the weights within a Euclidean norm of 240 and `encode` keeps the
// activations' within 136, so by Cauchy-Schwarz the sum is at most 32640. A processor without a
// dot-product instruction can therefore widen once a block instead of once a multiply, and gets
// the same integers as one that has it.
#pragma once

#include "kernels/linear.h"

namespace specc {
namespace {

template <class Isa, int Bits>
struct QuantisedWeights {
  using L = Lanes<Isa>;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  static constexpr int kQuads = kBlock / 4;
  static constexpr int kBlockBytes = kBlock * kLanes * Bits / 8;
  static constexpr int kStoredQuads = kQuads * Bits / 8;
  static constexpr int kBlocksPerGroup = weights_per_scale(Bits) / kBlock;
  static constexpr int kZeroPoint = 1 << (Bits - 1);
  static constexpr int kPanels = Isa::kInt8TilePanels;
  static constexpr int kVectors = kPanels * L::kParts;
  // Flipping a byte's top bit takes 128 from it. A nibble is a valid signed byte as it is.
  static constexpr bool kFlipsSign = Bits == 8 && Isa::kSignedWeights;

  struct Block {
    int32_t quads[kQuads];
    int32_t offset;  // the sums start here, which cancels the weights' zero point
    float scale;
  };

  static SPECC_INLINE void encode(const float* inputs, Block& block) {
    using Quad = float __attribute__((vector_size(16)));
    using IntQuad = int32_t __attribute__((vector_size(16)));
    using ByteQuad = int8_t __attribute__((vector_size(4)));
    // Rounding adds up to 2 to a half's norm, and up to 1 to a pair's sum of magnitudes. A pair
    // within 128 cannot saturate a 16-bit multiply-add with weights of up to 255.
    constexpr float kNormLimit = 136 - 2, kPairLimit = 128 - 1;

    Quad squares = {}, pairs = {};
    SPECC_UNROLL for (int q = 0; q < kQuads; ++q) {
      const Quad x = load_as<Quad>(inputs + 4 * q);
      const Quad size = larger(x, -x);
      squares += x * x;
      pairs = larger(pairs, size + __builtin_shufflevector(size, size, 1, 0, 3, 2));
    }
    const float norm = __builtin_sqrtf(larger(squares[0] + squares[1], squares[2] + squares[3]));
    block.scale = larger(larger(pairs[0], pairs[2]) * (1 / kPairLimit), norm * (1 / kNormLimit));

    // Under this scale the squares underflow and the norm cannot be trusted; such a block is zero.
    const float inverse = block.scale > 1e-18f ? 1 / block.scale : 0;
    IntQuad sums = {};
    SPECC_UNROLL for (int q = 0; q < kQuads; ++q) {
      const IntQuad bits = (IntQuad)(load_as<Quad>(inputs + 4 * q) * inverse + kRounder);
      const ByteQuad bytes = __builtin_convertvector(bits, ByteQuad);
      block.quads[q] = (int32_t)bytes;
      sums += (bits << 24) >> 24;
    }
    sums *= kFlipsSign ? 0 : -kZeroPoint;
    block.offset = Isa::start_of_sums(sums[0] + sums[1], sums[2] + sums[3]);
  }

  template <class Words>
  static SPECC_INLINE Words quad_of(Words stored, int quad) {
    return Bits == 8 ? stored : stored >> (quad / kStoredQuads * 4) & 0x0f0f0f0f;
  }

  // Or GCC copies the weights that it has read to the stack, to save reading them again.
  static SPECC_INLINE void forget(const uint8_t*& values) { asm volatile("" : "+r"(values)); }

  // Quad q of the weights of a register's outputs.
  static SPECC_INLINE Ints weights_at(const uint8_t* values, size_t stride, int q, int v) {
    const int lane = v % L::kParts * L::kWidth;
    const uint8_t* stored =
        values + v / L::kParts * stride + 4 * (q % kStoredQuads * kLanes + lane);
    const Ints weights = quad_of(load_as<Ints>(stored), q);
    return kFlipsSign ? weights ^ static_cast<int32_t>(0x80808080) : weights;
  }

  template <int Rows>
  static SPECC_INLINE void add_rows(const uint8_t* values, size_t stride, const Block* blocks,
                                    Ints (*dots)[kVectors]) {
    SPECC_UNROLL for (int q = 0; q < kQuads; ++q) {
      if (q == kStoredQuads) forget(values);
      Ints weights[kVectors];
      SPECC_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = weights_at(values, stride, q, v);
      SPECC_UNROLL for (int r = 0; r < Rows; ++r) {
        SPECC_UNROLL for (int v = 0; v < kVectors; ++v) {
          dots[r][v] = Isa::add_products(dots[r][v], weights[v], blocks[r].quads[q]);
        }
      }
    }
  }

  template <int Rows>
  static SPECC_INLINE void add_row_pairs(const uint8_t* values, size_t stride, const Block* blocks,
                                         Ints (*dots)[kVectors]) {
    SPECC_UNROLL for (int q = 0; q < kQuads; q += 2) {
      SPECC_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Ints weights = weights_at(values, stride, q, v);
        const Ints next_weights = weights_at(values, stride, q + 1, v);
        SPECC_UNROLL for (int r = 0; r < Rows; r += 2) {
          Ints &a = dots[r][v], &b = dots[r + 1][v];
          if (q == 0) Isa::pair(a, b);
          Isa::add_paired_products(a, b, weights, next_weights, blocks[r].quads + q,
                                   blocks[r + 1].quads + q);
          if (q == kQuads - 2) Isa::unpair(a, b);
        }
      }
    }
  }

  // One block of kPanels panels against the same block of `Rows` rows, in registers.
  template <int Rows>
  static SPECC_INLINE void tile(const uint8_t* values, size_t stride, const L* scales,
                                const Block* blocks, float* sums) {
    constexpr int kPaired = Isa::kPairsRows ? Rows / 2 * 2 : 0;
    forget(values);
    Ints dots[Rows][kVectors];
    SPECC_UNROLL for (int r = 0; r < Rows; ++r) {
      SPECC_UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v] = splat<Ints>(blocks[r].offset);
    }
    if constexpr (kPaired > 0) add_row_pairs<kPaired>(values, stride, blocks, dots);
    add_rows<Rows - kPaired>(values, stride, blocks + kPaired, dots + kPaired);
    SPECC_UNROLL for (int r = 0; r < Rows; ++r) {
      SPECC_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* sum = sums + r * kTaskOutputs + v * L::kWidth;
        const Floats dot = __builtin_convertvector(Isa::end_of_sums(dots[r][v]), Floats);
        const Floats scale = scales[v / L::kParts].part[v % L::kParts] * blocks[r].scale;
        const Floats total = Isa::fma(dot, scale, load_as<Floats>(sum));
        std::memcpy(sum, &total, sizeof total);
      }
    }
  }

  static SPECC_INLINE void accumulate(const PackedMatrix& weights, int64_t panel,
                                      int64_t panel_stride, int64_t index, const Block* blocks,
                                      int rows, float* sums) {
    const size_t block = panel * weights.blocks + index, stride = panel_stride * weights.blocks;
    const uint8_t* values = static_cast<const uint8_t*>(weights.values) + block * kBlockBytes;
    for (int first = 0; first < kPanelsPerTask; first += kPanels) {
      L scales[kPanels];
      SPECC_UNROLL for (int p = 0; p < kPanels; ++p) {
        const size_t group = (block + (first + p) * stride) / kBlocksPerGroup;
        scales[p] = L::load(weights.scales + group * kLanes);
        prefetch(weights.scales + group * kLanes, 2 * kCacheLine, kCacheLine);
      }
      prefetch_next_block<kBlockBytes, kPanels>(values, stride * kBlockBytes, first);
      for_each_tile<Isa::kInt8TileRows>(0, rows, [&](int row, auto size) {
        tile<size.value>(values + first * stride * kBlockBytes, stride * kBlockBytes, scales,
                         blocks + row, sums + row * kTaskOutputs + first * kLanes);
      });
    }
  }

  static void unpack(const PackedMatrix& weights, int64_t output, int64_t count, float* to) {
    const int64_t first_block = output / kLanes * weights.blocks, lane = output % kLanes;
    const uint8_t* values = static_cast<const uint8_t*>(weights.values) + first_block * kBlockBytes;
    float scales[kLanes];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t block = i / kBlock, quad = i % kBlock / 4;
      if (i % kBlock == 0) {
        L::load(weights.scales + (first_block + block) / kBlocksPerGroup * kLanes).store(scales);
      }
      const uint8_t* stored =
          values + block * kBlockBytes + 4 * (quad % kStoredQuads * kLanes + lane);
      to[i] = (quad_of<int>(stored[i % 4], quad) - kZeroPoint) * scales[lane];
    }
  }
};

}  // namespace
}  // namespace specc
