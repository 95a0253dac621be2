#include <immintrin.h>

#include "kernels/instantiate.h"

namespace specc {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));

  static constexpr int kFloatTileRows = 6;
  static constexpr int kInt8TileRows = 4, kInt8TilePanels = 1;

  static SPECC_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static SPECC_INLINE Floats load_halves(const Half* from) {
    return _mm256_cvtph_ps(load_as<__m128i>(from));
  }
  static SPECC_INLINE void store_halves(Half* to, Floats values) {
    const __m128i halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    std::memcpy(to, &halves, sizeof halves);
  }

  static SPECC_INLINE int32_t start_of_sums(int32_t first, int32_t second) {
    return two_int16(first, second);
  }
  static SPECC_INLINE Ints add_products(Ints sums, Ints weights, Ints quad) {
    __m256i result = _mm256_add_epi16((__m256i)sums, (__m256i)bare_multiply(weights, quad));
    asm("" : "+x"(result));  // or the compiler regroups the additions and runs out of registers
    return (Ints)result;
  }
  static SPECC_INLINE Ints end_of_sums(Ints sums) {
    return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
  }
  static SPECC_INLINE Ints bare_multiply(Ints a, Ints b) {
    return (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
  }
};

}  // namespace

const Kernels kAvx2Kernels = instantiate<Avx2>();

}  // namespace specc
