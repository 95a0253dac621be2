// Builds the kernel table of an instruction set from its primitives:
//
//   Floats, Ints                       one register, as compiler vector types
//   kFloatTileRows                     rows of 16 float sums that fit in registers
//   kInt8TileRows, kInt8TilePanels     the same for the int8 product
//   fma, load_halves, store_halves
//   start_of_sums(first, second)       a 32-bit lane that starts a block's two halves at these
//   values add_products(sums, weights, quad)  adds four unsigned times signed bytes to each lane
//   end_of_sums(sums)                  each lane's total as int32
//   bare_multiply(chain, factor)       the multiply instruction of add_products, by itself
#pragma once

#include "kernels/attention.h"
#include "kernels/fp32_weights.h"
#include "kernels/probes.h"
#include "kernels/quantised_weights.h"
#include "kernels/top_k.h"

namespace specc {
namespace {

template <class Isa>
constexpr Kernels instantiate() {
  return {
      weight_kernels<Isa, QuantisedWeights<Isa, 4>>(),
      weight_kernels<Isa, QuantisedWeights<Isa, 8>>(),
      weight_kernels<Isa, Fp32Weights<Isa>>(),
      cache_kernels<Isa, Half>(),
      cache_kernels<Isa, float>(),
      top_k<Isa>,
      read_memory<Isa>,
      spin_multiplies<Isa>,
  };
}

// For instruction sets that sum a block's halves in two 16-bit lanes. These may wrap on the way;
// their final values fit.
constexpr int32_t two_int16(int32_t first, int32_t second) {
  return static_cast<uint16_t>(first) | static_cast<uint32_t>(second) << 16;
}

}  // namespace
}  // namespace specc
