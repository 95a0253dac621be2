#include "isa/neon_floats.h"
#include "kernels/instantiate.h"

namespace specc {
namespace {

struct NeonDot : NeonFloats, SumsIn32Bits {
  static constexpr int kInt8TileRows = 4, kInt8TilePanels = 1;
  static constexpr bool kSignedWeights = true;

  static SPECC_INLINE Ints add_products(Ints sums, Ints weights, int32_t quad) {
    return vdotq_lane_s32(sums, (int8x16_t)weights, in_first_lane(quad), 0);
  }
  static SPECC_INLINE Ints bare_multiply(Ints chain, Ints factor) {
    return vdotq_s32(chain, (int8x16_t)factor, (int8x16_t)factor);
  }
};

}  // namespace

const Kernels kNeonDotKernels = instantiate<NeonDot>();

}  // namespace specc
