#pragma once

#include <algorithm>
#include <cmath>

#include "ort/node.h"
#include "require.h"

namespace specc::ort {

// An RMS norm of each query head and each key head; the values pass through.
class HeadNormsOperator {
 public:
  static constexpr const char* kName = "HeadNorms";
  static constexpr Port kInputs[] = {
      {"qkv", kFloat}, {"query_weight", kFloat}, {"key_weight", kFloat}};
  static constexpr Type kOutputs[] = {kFloat};

  HeadNormsOperator(const Attributes& attributes, const Settings&)
      : heads_(attributes.integer("heads")),
        kv_heads_(attributes.integer("kv_heads")),
        epsilon_(attributes.real("epsilon")) {
    require(heads_ > 0 && heads_ <= INT16_MAX && kv_heads_ > 0 && kv_heads_ <= heads_,
            "heads and kv_heads must be positive");
  }

  void compute(const Call& call) const {
    const Tensor query_weight = call.input(1, {kAnySize});
    const int64_t size = query_weight.shape[0], all_heads = heads_ + 2 * kv_heads_;
    require(size % kLanes == 0, "the head size must be a multiple of ", kLanes);
    const Tensor key_weight = call.input(2, {size});
    const Tensor qkv = call.input(0, {kAnySize, all_heads * size});
    auto* output = static_cast<float*>(call.output(0, {qkv.shape[0], all_heads * size}));
    for (int64_t i = 0; i < qkv.shape[0] * all_heads; ++i) {
      const float* from = qkv.as<float>() + i * size;
      if (const int64_t head = i % all_heads; head < heads_ + kv_heads_) {
        normalise(from, (head < heads_ ? query_weight : key_weight).as<float>(), size,
                  output + i * size);
      } else {
        std::copy_n(from, size, output + i * size);
      }
    }
  }

 private:
  void normalise(const float* from, const float* weight, int64_t size, float* to) const {
    float squares[kLanes] = {}, total = 0;
    for (int64_t i = 0; i < size; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) squares[lane] += from[i + lane] * from[i + lane];
    }
    for (float sum : squares) total += sum;
    const float gain = 1 / std::sqrt(total / size + epsilon_);
    for (int64_t i = 0; i < size; ++i) to[i] = from[i] * gain * weight[i];
  }

  int64_t heads_, kv_heads_;
  float epsilon_;
};

}  // namespace specc::ort
