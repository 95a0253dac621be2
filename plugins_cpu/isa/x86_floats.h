// The float primitives that the two 256-bit instruction sets share.
#pragma once

#include <immintrin.h>

#include "kernels/lanes.h"

namespace specc {
namespace {

struct Floats256 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));

  static constexpr int kFloatTileRows = 6, kWideTileSums = 4;

  static SPECC_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static SPECC_INLINE Ints load_bytes(const int8_t* from) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
  }
  static SPECC_INLINE void store_bytes(int8_t* to, Ints values) {
    const auto quads = (Ints)_mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0c080400));
    store_as(to, quads[0]), store_as(to + 4, quads[4]);
  }
  static SPECC_INLINE Ints look_up(const uint8_t* table, Ints indices) {
    return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(table)),
                                     (__m256i)indices);
  }
  static SPECC_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
    return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  }
  static SPECC_INLINE Floats load_halves(const Half* from) {
    return _mm256_cvtph_ps(load_as<__m128i>(from));
  }
  static SPECC_INLINE void store_halves(Half* to, Floats values) {
    store_as(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace
}  // namespace specc
