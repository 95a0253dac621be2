// The two ways in which an instruction set can sum a block's integer products.
#pragma once

#include "kernels/lanes.h"

namespace specc {
namespace {

struct IntegerSums {
  static constexpr bool kSignedWeights = false;  // or else it multiplies unsigned by signed bytes
  static constexpr bool kPairsRows = false;      // see isa/neon_i8mm.cpp
  static constexpr int kProductsPerByte = 1;     // of bare_multiply
};

// With a dot-product instruction.
struct SumsIn32Bits : IntegerSums {
  static constexpr int kBlocksPerSum = kBlocksPerGroup;
  static SPECC_INLINE int32_t start_of_sums(int32_t first, int32_t second) {
    return first + second;
  }
  template <class Ints>
  static SPECC_INLINE Ints end_of_sums(Ints sums) {
    return sums;
  }
};

// Without one, each half of a block has a 16-bit lane. It may wrap on the way; its total fits.
struct SumsIn16Bits : IntegerSums {
  static constexpr int kBlocksPerSum = 1;
  static SPECC_INLINE int32_t start_of_sums(int32_t first, int32_t second) {
    return static_cast<uint16_t>(first) | static_cast<uint32_t>(second) << 16;
  }
};

}  // namespace
}  // namespace specc
