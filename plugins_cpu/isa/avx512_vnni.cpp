#ifdef SPECC_EMULATE_VNNI
#include "isa/vnni_emulation.h"
#else
#include <immintrin.h>
#endif

#include "kernels/instantiate.h"

namespace specc {
namespace {

struct Avx512Vnni : SumsIn32Bits {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));

  static constexpr int kFloatTileRows = 12, kWideTileSums = 24;
  static constexpr int kInt8TileRows = 6, kInt8TilePanels = 2;

  static SPECC_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  // The unmasked conversions draw a false warning from GCC 12; these compile to the same code.
  static SPECC_INLINE Ints load_bytes(const int8_t* from) {
    return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load_as<__m128i>(from));
  }
  static SPECC_INLINE Floats load_halves(const Half* from) {
    return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from));
  }
  static SPECC_INLINE void store_halves(Half* to, Floats values) {
    const __m256i halves = _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
    std::memcpy(to, &halves, sizeof halves);
  }

  static SPECC_INLINE Ints add_products(Ints sums, Ints weights, int32_t quad) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)splat<Ints>(quad));
  }
  static SPECC_INLINE Ints bare_multiply(Ints chain, Ints factor) {
    return add_products(chain, factor, factor[0]);
  }
};

}  // namespace

const Kernels kAvx512VnniKernels = instantiate<Avx512Vnni>();

}  // namespace specc
