// Measures the two limits of a forward pass: memory bandwidth and multiply throughput.
#pragma once

#include "kernels/lanes.h"

namespace specc {
namespace {

template <class Isa>
void read_memory(const uint8_t* data, size_t bytes, int streams) {
  using Ints = typename Isa::Ints;
  const size_t length = bytes / streams / kCacheLine * kCacheLine;
  Ints seen = {};
  for (size_t line = 0; line < length; line += kCacheLine) {
    for (int stream = 0; stream < streams; ++stream) {
      SPECC_UNROLL for (size_t i = 0; i < kCacheLine; i += sizeof(Ints)) {
        seen |= load_as<Ints>(data + stream * length + line + i);
      }
    }
  }
  [[maybe_unused]] volatile Ints kept = seen;
}

// Runs independent chains of the int8 multiply instruction, and nothing else.
template <class Isa>
int64_t spin_multiplies(int64_t rounds) {
  using Ints = typename Isa::Ints;
  constexpr int kChains = 12;
  volatile int32_t unknown = 1;
  Ints chains[kChains];
  SPECC_UNROLL for (int i = 0; i < kChains; ++i) chains[i] = splat<Ints>(+unknown);
  const Ints factor = splat<Ints>(+unknown);
  for (int64_t round = 0; round < rounds; ++round) {
    SPECC_UNROLL for (int i = 0; i < kChains; ++i) chains[i] =
        Isa::bare_multiply(chains[i], factor);
  }
  Ints total = {};
  SPECC_UNROLL for (int i = 0; i < kChains; ++i) total ^= chains[i];
  [[maybe_unused]] volatile Ints kept = total;
  return rounds * kChains * sizeof(Ints) * Isa::kProductsPerByte;
}

}  // namespace
}  // namespace specc
