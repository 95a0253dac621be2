// The float primitives that the Arm instruction sets share.
#pragma once

#include <arm_neon.h>

#include "kernels/lanes.h"

namespace specc {
namespace {

struct NeonFloats {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));

  static constexpr int kFloatTileRows = 5, kWideTileSums = 4;

  static SPECC_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static SPECC_INLINE Ints load_bytes(const int8_t* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(in_first_lane(load_as<int32_t>(from)))));
  }
  static SPECC_INLINE void store_bytes(int8_t* to, Ints values) {
    const int16x4_t shorts = vmovn_s32(values);
    store_as(to, vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(shorts, shorts)), 0));
  }
  static SPECC_INLINE Ints look_up(const uint8_t* table, Ints indices) {
    return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
  }
  static SPECC_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
    const auto x = (int16x8_t)a, y = (int16x8_t)b;
    return sums + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
  }
  static SPECC_INLINE Floats load_halves(const Half* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
  }
  static SPECC_INLINE void store_halves(Half* to, Floats values) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values)));
  }

  // A dot product can take a quad from one lane, which saves copying it to the others.
  static SPECC_INLINE int8x8_t in_first_lane(int32_t quad) {
    return vreinterpret_s8_f32(float32x2_t{load_as<float>(&quad), 0});
  }
};

}  // namespace
}  // namespace specc
