// Activations and norms, in fp32. The library is compiled without contraction, so a formula rounds
// alike in every kernel that uses it.
#pragma once

#include "common.cuh"

namespace specc {

__device__ inline float exponential(float x) { return power_of_two(x * kLog2E); }
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + exponential(-x)); }
__device__ inline float softcap(float x, float cap) { return cap * tanhf(__fdividef(x, cap)); }

__device__ inline float activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kRelu) return x < 0 ? 0 : x;
  if (activation == Activation::kRelu2) return x < 0 ? 0 : x * x;
  if (activation == Activation::kGelu) return x * (1 + erff(x * 0.70710678f)) * 0.5f;
  // Since 1 + tanh(y) is 2 sigmoid(2 y), the other three share one sigmoid.
  const bool is_gelu = activation == Activation::kGeluTanh;
  const float gate = sigmoid(is_gelu ? 1.59576912f * (x + 0.044715f * x * x * x) : x);
  return activation == Activation::kSigmoid ? gate : x * gate;
}

// Returns `up` times its activated gate. gpt-oss's SwiGLU limits both of them.
__device__ inline float gated_by(Activation activation, float gate, float up) {
  if (activation != Activation::kClampedSilu) return activate(activation, gate) * up;
  const float limited = gate > 7 ? 7 : gate;
  return limited * sigmoid(1.702f * limited) * ((up > 7 ? 7 : up < -7 ? -7 : up) + 1);
}

template <class Half>
__device__ uint16_t narrow(float value) {
  return static_cast<uint16_t>(Half::pack(value, 0));
}

__device__ inline uint4 chunk_at(const uint16_t* numbers) {
  return *reinterpret_cast<const uint4*>(numbers);
}

// A chunk of 16-bit numbers, widened to floats.
template <class Half>
struct Floats {
  float at[kChunk] = {};

  Floats() = default;
  __device__ explicit Floats(uint4 chunk) {
    const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    SPECC_UNROLL
    for (int i = 0; i < kChunk; ++i) at[i] = Half::widen(pairs[i / 2] >> i % 2 * 16);
  }

  __device__ uint4 packed() const {
    return {Half::pack(at[0], at[1]), Half::pack(at[2], at[3]), Half::pack(at[4], at[5]),
            Half::pack(at[6], at[7])};
  }
};

// A norm subtracts the mean from a row, and multiplies it by the scale.
struct Moments {
  float mean = 0, scale = 1;
};

// One warp measures a row. The order of its sums depends on the row's size alone.
template <class Half>
__device__ Moments moments_of(const uint16_t* row, int size, const Norm& norm) {
  auto average = [&](auto add) {
    float sum = 0;
    SPECC_UNROLL_BY_4
    for (int first = lane_index() * kChunk; first < size; first += kWarp * kChunk) {
      const Floats<Half> values(chunk_at(row + first));
      SPECC_UNROLL
      for (const float value : values.at) sum = add(sum, value);
    }
    return __fdividef(reduce_lanes<kWarp>(sum, Sum{}), size);
  };
  const float mean = norm.bias ? average(Sum{}) : 0;
  const float spread = average([&](float sum, float x) { return fmaf(x - mean, x - mean, sum); });
  return {mean, rsqrtf(spread + norm.epsilon)};
}

// A norm's weights and biases for one chunk of every row.
template <class Half>
struct ChunkNorm {
  Floats<Half> weight, bias;

  __device__ ChunkNorm(const Norm& norm, int first) {
    SPECC_UNROLL
    for (float& each : weight.at) each = 1;
    if (norm.weight) weight = Floats<Half>(chunk_at(norm.weight + first));
    if (norm.bias) bias = Floats<Half>(chunk_at(norm.bias + first));
  }

  __device__ void multiply_by(Floats<Half> factors) {
    SPECC_UNROLL
    for (int i = 0; i < kChunk; ++i) weight.at[i] *= factors.at[i], bias.at[i] *= factors.at[i];
  }

  __device__ Floats<Half> operator()(uint4 chunk, Moments moments) const {
    Floats<Half> values(chunk);
    SPECC_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      values.at[i] = fmaf((values.at[i] - moments.mean) * moments.scale, weight.at[i], bias.at[i]);
    }
    return values;
  }
};

}  // namespace specc
