// Finds the likeliest tokens of one row of logits, with their probabilities.
#pragma once

#include "kernels/lanes.h"

namespace specc {
namespace {

template <class Isa>
void top_k(const float* logits, int64_t size, int k, int32_t* tokens, float* probabilities) {
  using L = Lanes<Isa>;
  constexpr int64_t kSpan = 8 * kLanes;  // Most spans hold no contender, and are skipped whole.

  int found = 0;
  for (int64_t first = 0; first < size; first += kSpan) {
    const int64_t end = smaller(first + kSpan, size);
    if (found == k && largest_of<Isa>(logits + first, end - first) <= logits[tokens[k - 1]])
      continue;
    for (int64_t token = first; token < end; ++token) {
      if (found == k && !(logits[token] > logits[tokens[k - 1]])) continue;
      int rank = found < k ? found++ : k - 1;
      for (; rank > 0 && logits[token] > logits[tokens[rank - 1]]; --rank) {
        tokens[rank] = tokens[rank - 1];
      }
      tokens[rank] = token;
    }
  }

  const float peak = logits[tokens[0]];
  L totals = L::all(0);
  for (int64_t i = 0; i < size; i += kLanes) {
    totals = totals + (L::load(logits + i, size - i, kMinusInfinity) - L::all(peak)).exp();
  }
  const float total = totals.sum();
  for (int rank = 0; rank < k; ++rank) {
    probabilities[rank] = __builtin_expf(logits[tokens[rank]] - peak) / total;
  }
}

}  // namespace
}  // namespace specc
