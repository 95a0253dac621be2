#include "isa/avx512_floats.h"
#include "kernels/instantiate.h"

namespace specc {
namespace {

struct Avx512Vnni : Floats512, SumsIn32Bits {
  static constexpr int kInt8TileRows = 6, kInt8TilePanels = 2;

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
