// The operators that have no matrix, and work on each row by itself.
#pragma once

#include <algorithm>
#include <cmath>

#include "ort/node.h"
#include "require.h"
#include "thread_pool.h"

namespace specc::ort {

inline void rms_norm(const float* from, const float* weight, int64_t size, float epsilon,
                     float* to) {
  float squares[kLanes] = {}, total = 0;
  const int64_t whole = size / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) squares[lane] += from[i + lane] * from[i + lane];
  }
  for (int64_t i = whole; i < size; ++i) squares[i - whole] += from[i] * from[i];
  for (float sum : squares) total += sum;
  const float gain = 1 / std::sqrt(total / size + epsilon);
  for (int64_t i = 0; i < size; ++i) to[i] = from[i] * gain * weight[i];
}

// Applies RMS norms to the queries, keys and values. A part without a weight passes through. A
// weight as long as a head norms each head by itself, and a longer one norms them all together.
class HeadNormsOperator {
 public:
  static constexpr const char* kName = "HeadNorms";
  static constexpr Port kInputs[] = {{"qkv", kFloat},
                                     {"query_weight", kFloat},
                                     {"key_weight", kFloat, kOptional},
                                     {"value_weight", kFloat, kOptional}};
  static constexpr Type kOutputs[] = {kFloat};

  HeadNormsOperator(const Attributes& attributes, const Settings&)
      : heads_(attributes.integer("heads")),
        kv_heads_(attributes.integer("kv_heads")),
        epsilon_(attributes.real("epsilon")) {
    require(heads_ > 0 && heads_ <= INT16_MAX && kv_heads_ >= 0 && kv_heads_ <= heads_,
            "heads must be positive, and kv_heads from 0 to that");
  }

  void compute(const Call& call) const {
    const Tensor qkv = call.input(0, {kAnySize, kAnySize});
    const int64_t width = qkv.shape[1], size = width / (heads_ + 2 * kv_heads_);
    require(size > 0 && width == size * (heads_ + 2 * kv_heads_), "qkv must hold whole heads");
    const int64_t widths[] = {heads_ * size, kv_heads_ * size, kv_heads_ * size};
    Tensor weights[kParts];
    for (int part = 0; part < kParts; ++part) {
      weights[part] = call.input(1 + part, {kAnySize});
      const int64_t span = weights[part].shape[0];
      require(!weights[part].present || span == size || span == widths[part],
              kInputs[1 + part].name, " has size ", span,
              ", which is neither a head nor all of them");
    }
    auto* output = static_cast<float*>(call.output(0, {qkv.shape[0], width}));
    for (int64_t at = 0, part = 0; at < qkv.shape[0] * width; part = (part + 1) % kParts) {
      const Tensor& weight = weights[part];
      const int64_t span = weight.present ? weight.shape[0] : widths[part];
      for (const int64_t end = at + widths[part]; at < end; at += span) {
        if (weight.present) {
          rms_norm(qkv.as<float>() + at, weight.as<float>(), span, epsilon_, output + at);
        } else {
          std::copy_n(qkv.as<float>() + at, span, output + at);
        }
      }
    }
  }

 private:
  static constexpr int kParts = 3;
  int64_t heads_, kv_heads_;
  float epsilon_;
};

// Computes rms_norm(input), and adds the residual if there is one.
class PostNormOperator {
 public:
  static constexpr const char* kName = "PostNorm";
  static constexpr Port kInputs[] = {
      {"input", kFloat}, {"weight", kFloat}, {"residual", kFloat, kOptional}};
  static constexpr Type kOutputs[] = {kFloat};

  PostNormOperator(const Attributes& attributes, const Settings& settings)
      : threads_(settings.threads), epsilon_(attributes.real("epsilon")) {}

  void compute(const Call& call) const {
    const Tensor input = call.input(0, {kAnySize, kAnySize});
    const int64_t rows = input.shape[0], size = input.shape[1];
    const float* weight = call.input(1, {size}).as<float>();
    const float* residual = call.input(2, {rows, size}).as<float>();
    auto* output = static_cast<float*>(call.output(0, {rows, size}));
    parallel_for(rows < 4 ? 1 : threads_, rows, [&](int64_t row, int) {
      rms_norm(input.as<float>() + row * size, weight, size, epsilon_, output + row * size);
      if (!residual) return;
      for (int64_t i = row * size; i < (row + 1) * size; ++i) output[i] += residual[i];
    });
  }

 private:
  int threads_;
  float epsilon_;
};

// Computes cap * tanh(input / cap).
class SoftcapOperator {
 public:
  static constexpr const char* kName = "Softcap";
  static constexpr Port kInputs[] = {{"input", kFloat}};
  static constexpr Type kOutputs[] = {kFloat};

  SoftcapOperator(const Attributes& attributes, const Settings& settings)
      : settings_(settings), cap_(attributes.real("cap")) {
    require(cap_ > 0, "cap must be positive");
  }

  void compute(const Call& call) const {
    const Tensor input = call.input(0, {kAnySize, kAnySize});
    const int64_t rows = input.shape[0], size = input.shape[1];
    auto* output = static_cast<float*>(call.output(0, {rows, size}));
    parallel_for(settings_.threads, rows, [&](int64_t row, int) {
      settings_.kernels->softcap(input.as<float>() + row * size, size, cap_, output + row * size);
    });
  }

 private:
  Settings settings_;
  float cap_;
};

}  // namespace specc::ort
