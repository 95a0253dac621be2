#pragma once

#include "kernels/lanes.h"

namespace specc {
namespace {

// Returns x * sigmoid(gate).
template <class L>
SPECC_INLINE L gated_by(const L& x, const L& gate) {
  return x / (L::all(1) + (L::all(0) - gate).exp());
}

// Computes erfc by formula 7.1.26 of Abramowitz and Stegun, which is off by at most 1.5e-7.
template <class L>
L gelu(const L& x) {
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const L size = max(x, L::all(0) - x);
  const L t = L::all(1) / fma(size, L::all(0.3275911f * 0.70710678f), L::all(1));
  L series = L::all(1.061405429f);
  for (float term : kTerms) series = fma(series, t, L::all(term));
  const L erfc = series * t * (x * x * L::all(-0.5f)).exp();
  return max(L::all(0), x) - L::all(0.5f) * size * erfc;
}

// Returns log(1 + e^x). It computes log(1 + u) as twice the series of atanh(u / (2 + u)).
template <class L>
L softplus(const L& x) {
  const L small = (L::all(0) - max(x, L::all(0) - x)).exp(), ratio = small / (small + L::all(2));
  L series = L::all(0);
  for (int odd = 15; odd > 0; odd -= 2) series = fma(series, ratio * ratio, L::all(2.f / odd));
  return fma(series, ratio, max(L::all(0), x));
}

// Returns cap * tanh(x / cap).
template <class L>
SPECC_INLINE L softcap(const L& x, float cap) {
  return gated_by(L::all(2 * cap), x * L::all(2 / cap)) - L::all(cap);
}

template <class Isa>
void softcap_all(const float* values, int64_t size, float cap, float* capped) {
  for (int64_t i = 0; i < size; i += kLanes) {
    softcap(Lanes<Isa>::load(values + i, size - i, 0), cap).store(capped + i, size - i);
  }
}

template <class Isa>
void sigmoid_all(const float* values, int64_t size, float* results) {
  using L = Lanes<Isa>;
  for (int64_t i = 0; i < size; i += kLanes) {
    gated_by(L::all(1), L::load(values + i, size - i, 0)).store(results + i, size - i);
  }
}

// gpt-oss's SwiGLU, which limits both of its factors.
template <class L>
L clamped_swiglu(const L& gate, const L& up) {
  const L limit = L::all(7), limited = min(limit, gate);
  return gated_by(limited, limited * L::all(1.702f)) *
         (max(L::all(-7), min(limit, up)) + L::all(1));
}

template <class L>
SPECC_INLINE L activate(Activation activation, const L& x) {
  switch (activation) {
    case Activation::kSilu:
      return gated_by(x, x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2 u)
      return gated_by(x, x * fma(x * x, L::all(0.044715f), L::all(1)) * L::all(2 * 0.79788456f));
    case Activation::kRelu:
      return max(L::all(0), x);
    case Activation::kRelu2:
      return max(L::all(0), x) * max(L::all(0), x);
    case Activation::kSigmoid:
      return gated_by(L::all(1), x);
    default:
      return x;
  }
}

}  // namespace
}  // namespace specc
