// The float primitives that the two 512-bit instruction sets share.
#pragma once

#ifdef SPECC_EMULATE_VNNI
#include "isa/vnni_emulation.h"
#else
#include <immintrin.h>
#endif

#include "kernels/lanes.h"

namespace specc {
namespace {

struct Floats512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));

  static constexpr int kFloatTileRows = 12, kWideTileSums = 24;

  static SPECC_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  // The unmasked conversions draw a false warning from GCC 12; these compile to the same code.
  static SPECC_INLINE Ints load_bytes(const int8_t* from) {
    return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load_as<__m128i>(from));
  }
  static SPECC_INLINE void store_bytes(int8_t* to, Ints values) {
    store_as(to, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)values));
  }
  static SPECC_INLINE Ints look_up(const uint8_t* table, Ints indices) {
    const auto tables = load_quads<Floats>(reinterpret_cast<const float*>(table), 0);
    return (Ints)_mm512_shuffle_epi8((__m512i)tables, (__m512i)indices);
  }
  static SPECC_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
    return sums + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
  }
  static SPECC_INLINE Floats load_halves(const Half* from) {
    return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from));
  }
  static SPECC_INLINE void store_halves(Half* to, Floats values) {
    store_as(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace
}  // namespace specc
