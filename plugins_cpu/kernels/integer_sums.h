// The two ways in which an instruction set can sum a block's integer products.
#pragma once

#include "kernels/lanes.h"

namespace specc {
namespace {

struct IntegerSums {
  static constexpr bool kSignedWeights = false;  // If false, it takes unsigned weights.
  static constexpr bool kPairsRows = false;      // See isa/neon_i8mm.cpp.
  static constexpr int kProductsPerByte = 1;     // It describes bare_multiply.
};

// For an instruction set that has a dot-product instruction.
struct SumsIn32Bits : IntegerSums {
  static constexpr bool kSumsIn16Bits = false;
  static SPECC_INLINE int32_t start_of_sums(int32_t first, int32_t second) {
    return first + second;
  }
};

// Without a dot-product instruction, each half of a block is summed in a 16-bit lane. The sum may
// wrap on the way, but its total fits.
struct SumsIn16Bits : IntegerSums {
  static constexpr bool kSumsIn16Bits = true;
  static SPECC_INLINE int32_t start_of_sums(int32_t first, int32_t second) {
    return static_cast<uint16_t>(first) | static_cast<uint32_t>(second) << 16;
  }
};

}  // namespace
}  // namespace specc
