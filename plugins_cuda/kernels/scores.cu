// Reads logits where they are, so that only what the decode loop asks for crosses the bus.
#include "common.cuh"

namespace specc {
namespace {

constexpr int kThreads = 1024;

// Larger for a larger logit, and then for a lower token. No token has the rank 0.
using Rank = unsigned long long;

__device__ Rank rank_of(float logit, int token) {
  const uint32_t bits = __float_as_uint(logit + 0.f);  // -0 ties with 0
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 1u << 31;
  return Rank{ordered} << 32 | static_cast<uint32_t>(~token);
}

__device__ int token_of(Rank rank) { return ~static_cast<uint32_t>(rank); }

struct TopKMemory {
  Rank ranks[2][kThreads / kWarp];  // used in turn, which saves a barrier
  float totals[kThreads / kWarp];
};

// A block for each row. Each thread offers the best of its tokens, and a winner finds its next.
template <class Half>
__global__ void __launch_bounds__(kThreads) top_k(Logits logits, int k, Candidate* best) {
  auto& memory = shared_memory<TopKMemory>();
  const uint16_t* row = logits.values + static_cast<size_t>(blockIdx.x) * logits.stride;
  auto best_below = [&](Rank bound) {
    Rank found = 0;
    for (int token = threadIdx.x; token < logits.size; token += kThreads) {
      const Rank rank = rank_of(Half::widen(row[token]), token);
      found = rank <= bound ? max(found, rank) : found;
    }
    return found;
  };

  Rank offered = best_below(~Rank{0});
  Rank winner = reduce_block(offered, memory.ranks[0], Larger{});
  const float peak = Half::widen(row[token_of(winner)]);
  auto weight = [&](int token) { return power_of_two((Half::widen(row[token]) - peak) * kLog2E); };
  float total = 0;
  for (int token = threadIdx.x; token < logits.size; token += kThreads) total += weight(token);
  total = reduce_block(total, memory.totals, Sum{});

  for (int place = 0; place < k; ++place) {
    if (place > 0) winner = reduce_block(offered, memory.ranks[place % 2], Larger{});
    if (offered != winner) continue;
    const int token = token_of(winner);
    best[blockIdx.x * k + place] = {token, Half::widen(row[token]),
                                    __fdividef(weight(token), total)};
    if (place + 1 < k) offered = best_below(winner - 1);
  }
}

template <class Half>
__global__ void __launch_bounds__(kThreads) widen(Logits logits, float* floats) {
  const int token = blockIdx.x * kThreads + threadIdx.x;
  const size_t row = blockIdx.y;
  if (token < logits.size) {
    floats[row * logits.size + token] = Half::widen(logits.values[row * logits.stride + token]);
  }
}

}  // namespace

const char* specc_top_k(const Logits* logits, int k, Candidate* best, void* stream) {
  if (k < 1 || k > logits->size) return "k must be from 1 to the number of logits";
  const Launch launch{dim3(logits->rows), kThreads, sizeof(TopKMemory), stream};
  return launch(logits->type == HalfType::kFp16 ? top_k<Fp16> : top_k<Bf16>, *logits, k, best);
}

const char* specc_widen(const Logits* logits, float* floats, void* stream) {
  const Launch launch{dim3(ceil_div(logits->size, kThreads), logits->rows), kThreads, 0, stream};
  return launch(logits->type == HalfType::kFp16 ? widen<Fp16> : widen<Bf16>, *logits, floats);
}

}  // namespace specc
