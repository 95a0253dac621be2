// Matmuls of several rows on Intel's AMX. It gives the integers of the other instruction sets, and
// leaves all else to the AVX-512 VNNI kernels.
#include "isa/amx_tiles.h"
#include "isa/avx512_floats.h"
#include "kernels/integer_sums.h"
#include "kernels/quantised_weights.h"

namespace specc {
namespace {

struct Amx : Floats512, SumsIn32Bits {
  static constexpr int kInt8TileRows = kAmxRows, kInt8TilePanels = kPanelsPerTask;
};

// Tiles 0 to 3 hold the panels' sums, tile 4 the inputs, and the others take turns with the
// weights. One instruction multiplies two blocks.
template <int Bits, int Span, int GridSpan = 0>
struct AmxWeights : QuantisedWeights<Amx, Bits, Span, GridSpan> {
  using Base = QuantisedWeights<Amx, Bits, Span, GridSpan>;
  using Base::kBlockBytes, Base::kBlocksPerSpan, Base::kBlocksPerSum;
  using typename Base::Floats, typename Base::Group, typename Base::Ints, typename Base::L;
  using Sums = Ints[kPanelsPerTask][kAmxRows];

  template <int Panel>
  static SPECC_INLINE void add_panel(const uint8_t* values, WeightPrefetcher& ahead) {
    constexpr int kWeights = 5 + Panel % 3;
    SPECC_UNROLL for (int i = 0; i < 2 * kBlockBytes / kCacheLine / kPanelsPerTask; ++i) {
      ahead.keep_pace<kPanelsPerTask>();
    }
    Ints bytes[2 * kQuads];
    SPECC_UNROLL for (int q = 0; q < (Bits == 4 ? 2 * kQuads : 0); ++q) {
      bytes[q] = Base::weights_at(values + q / kQuads * kBlockBytes, 0, q % kQuads, 0);
    }
    load_tile<kWeights>(Bits == 4 ? static_cast<const void*>(bytes) : values, kQuadBytes);
    add_tile_products<Panel, 4, kWeights>();
  }

  // Sums these blocks of a span. It reads kAmxRows rows of inputs, though fewer may count.
  static SPECC_INLINE void multiply_blocks(const Tile<Group>& tile, int first, int end, Sums& dots,
                                           WeightPrefetcher& ahead) {
    zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
    for (int block = first; block < end; block += 2) {
      const uint8_t* values = tile.values + block * kBlockBytes;
      load_tile<4>(tile.inputs->quads[block], sizeof(Group));
      add_panel<0>(values, ahead);
      add_panel<1>(values + tile.stride, ahead);
      add_panel<2>(values + 2 * tile.stride, ahead);
      add_panel<3>(values + 3 * tile.stride, ahead);
    }
    store_tile<0>(dots[0]), store_tile<1>(dots[1]), store_tile<2>(dots[2]), store_tile<3>(dots[3]);
  }

  static SPECC_INLINE void add_span(const Tile<Group>& tile, int rows, int blocks,
                                    WeightPrefetcher& ahead) {
    Sums dots;
    Ints totals[kAmxRows][kPanelsPerTask];
    for (int r = 0; r < rows; ++r) {
      Base::template start_totals<1>(tile.scales, tile.scale_stride, tile.inputs + r, totals + r);
    }
    for (int block = 0; block < blocks; block += kBlocksPerSum) {
      multiply_blocks(tile, block, smaller(block + kBlocksPerSum, blocks), dots, ahead);
      for (int p = 0; p < kPanelsPerTask; ++p) {
        const Ints steps = Base::factors_of(tile.scales, tile.scale_stride, block, p);
        for (int r = 0; r < rows; ++r) {
          totals[r][p] = GridSpan ? Amx::add_pair_products(totals[r][p], dots[p][r], steps)
                                  : dots[p][r] + tile.inputs[r].offsets[0];
        }
      }
    }
    for (int p = 0; p < kPanelsPerTask; ++p) {
      const Floats scales = L::load(tile.scales + p * tile.scale_stride).part[0];
      for (int r = 0; r < rows; ++r) {
        float* sum = tile.sums + r * kTaskOutputs + p * kLanes;
        const Floats dot = __builtin_convertvector(totals[r][p], Floats);
        store_as(sum, Amx::fma(dot, scales * tile.inputs[r].scales[0], load_as<Floats>(sum)));
      }
    }
  }

  __attribute__((noinline)) static void add_run(Tile<Group> tile, int rows,
                                                WeightPrefetcher& ahead) {
    for (int left = tile.blocks; left > 0; left -= kBlocksPerSpan) {
      for (int p = 0; p < kPanelsPerTask; ++p) {
        prefetch(tile.scales + p * tile.scale_stride, 8 * kCacheLine, 2 * Base::kSpanHalves);
      }
      add_span(tile, rows, smaller(left, kBlocksPerSpan), ahead);
      tile.values += kBlocksPerSpan * kBlockBytes, tile.scales += Base::kSpanHalves;
      tile.inputs += tile.input_stride;
    }
  }

  template <int Rows, int Panels>
  static SPECC_INLINE void tile(const Tile<Group>& tile, WeightPrefetcher& ahead) {
    add_run(tile, Rows, ahead);
  }
};

// A tile costs the same for any number of rows, and a few are bound by the memory anyway.
template <class Format, WeightKernels Kernels::* Vnni>
void multiply_on_tiles(const Linear& op, const void* prepared, int64_t task) {
  if (op.rows <= 4) return (kAvx512VnniKernels.*Vnni).multiply(op, prepared, task);
  configure_tiles();  // Another library may have used them on this thread.
  multiply<Amx, Format>(op, prepared, task);
  release_tiles();
}

}  // namespace

const AmxKernels kAmxKernels = {
    multiply_on_tiles<AmxWeights<4, kWideSpan, 64>, &Kernels::int4_s64>,
    multiply_on_tiles<AmxWeights<8, 64>, &Kernels::int8_g64>,
    multiply_on_tiles<AmxWeights<8, kWideSpan>, &Kernels::int8_g256>,
};

}  // namespace specc
