#ifdef SPECC_EMULATE_VNNI
#include "isa/vnni_emulation.h"
#endif

#include "isa/x86_floats.h"
#include "kernels/instantiate.h"

namespace specc {
namespace {

struct AvxVnni : Floats256, SumsIn32Bits {
  // Two dot products start each cycle and take five cycles, so ten sums keep the units busy.
  static constexpr int kInt8TileRows = 6, kInt8TilePanels = 1;

  static SPECC_INLINE Ints add_products(Ints sums, Ints weights, int32_t quad) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, _mm256_set1_epi32(quad));
  }
  static SPECC_INLINE Ints bare_multiply(Ints chain, Ints factor) {
    return add_products(chain, factor, factor[0]);
  }
};

}  // namespace

const Kernels kAvxVnniKernels = instantiate<AvxVnni>();

}  // namespace specc
