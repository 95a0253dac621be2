#include "isa/avx512_floats.h"
#include "kernels/instantiate.h"

namespace specc {
namespace {

struct Avx512Vnni : Floats512, SumsIn32Bits {
  static constexpr int kInt8TileRows = 6, kInt8TilePanels = 2;

  static SPECC_INLINE Ints add_products(Ints sums, Ints weights, int32_t quad) {
#ifdef SPECC_EMULATE_VNNI
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)splat<Ints>(quad));
#else
    // With the intrinsic, GCC copies each sum to another register and back in every loop.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(splat<Ints>(quad)));
    return sums;
#endif
  }
#ifndef SPECC_EMULATE_VNNI
  static SPECC_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
#endif
  static SPECC_INLINE Ints bare_multiply(Ints chain, Ints factor) {
    return add_products(chain, factor, factor[0]);
  }
};

}  // namespace

const Kernels kAvx512VnniKernels = instantiate<Avx512Vnni>();

}  // namespace specc
