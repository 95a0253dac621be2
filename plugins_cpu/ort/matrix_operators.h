// The operators that read packed weights: Linear, PackedExperts and Embedding.
#pragma once

#include <algorithm>

#include "launch.h"
#include "ort/node.h"
#include "require.h"
#include "weights_hook.h"

namespace specc::ort {

constexpr int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

inline WeightKernels Kernels::* layout_of(const Attributes& attributes) {
  const std::string tag = attributes.text("layout");
  if (tag == "int4-p16-g32") return &Kernels::int4_g32;
  if (tag == "int4-p16-g256-s32") return &Kernels::int4_s32;
  if (tag == "int4-p16-g256-s64") return &Kernels::int4_s64;
  if (tag == "int8-p16-g64-a64" || tag == "int8-p16-g64") return &Kernels::int8_g64;
  if (tag == "mxfp4-p16-g32") return &Kernels::mxfp4;
  if (tag == "int8-p16-g256") return &Kernels::int8_g256;
  require(tag == "fp32-p16", "unknown weight layout ", tag);
  return &Kernels::fp32_weights;
}

// A matrix of `outputs` x `inputs` weights, given as two of a node's inputs: values, then scales.
class PackedInput {
 public:
  // An expert's down matrix is `transposed`: its sizes are those of its up matrix, swapped.
  PackedInput(const Attributes& attributes, const Settings& settings, bool transposed = false)
      : inputs(attributes.integer(transposed ? "outputs" : "inputs")),
        outputs(attributes.integer(transposed ? "inputs" : "outputs")) {
    kernels = &(settings.kernels->*layout_of(attributes));
    require(inputs > 0 && inputs < INT32_MAX && outputs > 0 && outputs < INT32_MAX,
            "inputs and outputs must be positive 32-bit sizes");
  }

  // A gated matrix has two halves of `outputs` each, which are padded separately. The experts'
  // matrices lie end to end, and this returns the first.
  PackedMatrix read(const Call& call, int halves, int port = 1, int64_t experts = 1) const {
    const int64_t panels = halves * round_up(outputs, kPanelsPerTask * kLanes / halves) / kLanes;
    const int64_t blocks = round_up(inputs, kPadding) / kBlock;
    const bool quantised = kernels->span > 0;
    const int64_t block_size = kernels->block_bytes / (quantised ? 1 : sizeof(float));
    const Tensor values = call.input(port, {experts * panels, blocks, block_size});
    const int64_t spans = quantised ? spans_in(blocks, kernels->span) : kAnySize;
    const Tensor scales = call.input(port + 1, {experts * panels, spans, kernels->span_halves});
    require(values.type == (quantised ? kUint8 : kFloat), "weights do not match their layout");
    require(scales.present == quantised, "scales go with integer weights, and only with them");
    require(!quantised || scales.type == (kernels->span_halves > kLanes ? kUint16 : kFloat16),
            "scales do not match their layout");
    return {values.data, scales.as<Half>(), panels, blocks};
  }

  const int64_t inputs, outputs;
  const WeightKernels* kernels;
};

struct NamedActivation {
  const char* name;
  Activation function;
  bool gated;
};

constexpr NamedActivation kActivations[] = {
    {"none", Activation::kNone, false},   {"silu", Activation::kSilu, false},
    {"gelu", Activation::kGelu, false},   {"gelu_tanh", Activation::kGeluTanh, false},
    {"relu", Activation::kRelu, false},   {"swiglu", Activation::kSilu, true},
    {"geglu", Activation::kGelu, true},   {"geglu_tanh", Activation::kGeluTanh, true},
    {"reglu", Activation::kRelu, true},   {"sigmoid", Activation::kSigmoid, false},
    {"relu2", Activation::kRelu2, false}, {"clamped_swiglu", Activation::kClampedSilu, true},
};

inline NamedActivation activation_of(const Attributes& attributes) {
  const std::string name = attributes.text("activation");
  const auto* found = std::find_if(std::begin(kActivations), std::end(kActivations),
                                   [&](const auto& known) { return name == known.name; });
  require(found != std::end(kActivations), "unknown activation ", name);
  return *found;
}

class LinearOperator {
 public:
  static constexpr const char* kName = "Linear";
  static constexpr Port kInputs[] = {{"input", kFloat},
                                     {"weights", kAny},
                                     {"scales", kAny, kOptional},
                                     {"norm_weight", kFloat, kOptional},
                                     {"residual", kFloat, kOptional},
                                     {"norm_bias", kFloat, kOptional},
                                     {"bias", kFloat, kOptional},
                                     {"input_scales", kFloat, kOptional}};
  static constexpr Type kOutputs[] = {kFloat};

  LinearOperator(const Attributes& attributes, const Settings& settings)
      : matrix_(attributes, settings),
        threads_(settings.threads),
        epsilon_(attributes.real("epsilon")),
        activation_(activation_of(attributes)) {}

  void compute(const Call& call) const {
    const Tensor input = call.input(0, {kAnySize, matrix_.inputs});
    Linear op;
    op.rows = input.shape[0];
    op.inputs = matrix_.inputs;
    op.outputs = matrix_.outputs;
    op.epsilon = epsilon_;
    op.activation = activation_.function;
    op.gated = activation_.gated;
    op.input = input.as<float>();
    op.weights = matrix_.read(call, op.gated ? 2 : 1);
    op.norm_weight = call.input(3, {op.inputs}).as<float>();
    op.residual = call.input(4, {op.rows, op.outputs}).as<float>();
    op.norm_bias = call.input(5, {op.inputs}).as<float>();
    op.bias = call.input(6, {op.outputs * (op.gated ? 2 : 1)}).as<float>();
    op.input_scales = call.input(7, {op.inputs}).as<float>();
    require(op.norm_weight || !op.norm_bias, "norm_bias needs norm_weight");
    op.output = static_cast<float*>(call.output(0, {op.rows, op.outputs}));
    require(!weights_hook || weights_hook(op.weights.values), "the weights could not be read");
    launch_linear(*matrix_.kernels, op, threads_);
  }

 private:
  PackedInput matrix_;
  int threads_;
  float epsilon_;
  NamedActivation activation_;
};

// Computes the weighted sum of each row's chosen experts, which are MLPs of norm(input), and
// adds the residual if there is one.
class ExpertsOperator {
 public:
  static constexpr const char* kName = "PackedExperts";
  static constexpr Port kInputs[] = {{"input", kFloat},
                                     {"weights", kAny},
                                     {"scales", kAny, kOptional},
                                     {"down_weights", kAny},
                                     {"down_scales", kAny, kOptional},
                                     {"router_logits", kFloat},
                                     {"norm_weight", kFloat, kOptional},
                                     {"residual", kFloat, kOptional},
                                     {"input_scales", kFloat, kOptional},
                                     {"bias", kFloat, kOptional},
                                     {"down_bias", kFloat, kOptional},
                                     {"choice_bias", kFloat, kOptional}};
  static constexpr Type kOutputs[] = {kFloat};

  ExpertsOperator(const Attributes& attributes, const Settings& settings)
      : up_(attributes, settings),
        down_(attributes, settings, /*transposed=*/true),
        settings_(settings),
        chosen_(attributes.integer("chosen")),
        normalize_(attributes.integer("normalize")),
        epsilon_(attributes.real("epsilon")),
        share_epsilon_(attributes.real("share_epsilon", 0)),
        activation_(activation_of(attributes)) {}

  void compute(const Call& call) const {
    const Tensor input = call.input(0, {kAnySize, up_.inputs});
    const int64_t rows = input.shape[0];
    const Tensor router_logits = call.input(5, {rows, kAnySize});
    Experts op{};
    op.count = router_logits.shape[1];
    require(chosen_ >= 1 && chosen_ <= op.count, "cannot choose ", chosen_, " of ", op.count,
            " experts");
    op.chosen = chosen_;
    op.normalize = normalize_;
    op.share_epsilon = share_epsilon_;
    op.choice_bias = call.input(11, {op.count}).as<float>();
    op.router_logits = router_logits.as<float>();
    op.up.input = input.as<float>();
    op.up.norm_weight = call.input(6, {up_.inputs}).as<float>();
    op.up.input_scales = call.input(8, {up_.inputs}).as<float>();
    const int halves = activation_.gated ? 2 : 1;
    op.up.weights = up_.read(call, halves, 1, op.count);
    op.up.bias = call.input(9, {op.count, halves * up_.outputs}).as<float>();
    op.up.rows = rows;
    op.up.inputs = up_.inputs;
    op.up.outputs = up_.outputs;
    op.up.epsilon = epsilon_;
    op.up.activation = activation_.function;
    op.up.gated = activation_.gated;
    op.down = down_.read(call, 1, 3, op.count);
    op.down_bias = call.input(10, {op.count, up_.inputs}).as<float>();
    op.residual = call.input(7, {rows, up_.inputs}).as<float>();
    op.output = static_cast<float*>(call.output(0, {rows, up_.inputs}));
    launch_experts(*settings_.kernels, *up_.kernels, op, settings_.threads);
  }

 private:
  PackedInput up_, down_;
  Settings settings_;
  int64_t chosen_;
  bool normalize_;
  float epsilon_, share_epsilon_;
  NamedActivation activation_;
};

// Reads rows of a packed matrix, so that a tied output head and its embedding are stored once.
class EmbeddingOperator {
 public:
  static constexpr const char* kName = "Embedding";
  static constexpr Port kInputs[] = {
      {"input_ids", kInt32}, {"weights", kAny}, {"scales", kAny, kOptional}};
  static constexpr Type kOutputs[] = {kFloat};

  EmbeddingOperator(const Attributes& attributes, const Settings& settings)
      : matrix_(attributes, settings) {}

  void compute(const Call& call) const {
    const Tensor ids = call.input(0, {kAnySize});
    const PackedMatrix weights = matrix_.read(call, 1);
    auto* output = static_cast<float*>(call.output(0, {ids.shape[0], matrix_.inputs}));
    for (int64_t row = 0; row < ids.shape[0]; ++row) {
      const int32_t token = ids.as<int32_t>()[row];
      require(token >= 0 && token < matrix_.outputs, "token ", token,
              " is outside the vocabulary of ", matrix_.outputs);
      matrix_.kernels->unpack(weights, token, matrix_.inputs, output + row * matrix_.inputs);
    }
  }

 private:
  PackedInput matrix_;
};

}  // namespace specc::ort
