// Applies a request's biases, penalties and masks to the logits of each node of its tree.
#include "kernels/common.cuh"

namespace specc {
namespace {

constexpr int kThreads = 512;
// Before it holds a token's logit, its place holds a tally: the number of its rule, from 1, and in
// the higher bits how often the node's path has the token.
constexpr uint32_t kOnPath = 2 * kMaxDrawnTokens;

__device__ float penalised(const ShapedRow& own, float logit, int count) {
  const float factor = own.repetition_penalty;
  logit = logit > 0 ? __fdividef(logit, factor) : logit * factor;
  return logit - (count > 0 ? own.presence_penalty : 0) - own.frequency_penalty * count;
}

// Each block takes one row.
template <class Half>
__global__ void __launch_bounds__(kThreads) shape(Logits logits, Shaping call) {
  const ShapedRow own = call.rows[call.first + blockIdx.x];
  const TokenRule* rules = call.rules + own.first_rule;
  auto* places = reinterpret_cast<uint32_t*>(call.shaped) + size_t{blockIdx.x} * logits.size;
  for (int token = threadIdx.x; token < logits.size; token += kThreads) places[token] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < own.rules; i += kThreads) places[rules[i].token] = i + 1;
  __syncthreads();
  for (ShapedRow node = own; threadIdx.x == 0 && node.parent >= 0; node = call.rows[node.parent]) {
    places[node.token] += kOnPath;
  }
  __syncthreads();

  const auto* values =
      static_cast<const uint16_t*>(logits.values) + size_t(own.row) * logits.stride;
  const uint32_t* mask = call.masks + size_t(max(own.mask, 0)) * ceil_div(logits.size, 32);
  for (int token = threadIdx.x; token < logits.size; token += kThreads) {
    const int number = places[token] % kOnPath, on_path = places[token] / kOnPath;
    const TokenRule rule = number ? rules[number - 1] : TokenRule{token, -1, 0};
    float logit = Half::widen(values[token]) + rule.bias;
    if (rule.count >= 0 || on_path) logit = penalised(own, logit, max(rule.count, 0) + on_path);
    if (own.mask >= 0 && !(mask[token / 32] >> token % 32 & 1)) logit = -INFINITY;
    places[token] = __float_as_uint(logit);
  }
}

}  // namespace

const char* specc_shape(const Logits* logits, const Shaping* call, void* stream) {
  if (logits->size > kMaxDrawnTokens) return "the vocabulary is too large";
  const Launch launch{dim3(call->count), kThreads, 0, stream};
  return with_half(logits->type,
                   [&](auto half) { return launch(shape<decltype(half)>, *logits, *call); });
}

}  // namespace specc
