#include "isa/x86_floats.h"
#include "kernels/instantiate.h"

namespace specc {
namespace {

struct Avx2 : Floats256, SumsIn16Bits {
  static constexpr int kInt8TileRows = 5, kInt8TilePanels = 1;

  static SPECC_INLINE Ints add_products(Ints sums, Ints weights, int32_t quad) {
    const Ints products = bare_multiply(weights, splat<Ints>(quad));
    __m256i result = _mm256_add_epi16((__m256i)sums, (__m256i)products);
    // This stops the compiler from regrouping the additions, which would spill registers.
    asm("" : "+x"(result));
    return (Ints)result;
  }
  static SPECC_INLINE Ints bare_multiply(Ints a, Ints b) {
    return (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
  }
};

}  // namespace

const Kernels kAvx2Kernels = instantiate<Avx2>();

}  // namespace specc
