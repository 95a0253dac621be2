// AVX-512 without a dot-product instruction, as on Skylake servers.
#include "isa/avx512_floats.h"
#include "kernels/instantiate.h"

namespace specc {
namespace {

struct Avx512 : Floats512, SumsIn16Bits {
  static constexpr int kInt8TileRows = 4, kInt8TilePanels = 2;

  static SPECC_INLINE Ints add_products(Ints sums, Ints weights, int32_t quad) {
    const Ints products = bare_multiply(weights, splat<Ints>(quad));
    Ints result = (Ints)_mm512_add_epi16((__m512i)sums, (__m512i)products);
#ifndef SPECC_EMULATE_VNNI
    // This stops the compiler from regrouping the additions, which would spill registers.
    asm("" : "+v"(result));
#endif
    return result;
  }
  static SPECC_INLINE Ints bare_multiply(Ints a, Ints b) {
    return (Ints)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
  }
};

}  // namespace

const Kernels kAvx512Kernels = instantiate<Avx512>();

}  // namespace specc
