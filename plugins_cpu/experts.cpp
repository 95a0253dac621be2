// A mixture of experts: route the rows, run two grouped matmuls, and add up each row's results.
#include <algorithm>
#include <numeric>

#include "launch.h"
#include "scratch.h"
#include "thread_pool.h"

namespace specc {
namespace {

// A pair is a row and one of its experts. They are numbered by row, and then by rank.
struct Pairs {
  std::vector<int32_t> experts;
  std::vector<float> shares;
};

Pairs route(const Kernels& kernels, const Experts& op) {
  const size_t size = op.up.rows * op.chosen;
  Pairs pairs{std::vector<int32_t>(size), std::vector<float>(size)};
  std::vector<float> sigmoids(op.choice_bias ? op.count : 0), biased(sigmoids);
  for (int64_t row = 0; row < op.up.rows; ++row) {
    const float* logits = op.router_logits + row * op.count;
    int32_t* experts = &pairs.experts[row * op.chosen];
    float* shares = &pairs.shares[row * op.chosen];
    if (op.choice_bias) {
      kernels.sigmoid(logits, op.count, sigmoids.data());
      for (int64_t i = 0; i < op.count; ++i) biased[i] = sigmoids[i] + op.choice_bias[i];
      kernels.top_k(biased.data(), op.count, op.chosen, experts, shares);
      for (int64_t rank = 0; rank < op.chosen; ++rank) shares[rank] = sigmoids[experts[rank]];
    } else {
      kernels.top_k(logits, op.count, op.chosen, experts, shares);
    }
    if (!op.normalize) continue;
    const float total = std::accumulate(shares, shares + op.chosen, 0.f) + op.share_epsilon;
    for (int64_t rank = 0; rank < op.chosen; ++rank) shares[rank] /= total;
  }
  return pairs;
}

PackedMatrix expert_matrix(const WeightKernels& format, PackedMatrix first, int64_t expert) {
  const int64_t blocks = expert * first.panels * first.blocks;
  first.values = static_cast<const char*>(first.values) + blocks * format.block_bytes;
  if (first.scales) {
    first.scales +=
        expert * first.panels * spans_in(first.blocks, format.span) * format.span_halves;
  }
  return first;
}

}  // namespace

void launch_experts(const Kernels& kernels, const WeightKernels& format, const Experts& op,
                    int threads) {
  const int64_t rows = op.up.rows, pairs = rows * op.chosen;
  const int64_t hidden = op.up.inputs, inner = op.up.outputs;
  if (rows == 0) return;
  const Pairs routed = route(kernels, op);
  std::vector<int32_t> places(pairs), sorted_rows(pairs), starts(op.count + 1);
  for (const int32_t expert : routed.experts) ++starts[expert + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int32_t> next = starts;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    places[pair] = next[routed.experts[pair]]++;
    sorted_rows[places[pair]] = pair / op.chosen;
  }

  auto* inners = static_cast<float*>(scratch<Experts>(pairs * (inner + hidden) * sizeof(float)));
  float* results = inners + pairs * inner;
  std::vector<Linear> ups, downs;
  for (int64_t expert = 0; expert < op.count; ++expert) {
    if (starts[expert] == starts[expert + 1]) continue;
    Linear &up = ups.emplace_back(op.up), &down = downs.emplace_back();
    up.rows = down.rows = starts[expert + 1] - starts[expert];
    up.input_rows = &sorted_rows[starts[expert]];
    up.weights = expert_matrix(format, op.up.weights, expert);
    if (up.bias) up.bias += expert * inner * (up.gated ? 2 : 1);
    down.input = up.output = inners + starts[expert] * inner;
    down.weights = expert_matrix(format, op.down, expert);
    if (op.down_bias) down.bias = op.down_bias + expert * hidden;
    down.output = results + starts[expert] * hidden;
    down.inputs = inner;
    down.outputs = hidden;
  }
  launch_together(format, ups, pairs, threads);
  launch_together(format, downs, pairs, threads);

  // A row adds its experts in the order of its own ranking, so other rows cannot change the sum.
  parallel_for(rows < 4 ? 1 : threads, rows, [&](int64_t row, int) {
    float* output = op.output + row * hidden;
    if (op.residual) {
      std::copy_n(op.residual + row * hidden, hidden, output);
    } else {
      std::fill_n(output, hidden, 0.f);
    }
    for (int64_t pair = row * op.chosen; pair < (row + 1) * op.chosen; ++pair) {
      const float* result = results + places[pair] * hidden;
      const float share = routed.shares[pair];
      for (int64_t i = 0; i < hidden; ++i) output[i] += share * result[i];
    }
  });
}

}  // namespace specc
