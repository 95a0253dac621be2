// Each operator's inputs, and how they become the arguments of its kernels.
#include <algorithm>
#include <cstring>

#include "kernels/calls.h"
#include "operands.h"

namespace specc {
namespace {

Activation activation_of(Operands& in) {
  const int number = in.node().attributes.activation;
  in.require(number >= 0 && number < static_cast<int>(Activation::kCount), "no such activation");
  return static_cast<Activation>(number);
}

Norm norm_of(Operands& in, const std::string& weight, const std::string& bias, int size) {
  in.require(size % kChunk == 0, "a row's size must be a multiple of 8");
  in.require(in.find(weight) || !in.find(bias), bias + " needs " + weight);
  return {in.get(weight, {size}), in.get(bias, {size}), in.node().attributes.epsilon};
}

// `shape` ends with the outputs and the inputs. Quantised weights come in words of 32 bits.
Matrix matrix_of(Operands& in, const std::string& prefix, std::vector<int64_t> shape) {
  const std::string values = prefix + "weights", scales = prefix + "scales";
  if (!in.find(values)) return {};
  const int64_t inputs = shape.back(), words = in.size(values, -1);
  const bool is_quantised = in.find(values)->type == Type::kInt32;
  Matrix matrix{};
  matrix.bits = !is_quantised ? 16 : words * 4 == inputs ? 8 : 4;
  in.require(is_quantised == !!in.find(scales), "only quantised " + values + " have scales");
  in.require(inputs > 0 && inputs % (is_quantised ? kBlock : kChunk) == 0,
             "a matrix's inputs must be a multiple of 8, or of 32 if it is quantised");
  matrix.fp4 = in.node().attributes.fp4;
  in.require(!matrix.fp4 || matrix.bits == 4, "with fp4, " + values + " must have 4 bits");
  matrix.bias = in.get(prefix + "bias", {shape.begin(), shape.end() - 1});
  shape.back() = is_quantised ? inputs * matrix.bits / 32 : inputs;
  matrix.values = in.get(values, shape);
  shape.back() = inputs / kBlock;
  matrix.scales = in.get(scales, shape);
  return matrix;
}

// `experts` is the axis that comes before each matrix's own two, if there is one.
Linear matmul_of(Operands& in, std::vector<int64_t> experts) {
  Linear call{};
  call.type = in.half(), call.activation = activation_of(in);
  call.rows = in.size("input", 0), call.inputs = in.size("input", 1);
  call.outputs = in.size("weights", -2);
  call.input = in.get("input", {call.rows, call.inputs});
  call.input_scales = in.get("input_scales", {call.inputs});
  call.norm = norm_of(in, "norm_weight", "norm_bias", call.inputs);
  experts.insert(experts.end(), {call.outputs, call.inputs});
  call.matrix = matrix_of(in, "", experts), call.gate = matrix_of(in, "gate_", experts);
  in.require(!call.gate.bits || call.gate.bits == call.matrix.bits,
             "gate_weights must have the type of weights");
  in.require(call.gate.bits || call.activation != Activation::kClampedSilu,
             "a clamped SiLU needs gate_weights");
  return call;
}

Linear linear(Operands& in) {
  Linear call = matmul_of(in, {});
  call.residual = in.get("residual", {call.rows, call.outputs});
  call.output = in.output(call.outputs);
  return call;
}

Experts experts(Operands& in) {
  const Attributes& given = in.node().attributes;
  Experts call{};
  call.count = in.size("weights", 0), call.chosen = given.chosen, call.normalize = given.normalize;
  in.require(call.chosen >= 1 && call.chosen <= call.count && call.count <= kMaxExperts,
             "chosen must be from 1 to the number of experts, which is at most 1024");
  Linear& inner = call.inner = matmul_of(in, {call.count});
  call.down = matrix_of(in, "down_", {call.count, inner.inputs, inner.outputs});
  call.router_logits = in.get("router_logits", {inner.rows, call.count});
  call.choice_bias = in.get("choice_bias", {call.count}), call.share_epsilon = given.share_epsilon;
  inner.residual = in.get("residual", {inner.rows, inner.inputs});
  inner.output = in.output(inner.inputs);
  call.workspace = in.node().workspace;
  return call;
}

Embedding embedding(Operands& in) {
  Embedding call{};
  call.type = in.half(), call.rows = in.size("input_ids", 0);
  call.vocab_size = in.size("weights", 0), call.width = in.node().attributes.outputs;
  call.ids = in.get("input_ids", {call.rows});
  call.table = matrix_of(in, "", {call.vocab_size, call.width});
  in.require(call.table.bits == 8, "the table must be int8");
  call.output = in.output(call.width);
  return call;
}

RowNorms rows_of(Operands& in) {
  RowNorms call{};
  call.type = in.half(), call.rows = in.size("input", 0), call.width = in.size("input", 1);
  call.input = in.get("input", {call.rows, call.width});
  call.residual = in.get("residual", {call.rows, call.width});
  call.output = in.output(call.width);
  return call;
}

RowNorms post_norm(Operands& in) {
  RowNorms call = rows_of(in);
  call.parts[0] = {norm_of(in, "weight", "bias", call.width), 1, call.width};
  return call;
}

RowNorms head_norms(Operands& in) {
  RowNorms call = rows_of(in);
  const Attributes& given = in.node().attributes;
  const int64_t head_size = given.head_size,
                counts[] = {given.heads, given.kv_heads, given.kv_heads};
  const char* names[] = {"query_weight", "key_weight", "value_weight"};
  in.require(given.heads > 0 && given.kv_heads >= 0 && head_size > 0 &&
                 (counts[0] + 2 * counts[1]) * head_size == call.width,
             "input must be [rows, (heads + 2 kv_heads) head_size]");
  for (int part = 0; part < 3 && in.error().empty(); ++part) {
    const int width = counts[part] * head_size;
    const int size = width && in.size(names[part], 0) == width ? width : head_size;
    call.parts[part] = {norm_of(in, names[part], "", size), width / size, size};
  }
  return call;
}

Softcap softcap(Operands& in) {
  const RowNorms rows = rows_of(in);
  const float cap = in.node().attributes.softcap;
  in.require(cap > 0, "softcap must be positive");
  return {rows.input, rows.output, rows.type, static_cast<size_t>(rows.rows) * rows.width, cap};
}

template <bool kWritesCache>
TreeAttention attention(Operands& in) {
  const Attributes& given = in.node().attributes;
  TreeAttention call{};
  call.type = in.half(), call.writes_cache = kWritesCache, call.workspace = in.node().workspace;
  call.int8_cache = in.find("kv_pages")->type == Type::kInt8;
  call.heads = given.heads, call.kv_heads = given.kv_heads, call.head_size = given.head_size;
  call.window = given.window, call.scale = given.scale, call.softcap = given.softcap;
  call.bidirectional = given.bidirectional;
  call.rows = in.size("qkv", 0), call.rotary_size = in.size("rotary", 1);
  call.pages = in.size("kv_pages", 0), call.mask_words = in.size("tree_mask", 1);
  call.sequences = in.size("page_table", 0), call.table_width = in.size("page_table", 1);
  call.move_count = in.size("moves", 0);
  const int64_t size = call.head_size, kv_heads = call.kv_heads;
  in.require(size > 0 && size <= kMaxHeadSize && size % 16 == 0,
             "head_size must be a multiple of 16, up to 512");
  in.require(call.heads > 0 && kv_heads > 0 && call.heads % kv_heads == 0,
             "heads must be a positive multiple of kv_heads");
  in.require(call.rotary_size <= size && call.rotary_size % 2 == 0,
             "rotary must have an even width, up to head_size");
  in.require(call.window >= 0 && call.softcap >= 0, "window and softcap cannot be negative");
  in.require(std::min({call.pages, call.mask_words, call.sequences, call.table_width}) > 0,
             "kv_pages, tree_mask and page_table cannot be empty");
  in.require(std::max(call.pages, call.table_width) <= 1 << 24, "there are too many pages");
  call.qkv = in.get("qkv", {call.rows, (call.heads + (kWritesCache ? 2 * kv_heads : 0)) * size});
  call.rotary = in.get("rotary", {call.rows, call.rotary_size});
  call.kv_pages =
      in.get("kv_pages", {call.pages, kv_heads, 2, kPageSize, size + (call.int8_cache ? 4 : 0)});
  call.slots = in.get("slots", {call.rows});
  call.tree_mask = in.get("tree_mask", {call.rows, call.mask_words});
  call.row_starts = in.get("row_starts", {call.sequences + 1ll});
  call.prefix_lens = in.get("prefix_lens", {call.sequences});
  call.page_table = in.get("page_table", {call.sequences, call.table_width});
  call.moves = in.get("moves", {call.move_count, 2});
  call.sinks = in.get("sinks", {call.heads});
  call.lookahead = in.get("lookahead", {call.rows, 1});
  call.output = in.output(call.heads * size);
  return call;
}

Recurrence recurrence_of(Operands& in, int64_t state_size, int64_t entry_size) {
  Recurrence call{};
  call.rows = in.size("input", 0), call.update_count = in.size("updates", 0);
  call.sequences = in.size("row_starts", 0) - 1;
  call.state_slots = in.size("states", 0), call.tail_entries = in.size("tail", 0);
  in.require(call.sequences > 0 && call.update_count > 0, "it needs a sequence and an update");
  call.updates = in.get("updates", {call.update_count, 4});
  call.row_starts = in.get("row_starts", {call.sequences + 1});
  call.states = in.get("states", {call.state_slots, state_size});
  call.tail = in.get("tail", {call.tail_entries, entry_size});
  return call;
}

CausalConv causal_conv(Operands& in) {
  CausalConv call{};
  call.type = in.half(), call.activation = activation_of(in);
  call.taps = in.size("weight", 0), call.channels = in.size("weight", 1);
  in.require(call.taps >= 1 && call.taps <= kMaxTaps, "weight must have from 1 to 8 taps");
  call.recurrence = recurrence_of(in, int64_t{call.taps} * call.channels, call.channels);
  call.input = in.get("input", {call.recurrence.rows, call.channels});
  call.weight = in.get("weight", {call.taps, call.channels});
  call.bias = in.get("bias", {call.channels});
  call.output = in.output(call.channels);
  return call;
}

template <bool kScans>
DeltaRule delta_rule(Operands& in) {
  const Attributes& given = in.node().attributes;
  DeltaRule call{};
  call.type = in.half(), call.epsilon = given.epsilon, call.workspace = in.node().workspace;
  const int64_t heads = call.value_heads = given.value_heads;
  const int64_t keys = call.key_size = given.key_size, values = call.value_size = given.value_size;
  call.key_heads = given.key_heads;
  in.require(heads > 0 && call.key_heads > 0 && heads % call.key_heads == 0,
             "value_heads must be a positive multiple of key_heads");
  in.require(std::min(keys, values) > 0 && std::max(keys, values) <= kMaxKeySize &&
                 (keys | values) % 16 == 0,
             "key_size and value_size must be multiples of 16, up to 256");
  if (!in.error().empty()) return call;
  call.recurrence = recurrence_of(in, heads * keys * values, heads * (keys + values + 2));
  call.qkv = in.get("input", {call.recurrence.rows, 2 * keys * call.key_heads + heads * values});
  call.gates = in.get(kScans ? "times" : "gates", {call.recurrence.rows, (kScans ? 1 : 2) * heads});
  call.log_rate = in.get("log_rate", {heads});
  call.time_bias = in.get("time_bias", {heads});
  call.gain = in.get("gain", {kScans ? heads * values : values});
  if (kScans) {
    call.output_gate = in.get("output_gate", {call.recurrence.rows, heads * values});
    call.skip = in.get("skip", {heads});
  }
  call.output = in.output(heads * values);
  return call;
}

template <auto bind>
const char* run(Operands& in, size_t* bytes, void* stream) {
  const auto call = bind(in);
  in.require(in.node().inputs[0].shape[0] > 0, "it needs at least one row");
  if (!in.error().empty()) return in.error().c_str();
  if (!bytes) return launch(call, stream);
  *bytes = workspace_bytes(call);
  return nullptr;
}

const char* run_node(const Node& node, size_t* workspace_bytes, void* stream) {
  thread_local std::string message;
  for (const Operator& op : operators()) {
    if (std::strcmp(op.name, node.name) != 0) continue;
    Operands operands(op, node);
    const bool has_inputs = operands.error().empty();
    const char* error =
        has_inputs ? op.run(operands, workspace_bytes, stream) : operands.error().c_str();
    return error ? (message = std::string(op.name) + ": " + error).c_str() : nullptr;
  }
  return (message = std::string("there is no operator ") + node.name).c_str();
}

Input half(const char* name) { return {name, Kind::kHalf}; }
Input optional(const char* name) { return {name, Kind::kHalf, Input::kOptional}; }
Input late(const char* name, Kind kind = Kind::kHalf) {
  return {name, kind, Input::kOptional, true};
}
Input index(const char* name) { return {name, Kind::kIndex}; }
Input weights(const char* name) { return {name, Kind::kWeights}; }
Input state(const char* name) { return {name, Kind::kFloat, Input::kState}; }

std::vector<Input> attention_inputs(Input cache) {
  return {half("qkv"),
          {"rotary", Kind::kFloat},
          cache,
          index("slots"),
          index("tree_mask"),
          index("row_starts"),
          index("prefix_lens"),
          index("page_table"),
          index("moves"),
          late("sinks"),
          late("lookahead", Kind::kIndex)};
}

}  // namespace

const std::vector<Operator>& operators() {
  static const std::vector<Operator> table{
      {"Linear",
       run<linear>,
       {half("input"), weights("weights"), optional("scales"),
        Input{"gate_weights", Kind::kWeights, Input::kOptional}, optional("gate_scales"),
        optional("norm_weight"), optional("norm_bias"), optional("input_scales"),
        optional("residual"), optional("bias"), optional("gate_bias")}},
      {"Experts",
       run<experts>,
       {half("input"), weights("weights"), optional("scales"),
        Input{"gate_weights", Kind::kWeights, Input::kOptional}, optional("gate_scales"),
        optional("norm_weight"), optional("norm_bias"), optional("input_scales"),
        optional("residual"), weights("down_weights"), optional("down_scales"),
        half("router_logits"), late("bias"), late("gate_bias"), late("down_bias"),
        late("choice_bias")}},
      {"Embedding", run<embedding>, {index("input_ids"), weights("weights"), half("scales")}},
      {"PostNorm",
       run<post_norm>,
       {half("input"), half("weight"), optional("bias"), optional("residual")}},
      {"HeadNorms",
       run<head_norms>,
       {half("input"), half("query_weight"), optional("key_weight"), optional("value_weight")}},
      {"Softcap", run<softcap>, {half("input")}},
      {"TreeAttention", run<attention<true>>,
       attention_inputs({"kv_pages", Kind::kCache, Input::kState})},
      {"SharedAttention", run<attention<false>>, attention_inputs({"kv_pages", Kind::kCache})},
      {"CausalConv",
       run<causal_conv>,
       {half("input"), index("updates"), index("row_starts"), state("states"), state("tail"),
        half("weight"), optional("bias")}},
      {"DeltaRule",
       run<delta_rule<false>>,
       {half("input"), half("gates"), index("updates"), index("row_starts"), state("states"),
        state("tail"), half("log_rate"), half("time_bias"), half("gain")}},
      {"SelectiveScan",
       run<delta_rule<true>>,
       {half("input"), half("times"), half("output_gate"), index("updates"), index("row_starts"),
        state("states"), state("tail"), half("log_rate"), half("time_bias"), half("gain"),
        half("skip")}},
  };
  return table;
}

const char* specc_check_node(const Node* node, size_t* workspace_bytes) {
  return run_node(*node, workspace_bytes, nullptr);
}

const char* specc_run_node(const Node* node, void* stream) {
  return run_node(*node, nullptr, stream);
}

}  // namespace specc
