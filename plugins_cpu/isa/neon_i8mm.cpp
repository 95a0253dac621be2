#include "isa/neon_floats.h"
#include "kernels/instantiate.h"

namespace specc {
namespace {

// The i8mm instruction multiplies 2 outputs by 2 rows over 2 quads, twice a dot product's work.
struct NeonI8mm : NeonFloats, SumsIn32Bits {
  static constexpr int kInt8TileRows = 4, kInt8TilePanels = 1;
  static constexpr bool kPairsRows = true;

  static SPECC_INLINE Ints add_products(Ints sums, Ints weights, int32_t quad) {
    return vusdotq_lane_s32(sums, (uint8x16_t)weights, in_first_lane(quad), 0);
  }

  // While they are paired, `a` holds both rows' sums of two outputs, and `b` those of the next two.
  static SPECC_INLINE void pair(Ints& a, Ints& b) {
    const int32x4x2_t outputs = vzipq_s32(a, b);
    a = outputs.val[0], b = outputs.val[1];
  }
  static SPECC_INLINE void add_paired_products(Ints& a, Ints& b, Ints weights, Ints next_weights,
                                               const int32_t* a_quads, const int32_t* b_quads) {
    const auto rows = (int8x16_t)vcombine_s32(vld1_s32(a_quads), vld1_s32(b_quads));
    a = vusmmlaq_s32(a, (uint8x16_t)vzip1q_s32(weights, next_weights), rows);
    b = vusmmlaq_s32(b, (uint8x16_t)vzip2q_s32(weights, next_weights), rows);
  }
  static SPECC_INLINE void unpair(Ints& a, Ints& b) {
    const int32x4x2_t rows = vuzpq_s32(a, b);
    a = rows.val[0], b = rows.val[1];
  }

  static constexpr int kProductsPerByte = 2;
  static SPECC_INLINE Ints bare_multiply(Ints chain, Ints factor) {
    return vusmmlaq_s32(chain, (uint8x16_t)factor, (int8x16_t)factor);
  }
};

}  // namespace

const Kernels kNeonI8mmKernels = instantiate<NeonI8mm>();

}  // namespace specc
