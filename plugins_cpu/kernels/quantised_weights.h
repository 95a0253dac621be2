// The arithmetic of a matmul in integers. docs/bundle.md specifies the layouts.
//
// A block is [8 quads, kLanes outputs, 4 inputs]. In 4 bits, quads 4 to 7 lie in the high nibbles
// of 0 to 3. A span of inputs shares one float scale of the weights and one of the activations, so
// its dot product is summed as one integer.
#pragma once

#include "kernels/quantised_inputs.h"

namespace specc {
namespace {

constexpr int kQuadBytes = 4 * kLanes;
// A *grid* holds a step in its low bits and a base in the rest. A weight is nibble * step - base.
constexpr int kStepBits = 6;

// Each four-bit float, doubled to make it whole, plus a zero point.
constexpr int kFp4ZeroPoint = 12;
constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Each run of GridSpan weights has a grid of its own. If that is 0, all have one zero point.
template <class Isa, int Bits, int Span, int GridSpan = 0, bool Fp4 = false>
struct QuantisedWeights {
  using L = Lanes<Isa>;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Shorts = VectorOf<uint16_t, sizeof(Ints)>;

  static constexpr int kSpan = Span, kBlocksPerSpan = Span / kBlock;
  static constexpr int kGrids = GridSpan ? Span / GridSpan : 0;
  static constexpr int kSpanHalves = (1 + kGrids) * kLanes;  // The scales, and then the grids.
  static constexpr int kBlockBytes = kBlock * kLanes * Bits / 8, kStoredQuads = kQuads * Bits / 8;
  static constexpr int kZeroPoint = Fp4 ? kFp4ZeroPoint : GridSpan ? 0 : 1 << (Bits - 1);
  static constexpr int kTileRows = Isa::kInt8TileRows, kTilePanels = Isa::kInt8TilePanels;
  // Flipping a byte's top bit subtracts 128. A nibble is already a valid signed byte.
  static constexpr bool kFlipsSign = Bits == 8 && Isa::kSignedWeights;
  using Inputs = QuantisedInputs<Isa, Span, kFlipsSign ? 0 : kZeroPoint, GridSpan>;
  using Group = typename Inputs::Group;
  static constexpr int kBlocksPerSum = Inputs::kBlocksPerSum;

  static SPECC_INLINE void encode(const float* inputs, int blocks, Group* group, int64_t stride) {
    Inputs::encode(inputs, blocks, group, stride);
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
    const Ints weights =
        quad_of(load_as<Ints>(panel + q % kStoredQuads * kQuadBytes + 4 * lane), q);
    if constexpr (Fp4) return Isa::look_up(kFp4Levels, weights);
    return kFlipsSign ? weights ^ static_cast<int32_t>(0x80808080) : weights;
  }

  // Loads two grids for each of the outputs in register v.
  static SPECC_INLINE Shorts grids_at(const Half* scales, size_t stride, size_t pair, int v) {
    const Half* grids = scales + v / L::kParts * stride + kLanes;
    return load_as<Shorts>(grids + 2 * (pair * kLanes + v % L::kParts * L::kWidth));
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

  // Starts a span's totals at the bases' part, which needs only the sums of the inputs.
  template <int Rows, int Vectors>
  static SPECC_INLINE void start_totals(const Half* scales, size_t stride, const Group* groups,
                                        Ints (*totals)[Vectors]) {
    for_each_register<Rows, Vectors>([&](int r, int v) { totals[r][v] = Ints{}; });
    SPECC_UNROLL for (int pair = 0; pair < kGrids / 2; ++pair) {
      for_each_register<Rows, Vectors>([&](int r, int v) {
        const auto bases = (Ints)(grids_at(scales, stride, pair, v) >> kStepBits);
        const auto sums = load_as<int32_t>(groups[r].negated_sums + 2 * pair);
        totals[r][v] = Isa::add_pair_products(totals[r][v], bases, splat<Ints>(sums));
      });
    }
  }

  // Returns the 16-bit factors that widen the sums which end with this block.
  static SPECC_INLINE Ints factors_of(const Half* scales, size_t stride, size_t block, int v) {
    if constexpr (GridSpan == 0) {
      return splat<Ints>(0x10001);
    } else {
      const size_t grid = block / (GridSpan / kBlock);
      const auto pair = (Unsigned<Ints>)grids_at(scales, stride, grid / 2, v);
      const auto steps = (Ints)(pair >> grid % 2 * 16) & ((1 << kStepBits) - 1);
      return Isa::kSumsIn16Bits ? steps | steps << 16 : steps;
    }
  }

  // Finds the integer products of the span that covers these blocks of the groups.
  template <int Rows, int Vectors>
  static SPECC_INLINE void add_span(const Tile<Group>& tile, const Group* groups, size_t first,
                                    size_t end, Ints (*totals)[Vectors], WeightPrefetcher& ahead) {
    constexpr int kPaired = Isa::kPairsRows ? Rows / 2 * 2 : 0, kUnrolled = Span > kBlock ? 2 : 1;
    constexpr bool kWidens = Isa::kSumsIn16Bits || GridSpan > 0;
    Ints parts[Rows][Vectors];
    const auto dots = kWidens ? parts : totals;
    const auto start_sums = [&](size_t block) {
      for_each_register<Rows, Vectors>([&](int r, int v) {
        dots[r][v] = GridSpan ? Ints{} : splat<Ints>(groups[r].offsets[block]);
      });
    };
    kWidens ? start_totals<Rows>(tile.scales, tile.scale_stride, groups, totals)
            : start_sums(first);
    do {
      SPECC_UNROLL for (int b = 0; b < kUnrolled; ++b) {
        const size_t block = first + b;
        const uint8_t* values = tile.values + block * kBlockBytes;
        if (kWidens && b % kBlocksPerSum == 0) start_sums(block);
        if constexpr (kPaired > 0) add_row_pairs<kPaired>(values, tile.stride, groups, block, dots);
        add_rows<Rows - kPaired>(values, tile.stride, groups + kPaired, block, dots + kPaired,
                                 ahead);
        if (!kWidens || (b + 1) % kBlocksPerSum) continue;
        SPECC_UNROLL for (int v = 0; v < Vectors; ++v) {
          const Ints factors = factors_of(tile.scales, tile.scale_stride, block, v);
          SPECC_UNROLL for (int r = 0; r < Rows; ++r) {
            totals[r][v] = Isa::add_pair_products(totals[r][v], dots[r][v], factors);
          }
        }
      }
    } while (kBlocksPerSpan > kUnrolled && (first += kUnrolled) < end);
  }

  // Where spans are short and registers many, the float sums stay in them, as a store is dear.
  template <int Rows, int Panels>
  static SPECC_INLINE void tile(Tile<Group> tile, WeightPrefetcher& ahead) {
    constexpr int kVectors = Panels * L::kParts;
    constexpr bool kHeld = kTilePanels > 1 && Span < kWideSpan;
    constexpr size_t kScaleBytes = kSpanHalves * sizeof(Half);
    float* sums = tile.sums;
    const auto sum_at = [&](int r, int v) { return sums + r * kTaskOutputs + v * L::kWidth; };
    const Group* groups = tile.inputs;
    Floats held[Rows][kVectors];
    if (kHeld)
      for_each_register<Rows, kVectors>(
          [&](int r, int v) { held[r][v] = load_as<Floats>(sum_at(r, v)); });
    for (int left = tile.blocks; left > 0; left -= Group::kBlocks, groups += tile.input_stride) {
      SPECC_UNROLL for (int p = 0; p < Panels; ++p)
          prefetch(tile.scales + p * tile.scale_stride, 8 * kCacheLine, kScaleBytes);
      for (size_t block = 0; block < Group::kBlocks; block += kBlocksPerSpan) {
        if (kBlocksPerSpan < Group::kBlocks) forget(block), forget(sums);
        Ints totals[Rows][kVectors];
        add_span<Rows>(tile, groups, block, smaller(left, kBlocksPerSpan), totals, ahead);
        L weight_scales[Panels];
        SPECC_UNROLL for (int p = 0; p < Panels; ++p) weight_scales[p] =
            L::load(tile.scales + p * tile.scale_stride);
        SPECC_UNROLL for (int r = 0; r < Rows; ++r) {
          const float input_scale = groups[r].scales[block / kBlocksPerSpan];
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
        tile.scales += kSpanHalves;
      }
      tile.values += Group::kBlocks * kBlockBytes;
    }
    if (kHeld)
      for_each_register<Rows, kVectors>([&](int r, int v) { store_as(sum_at(r, v), held[r][v]); });
  }

  static void unpack(const PackedMatrix& weights, int64_t output, int64_t count, float* to) {
    const int64_t panel = output / kLanes, lane = output % kLanes;
    const auto* values = static_cast<const uint8_t*>(weights.values);
    float scales[kLanes];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t block = panel * weights.blocks + i / kBlock, quad = i % kBlock / 4;
      const Half* span =
          weights.scales + (panel * spans_in(weights.blocks, Span) + i / Span) * kSpanHalves;
      if (i % Span == 0) L::load(span).store(scales);
      const uint8_t* stored = values + block * kBlockBytes + quad % kStoredQuads * kQuadBytes;
      const int code = quad_of<int>(stored[4 * lane + i % 4], quad);
      int level = (Fp4 ? kFp4Levels[code] : code) - kZeroPoint;
      if constexpr (GridSpan > 0) {
        const int index = i % Span / GridSpan,
                  grid = span[kLanes + 2 * (index / 2 * kLanes + lane) + index % 2];
        level = level * (grid % (1 << kStepBits)) - (grid >> kStepBits);
      }
      to[i] = level * scales[lane];
    }
  }
};

}  // namespace
}  // namespace specc
