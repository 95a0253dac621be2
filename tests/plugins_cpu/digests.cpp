// Runs every kernel on seeded inputs, and prints "instruction-set case digest" for each result.
// It needs neither Python nor ONNX Runtime, so it can run under an emulator.
#include <cstdio>
#include <numeric>
#include <random>
#include <string>

#include "launch.h"
#include "processor.h"

using namespace specc;

namespace {

constexpr int kThreads = 2;

class Cases {
 public:
  explicit Cases(const InstructionSet& set) : set_(set), kernels_(*set.kernels) {}

  void run() {
    for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 11, 13, 33, 65, 70}) {
      linear("int4", kernels_.int4_g32, nibbles(), rows);
      linear("int4-fine", kernels_.int4_s32, nibbles(), rows);
      linear("int4-wide", kernels_.int4_s64, nibbles(), rows);
      linear("mxfp4", kernels_.mxfp4, nibbles(), rows);
      linear("int8", kernels_.int8_g64, bytes(), rows);
      linear("int8-wide", kernels_.int8_g256, bytes(), rows);
      linear("fp32", kernels_.fp32_weights, floats(kWeights), rows);
    }
    for (int window : {0, 21}) {
      attention<int8_t>("int8-cache", kernels_.int8_cache, window);
      attention<Half>("fp16-cache", kernels_.fp16_cache, window);
      attention<float>("fp32-cache", kernels_.fp32_cache, window);
    }
    recurrences();
    top_k();
  }

 private:
  static constexpr int kPanels = 8, kBlocks = 10, kWeights = kPanels * kLanes * kBlocks * kBlock;

  int between(int low, int high) { return low + random_() % (high - low + 1); }

  template <class T, class Make>
  static std::vector<T> filled(size_t size, const Make& make) {
    std::vector<T> values(size);
    for (size_t i = 0; i < size; ++i) values[i] = make(i);
    return values;
  }

  std::vector<float> floats(size_t size) {
    return filled<float>(size, [&](size_t) { return between(-30000, 30000) / 14999.f; });
  }

  std::vector<uint8_t> nibbles() {
    return filled<uint8_t>(kWeights / 2, [&](size_t) { return between(0, 255); });
  }

  // One quad of each block has the full range, which leaves its halves just within their norm.
  std::vector<uint8_t> bytes() {
    return filled<uint8_t>(kWeights, [&](size_t i) {
      const bool wide = i / (4 * kLanes) % 8 == i / (kBlock * kLanes) % 8;
      return 128 + (wide ? between(-127, 127) : between(-42, 42));
    });
  }

  template <class Value>
  void linear(const std::string& name, const WeightKernels& kernels,
              const std::vector<Value>& values, int rows) {
    const auto scales = filled<Half>(kWeights, [&](size_t i) {
      const bool is_grid = kernels.span && i % kernels.span_halves >= kLanes;
      return is_grid ? between(0, 0xFFFF) : between(7e3, 9e3);
    });
    Linear op{};
    op.weights = {values.data(), scales.data(), kPanels, kBlocks};
    op.rows = rows;
    op.inputs = kBlocks * kBlock - 5;
    op.gated = rows % 2;
    op.outputs = kPanels * kLanes / (1 + op.gated) - 3;
    op.epsilon = 1e-5f;
    op.activation = static_cast<Activation>(rows % 5);
    const auto input = floats(rows * op.inputs), norm = floats(2 * op.inputs);
    const auto bias = floats(2 * op.outputs), residual = floats(rows * op.outputs);
    std::vector<float> output(rows * op.outputs), unpacked(op.inputs);
    op.input = input.data();
    op.norm_weight = rows % 3 > 0 ? norm.data() : nullptr;
    op.norm_bias = rows % 3 > 1 ? norm.data() + op.inputs : nullptr;
    op.input_scales = rows % 4 > 1 ? norm.data() + 1 : nullptr;
    op.bias = bias.data();
    op.residual = residual.data();
    op.output = output.data();
    launch_linear(kernels, op, kThreads);
    print(name + "-product-" + std::to_string(rows), output);
    kernels.unpack(op.weights, rows, op.inputs, unpacked.data());
    print(name + "-embedding-" + std::to_string(rows), unpacked);
  }

  // A prompt, and then trees of every size up to 7 after it.
  template <class Element>
  void attention(const std::string& name, const CacheKernels& kernels, int window) {
    constexpr int kPageSize = 32, kPrompt = 31;
    const int32_t pages[] = {0, 1}, moves[] = {3, 5};
    Attention op{};
    op.heads = 2, op.kv_heads = 2, op.head_size = 80, op.rotary_size = 32;
    op.page_size = kPageSize, op.mask_words = 1, op.window = window, op.scale = 0.11f;
    std::vector<Element> cache(2 * op.kv_heads * 2 * kPageSize * (op.head_size + kKvScaleBytes));
    op.kv_pages = cache.data();
    op.moves = moves;
    for (int32_t rows : {kPrompt, 1, 2, 3, 4, 5, 6, 7}) {
      const int32_t prefix = rows == kPrompt ? 0 : kPrompt, row_starts[] = {0, rows};
      const auto qkv = floats(rows * (op.heads + 2 * op.kv_heads) * op.head_size);
      const auto rotary = floats(rows * op.rotary_size);
      const auto slots = filled<int32_t>(rows, [&](size_t row) { return prefix + row; });
      std::vector<int32_t> mask(rows, 1);
      for (int row = 1; row < rows; ++row) {
        mask[row] = mask[prefix ? between(0, row - 1) : row - 1] | 1 << row;
      }
      std::vector<float> output(rows * op.heads * op.head_size);
      op.rows = rows;
      op.qkv = qkv.data();
      op.rotary = rotary.data();
      op.slots = slots.data();
      op.tree_mask = mask.data();
      op.move_count = prefix > 0;
      op.output = output.data();
      launch_attention(kernels, op, {row_starts, &prefix, pages, 1, 2, 2}, kThreads);
      print(name + "-" + std::to_string(window) + "-" + std::to_string(rows), output);
    }
  }

  // Two certain rows, a tree of three, and a replay of two of those before one more row.
  void recurrences() {
    constexpr int kRows = 6, kChannels = 2 * 32 + 2 * 48;
    const StateUpdate updates[] = {{0, -1, -1, 0}, {1, -1, 0, 1}, {2, 0, 1, -2}, {3, 1, -2, -3},
                                   {4, 2, -2, -2}, {-1, 0, 1, 0}, {-1, 2, 0, 0}, {5, 0, 0, -2}};
    const auto input = floats(kRows * kChannels), weights = floats(5 * kChannels);
    std::vector<float> states(2 * 2 * 32 * 48), tail(3 * 200), output(kRows * kChannels);
    const Recurrence common{updates, states.data(), tail.data(), output.data(), 8, 2, 3, kRows};
    const float* weight = weights.data();
    launch_convolution(
        kernels_,
        {common, input.data(), weight, weight + 4 * kChannels, kChannels, 4, Activation::kSilu},
        kThreads);
    print("convolution", output);
    const DeltaRule rule{common, input.data(), weight, weight + 30, weight + 40, weight + 50, 1,
                         2,      32,           48,     1e-6f};
    launch_delta_rule(kernels_, rule, kThreads);
    print("delta-rule", output);
    launch_scan(kernels_, {rule, input.data(), weight + 60}, kThreads);
    print("selective-scan", output);
  }

  void top_k() {
    const auto logits = floats(1000);
    std::vector<int32_t> tokens(9);
    std::vector<float> probabilities(tokens.size());
    kernels_.top_k(logits.data(), logits.size(), tokens.size(), tokens.data(),
                   probabilities.data());
    print("top-tokens", tokens);
    print("top-probabilities", probabilities);
  }

  template <class T>
  void print(const std::string& name, const std::vector<T>& values) const {
    const auto* data = reinterpret_cast<const uint8_t*>(values.data());
    const auto digest =
        std::accumulate(data, data + values.size() * sizeof(T), 0ull,
                        [](auto sum, uint8_t byte) { return sum * 1000003 + byte; });
    std::printf("%s %s %016llx\n", set_.name.c_str(), name.c_str(), digest);
  }

  const InstructionSet& set_;
  const Kernels& kernels_;
  std::mt19937 random_;  // the standard fixes its numbers
};

}  // namespace

int main() {
  for (const InstructionSet& set : instruction_sets()) Cases(set).run();
}
