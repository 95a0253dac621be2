// Builds the kernel table of an instruction set from its primitives:
//
//   Floats, Ints                       one register, as compiler vector types
//   kFloatTileRows                     rows of 16 float sums that fit in registers
//   kWideTileSums                      rows times columns of them, when a tile has several columns
//   kInt8TileRows, kInt8TilePanels     the shape of an int8 matmul's tile
//   fma, load_bytes, store_bytes, load_halves, store_halves
//   look_up(table, indices)            replaces each byte by that one of a table's 16
//   add_products(sums, weights, quad)  adds four byte products to each lane
//   start_of_sums(first, second)       a lane that starts a block's two halves at these values
//   add_pair_products(sums, a, b)      adds two products of 16-bit integers to each lane
//   bare_multiply(chain, factor)       its fastest multiply instruction, by itself
//
// A base class from integer_sums.h supplies some of them.
#pragma once

#include "kernels/attention.h"
#include "kernels/fp32_weights.h"
#include "kernels/integer_sums.h"
#include "kernels/probes.h"
#include "kernels/quantised_weights.h"
#include "kernels/recurrence.h"
#include "kernels/top_k.h"

namespace specc {
namespace {

template <class Isa>
constexpr Kernels instantiate() {
  return {
      weight_kernels<Isa, QuantisedWeights<Isa, 4, 32>>(),
      weight_kernels<Isa, QuantisedWeights<Isa, 4, kWideSpan, 32>>(),
      weight_kernels<Isa, QuantisedWeights<Isa, 4, kWideSpan, 64>>(),
      weight_kernels<Isa, QuantisedWeights<Isa, 4, 32, 0, /*Fp4=*/true>>(),
      weight_kernels<Isa, QuantisedWeights<Isa, 8, 64>>(),
      weight_kernels<Isa, QuantisedWeights<Isa, 8, kWideSpan>>(),
      weight_kernels<Isa, Fp32Weights<Isa>>(),
      cache_kernels<Isa, int8_t>(),
      cache_kernels<Isa, Half>(),
      cache_kernels<Isa, float>(),
      top_k<Isa>,
      sigmoid_all<Isa>,
      softcap_all<Isa>,
      convolve<Isa>,
      run_head<Isa, DeltaRule>,
      run_head<Isa, SelectiveScan>,
      norm_scanned<Isa>,
      read_memory<Isa>,
      spin_multiplies<Isa>,
  };
}

}  // namespace
}  // namespace specc
