// The operators that keep a recurrent state: CausalConv, DeltaRule and SelectiveScan.
#pragma once

#include "launch.h"
#include "ort/matrix_operators.h"

namespace specc::ort {

// Binds the first three inputs (updates, states, tail), and the last two outputs (states, tail).
inline void bind_recurrence(const Call& call, int64_t rows, int64_t state_size, int64_t entry_size,
                            Recurrence& op) {
  const Tensor updates = call.input(0, {kAnySize, sizeof(StateUpdate) / sizeof(int32_t)});
  const Tensor states = call.input(1, {kAnySize, state_size});
  const Tensor tail = call.input(2, {kAnySize, entry_size});
  require(call.output(1, {states.shape[0], state_size}) == states.data &&
              call.output(2, {tail.shape[0], entry_size}) == tail.data,
          "states and tail are updated in place: bind each one's input and output to one buffer");
  op.updates = updates.as<StateUpdate>();
  op.update_count = updates.shape[0];
  op.states = states.as<float>();
  op.state_count = states.shape[0];
  op.tail = tail.as<float>();
  op.tail_entries = tail.shape[0];
  op.rows = rows;
}

class CausalConvOperator {
 public:
  static constexpr const char* kName = "CausalConv";
  static constexpr Port kInputs[] = {{"updates", kInt32}, {"states", kFloat},
                                     {"tail", kFloat},    {"input", kFloat},
                                     {"weight", kFloat},  {"bias", kFloat, kOptional}};
  static constexpr Type kOutputs[] = {kFloat, kFloat, kFloat};

  CausalConvOperator(const Attributes& attributes, const Settings& settings)
      : settings_(settings), activation_(activation_of(attributes)) {
    require(!activation_.gated, "a convolution's activation cannot be gated");
  }

  void compute(const Call& call) const {
    const Tensor input = call.input(3, {kAnySize, kAnySize});
    CausalConv op;
    op.channels = input.shape[1];
    const Tensor weight = call.input(4, {kAnySize, op.channels});
    op.taps = weight.shape[0];
    require(op.taps > 0, "weight needs at least one tap");
    require(op.channels % kLanes == 0, "the channels must be a multiple of ", kLanes);
    bind_recurrence(call, input.shape[0], op.taps * op.channels, op.channels, op);
    op.input = input.as<float>();
    op.weight = weight.as<float>();
    op.bias = call.input(5, {op.channels}).as<float>();
    op.activation = activation_.function;
    op.output = static_cast<float*>(call.output(0, {op.rows, op.channels}));
    launch_convolution(*settings_.kernels, op, settings_.threads);
  }

 private:
  Settings settings_;
  NamedActivation activation_;
};

inline DeltaRule head_sizes_of(const Attributes& attributes) {
  DeltaRule op{};
  op.key_heads = attributes.integer("key_heads");
  op.value_heads = attributes.integer("value_heads");
  op.key_size = attributes.integer("key_size");
  op.value_size = attributes.integer("value_size");
  op.epsilon = attributes.real("epsilon");
  require(op.key_heads > 0 && op.value_heads > 0 && op.value_heads <= INT16_MAX &&
              op.value_heads % op.key_heads == 0,
          "value_heads must be a multiple of key_heads");
  for (const int64_t size : {op.key_size, op.value_size}) {
    require(size > 0 && size <= kMaxHeadSize && size % kLanes == 0,
            "key_size and value_size must be multiples of ", kLanes, ", up to ", kMaxHeadSize);
  }
  return op;
}

// Binds the states, qkv and the output, which a delta rule and a scan have in common.
inline void bind_heads(const Call& call, DeltaRule& op) {
  const int64_t values = op.value_heads * op.value_size;
  const Tensor qkv = call.input(3, {kAnySize, 2 * op.key_heads * op.key_size + values});
  bind_recurrence(call, qkv.shape[0], op.key_size * values,
                  op.value_heads * (op.key_size + op.value_size + kDeltaGates), op);
  op.qkv = qkv.as<float>();
  op.output = static_cast<float*>(call.output(0, {op.rows, values}));
}

class DeltaRuleOperator {
 public:
  static constexpr const char* kName = "DeltaRule";
  static constexpr Port kInputs[] = {
      {"updates", kInt32}, {"states", kFloat},   {"tail", kFloat},      {"qkv", kFloat},
      {"gates", kFloat},   {"log_rate", kFloat}, {"time_bias", kFloat}, {"gain", kFloat}};
  static constexpr Type kOutputs[] = {kFloat, kFloat, kFloat};

  DeltaRuleOperator(const Attributes& attributes, const Settings& settings)
      : settings_(settings), sizes_(head_sizes_of(attributes)) {}

  void compute(const Call& call) const {
    DeltaRule op = sizes_;
    bind_heads(call, op);
    op.gates = call.input(4, {op.rows, kDeltaGates * op.value_heads}).as<float>();
    op.log_rate = call.input(5, {op.value_heads}).as<float>();
    op.time_bias = call.input(6, {op.value_heads}).as<float>();
    op.norm_weight = call.input(7, {op.value_size}).as<float>();
    launch_delta_rule(*settings_.kernels, op, settings_.threads);
  }

 private:
  Settings settings_;
  DeltaRule sizes_;
};

class SelectiveScanOperator {
 public:
  static constexpr const char* kName = "SelectiveScan";
  static constexpr Port kInputs[] = {
      {"updates", kInt32}, {"states", kFloat},      {"tail", kFloat},     {"qkv", kFloat},
      {"times", kFloat},   {"output_gate", kFloat}, {"log_rate", kFloat}, {"time_bias", kFloat},
      {"gain", kFloat},    {"skip", kFloat}};
  static constexpr Type kOutputs[] = {kFloat, kFloat, kFloat};

  SelectiveScanOperator(const Attributes& attributes, const Settings& settings)
      : settings_(settings), sizes_(head_sizes_of(attributes)) {}

  void compute(const Call& call) const {
    SelectiveScan op{sizes_, nullptr, nullptr};
    const int64_t heads = op.value_heads, values = heads * op.value_size;
    bind_heads(call, op);
    op.gates = call.input(4, {op.rows, heads}).as<float>();
    op.output_gate = call.input(5, {op.rows, values}).as<float>();
    op.log_rate = call.input(6, {heads}).as<float>();
    op.time_bias = call.input(7, {heads}).as<float>();
    op.norm_weight = call.input(8, {values}).as<float>();
    op.skip = call.input(9, {heads}).as<float>();
    launch_scan(*settings_.kernels, op, settings_.threads);
  }

 private:
  Settings settings_;
  DeltaRule sizes_;
};

}  // namespace specc::ort
