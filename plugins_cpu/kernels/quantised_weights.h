// Layout int8-p16-g64-a64: values [panels, blocks, 8 quads, kLanes outputs, 4 inputs], stored plus
// 128.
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

// A span of inputs shares one weight scale and one activation scale. Its dot product is summed as
// one integer, and then converted to a float.
template <class Isa, int Bits>
struct QuantisedWeights {
  using L = Lanes<Isa>;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Quad = float __attribute__((vector_size(16)));
  using IntQuad = int32_t __attribute__((vector_size(16)));

  static constexpr int kQuads = kBlock / 4;
  static constexpr int kBlockBytes = kBlock * kLanes * Bits / 8;
  static constexpr int kStoredQuads = kQuads * Bits / 8;
  static constexpr int kSpan = weights_per_scale(Bits), kBlocksPerSpan = kSpan / kBlock;
  static constexpr int kBlocksPerSum = kSpan == kBlock ? 1 : Isa::kBlocksPerSum;
  static constexpr int kZeroPoint = 1 << (Bits - 1);
  static constexpr int kTileRows = Isa::kInt8TileRows, kTilePanels = Isa::kInt8TilePanels;
  // Flipping a byte's top bit subtracts 128. A nibble is already a valid signed byte.
  static constexpr bool kFlipsSign = Bits == 8 && Isa::kSignedWeights;

  // An offset or a scale is stored for the first block of those that share it.
  struct Group {
    int32_t quads[kBlocksPerGroup][kQuads];
    int32_t offsets[kBlocksPerGroup];  // The sums start here, which cancels the zero point.
    float scales[kBlocksPerGroup];
  };

  // A NaN among the inputs must reach the scale, since their bytes cannot hold it.
  static SPECC_INLINE float larger_or_nan(float a, float b) { return larger(a, b) + 0 * (a + b); }

  static SPECC_INLINE float smallest_scale(const float* block) {
    // Rounding adds up to 2 to a half's norm, and up to 1 to a pair's sum of magnitudes. A pair
    // within 128 cannot saturate a 16-bit multiply-add with weights of up to 255.
    constexpr float kNormLimit = 136 - 2, kPairLimit = 128 - 1;
    Quad squares = {}, pairs = {};
    SPECC_UNROLL for (int q = 0; q < kQuads; ++q) {
      const Quad x = load_as<Quad>(block + 4 * q);
      const Quad size = larger(x, -x);
      squares += x * x;
      pairs = larger(pairs, size + __builtin_shufflevector(size, size, 1, 0, 3, 2));
    }
    const float halves = larger_or_nan(squares[0] + squares[1], squares[2] + squares[3]);
    return larger_or_nan(larger(pairs[0], pairs[2]) * (1 / kPairLimit),
                         __builtin_sqrtf(halves) * (1 / kNormLimit));
  }

  // Returns the sums of the quads' bytes, place by place.
  static SPECC_INLINE IntQuad round_block(const float* block, float factor, int32_t* quads) {
    using Bits32 = uint32_t __attribute__((vector_size(16)));
    using Bytes = uint8_t __attribute__((vector_size(16)));
    IntQuad sums = {};
    SPECC_UNROLL for (int first = 0; first < kQuads; first += 4) {
      Bits32 mixed = {};  // byte q of lane i is input i of quad q
      SPECC_UNROLL for (int q = 0; q < 4; ++q) {
        const Bits32 bits = (Bits32)(load_as<Quad>(block + 4 * (first + q)) * factor + kRounder);
        mixed |= (bits & 0xff) << 8 * q;
        sums += (IntQuad)(bits << 24) >> 24;
      }
      const Bytes bytes = (Bytes)mixed;
      store_as(quads + first, __builtin_shufflevector(bytes, bytes, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6,
                                                      10, 14, 3, 7, 11, 15));
    }
    return sums;
  }

  static SPECC_INLINE void encode(const float* inputs, Group& group) {
    for (int first = 0; first < kBlocksPerGroup; first += kBlocksPerSpan) {
      float scale = smallest_scale(inputs + first * kBlock);
      if (kSpan > kBlock) scale = larger_or_nan(scale, smallest_scale(inputs + kBlock));
      group.scales[first] = scale;
      // Below this scale the squares underflow, so the span is taken to be zero.
      const float inverse = scale > 1e-18f ? 1 / scale : 0;
      for (int block = first; block < first + kBlocksPerSpan; block += kBlocksPerSum) {
        IntQuad sums = {};
        for (int b = block; b < block + kBlocksPerSum; ++b) {
          sums += round_block(inputs + b * kBlock, inverse, group.quads[b]);
        }
        sums *= kFlipsSign ? 0 : -kZeroPoint;
        group.offsets[block] = Isa::start_of_sums(sums[0] + sums[1], sums[2] + sums[3]);
      }
    }
  }

  template <class Words>
  static SPECC_INLINE Words quad_of(Words stored, int quad) {
    return Bits == 8 ? stored : stored >> (quad / kStoredQuads * 4) & 0x0f0f0f0f;
  }

  // Loads quad q of the weights for the outputs in register v.
  static SPECC_INLINE Ints weights_at(const uint8_t* values, size_t stride, int q, int v) {
    const uint8_t* panel = values + v / L::kParts * stride;
    if (v >= L::kParts) forget(panel);
    const int lane = v % L::kParts * L::kWidth;
    const Ints weights = quad_of(load_as<Ints>(panel + 4 * (q % kStoredQuads * kLanes + lane)), q);
    return kFlipsSign ? weights ^ static_cast<int32_t>(0x80808080) : weights;
  }

  template <int Rows, int Vectors>
  static SPECC_INLINE void add_rows(const uint8_t* values, size_t stride, const Group* groups,
                                    size_t block, Ints (*dots)[Vectors], WeightPrefetcher& ahead) {
    constexpr int kQuadsPerPace = kPanelsPerTask * L::kParts / Vectors * 8 / Bits;
    SPECC_UNROLL for (int q = 0; q < kQuads; ++q) {
      if (q % kStoredQuads == 0) forget(values);
      if (q % kQuadsPerPace == 0) ahead.keep_pace<Vectors / L::kParts>();
      Ints weights[Vectors];
      SPECC_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = weights_at(values, stride, q, v);
      SPECC_UNROLL for (int r = 0; r < Rows; ++r) {
        SPECC_UNROLL for (int v = 0; v < Vectors; ++v) {
          dots[r][v] = Isa::add_products(dots[r][v], weights[v], groups[r].quads[block][q]);
        }
      }
    }
  }

  template <int Rows, int Vectors>
  static SPECC_INLINE void add_row_pairs(const uint8_t* values, size_t stride, const Group* groups,
                                         size_t block, Ints (*dots)[Vectors]) {
    SPECC_UNROLL for (int q = 0; q < kQuads; q += 2) {
      SPECC_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Ints weights = weights_at(values, stride, q, v);
        const Ints next_weights = weights_at(values, stride, q + 1, v);
        SPECC_UNROLL for (int r = 0; r < Rows; r += 2) {
          Ints &a = dots[r][v], &b = dots[r + 1][v];
          if (q == 0) Isa::pair(a, b);
          Isa::add_paired_products(a, b, weights, next_weights, groups[r].quads[block] + q,
                                   groups[r + 1].quads[block] + q);
          if (q == kQuads - 2) Isa::unpair(a, b);
        }
      }
    }
  }

  template <int Rows, int Vectors, class Visit>
  static SPECC_INLINE void for_each_register(const Visit& visit) {
    SPECC_UNROLL for (int v = 0; v < Vectors; ++v) {
      SPECC_UNROLL for (int r = 0; r < Rows; ++r) visit(r, v);
    }
  }

  // Adds the integer products of the span that starts at this block of the groups.
  template <int Rows, int Vectors>
  static SPECC_INLINE void add_span(const uint8_t* values, size_t stride, const Group* groups,
                                    size_t block, Ints (*totals)[Vectors],
                                    WeightPrefetcher& ahead) {
    constexpr int kPaired = Isa::kPairsRows ? Rows / 2 * 2 : 0;
    Ints dots[Rows][Vectors];
    SPECC_UNROLL for (int b = 0; b < kBlocksPerSpan; ++b, ++block, values += kBlockBytes) {
      if (b % kBlocksPerSum == 0) {
        for_each_register<Rows, Vectors>(
            [&](int r, int v) { dots[r][v] = splat<Ints>(groups[r].offsets[block]); });
      }
      if constexpr (kPaired > 0) add_row_pairs<kPaired>(values, stride, groups, block, dots);
      add_rows<Rows - kPaired>(values, stride, groups + kPaired, block, dots + kPaired, ahead);
      if ((b + 1) % kBlocksPerSum == 0) {
        for_each_register<Rows, Vectors>(
            [&](int r, int v) { totals[r][v] += Isa::end_of_sums(dots[r][v]); });
      }
    }
  }

  // If there are enough registers, the float sums stay in them, as a store costs two multiplies.
  template <int Rows, int Panels>
  static SPECC_INLINE void tile(const Tile<Group>& tile, WeightPrefetcher& ahead) {
    constexpr int kVectors = Panels * L::kParts;
    constexpr bool kHeld = kTilePanels > 1;
    float* sums = tile.sums;
    const auto sum_at = [&](int r, int v) { return sums + r * kTaskOutputs + v * L::kWidth; };
    const auto* values =
        static_cast<const uint8_t*>(tile.weights.values) + tile.block * kBlockBytes;
    const Half* scales = tile.weights.scales + tile.block / kBlocksPerSpan * kLanes;
    const size_t scale_stride = tile.block_stride / kBlocksPerSpan * kLanes;
    const Group* groups = tile.inputs;
    Floats held[Rows][kVectors];
    if (kHeld)
      for_each_register<Rows, kVectors>(
          [&](int r, int v) { held[r][v] = load_as<Floats>(sum_at(r, v)); });
    for (int g = 0; g < tile.groups; ++g, groups += tile.input_stride) {
      SPECC_UNROLL for (int p = 0; p < Panels; ++p)
          prefetch(scales + p * scale_stride, 8 * kCacheLine, kCacheLine);
      for (size_t block = 0; block < kBlocksPerGroup; block += kBlocksPerSpan) {
        if (kSpan < kGroup) forget(block), forget(sums);
        Ints totals[Rows][kVectors] = {};
        add_span<Rows>(values + block * kBlockBytes, tile.block_stride * kBlockBytes, groups, block,
                       totals, ahead);
        L weight_scales[Panels];
        SPECC_UNROLL for (int p = 0; p < Panels; ++p) weight_scales[p] =
            L::load(scales + p * scale_stride + block / kBlocksPerSpan * kLanes);
        SPECC_UNROLL for (int r = 0; r < Rows; ++r) {
          const float input_scale = groups[r].scales[block];
          SPECC_UNROLL for (int v = 0; v < kVectors; ++v) {
            const Floats dot = __builtin_convertvector(totals[r][v], Floats);
            const Floats scale = weight_scales[v / L::kParts].part[v % L::kParts] * input_scale;
            if (kHeld) {
              held[r][v] = Isa::fma(dot, scale, held[r][v]);
            } else {
              store_as(sum_at(r, v), Isa::fma(dot, scale, load_as<Floats>(sum_at(r, v))));
            }
          }
        }
      }
      values += kBlocksPerGroup * kBlockBytes, scales += kBlocksPerGroup / kBlocksPerSpan * kLanes;
    }
    if (kHeld)
      for_each_register<Rows, kVectors>([&](int r, int v) { store_as(sum_at(r, v), held[r][v]); });
  }

  static void unpack(const PackedMatrix& weights, int64_t output, int64_t count, float* to) {
    const int64_t first_block = output / kLanes * weights.blocks, lane = output % kLanes;
    const uint8_t* values = static_cast<const uint8_t*>(weights.values) + first_block * kBlockBytes;
    float scales[kLanes];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t block = i / kBlock, quad = i % kBlock / 4;
      if (i % kBlock == 0) {
        L::load(weights.scales + (first_block + block) / kBlocksPerSpan * kLanes).store(scales);
      }
      const uint8_t* stored =
          values + block * kBlockBytes + 4 * (quad % kStoredQuads * kLanes + lane);
      to[i] = (quad_of<int>(stored[i % 4], quad) - kZeroPoint) * scales[lane];
    }
  }
};

}  // namespace
}  // namespace specc
