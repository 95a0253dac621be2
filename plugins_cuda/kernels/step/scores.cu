// Finds top tokens and samples on the device, so that whole rows of logits need not go to the host.
#include <type_traits>

#include "noise.cuh"

namespace specc {
namespace {

constexpr int kThreads = Noise::kLandmarks;
// The noise lies between -3.2 and 22.9, so a lower score never wins.
constexpr float kHopeless = -27;

// A format reads logits, and maps each to an integer key of the same order.
template <class Half>
struct Narrow {
  using Stored = uint16_t;
  static __device__ float value(uint16_t bits) { return Half::widen(bits); }
  static __device__ uint32_t key(uint16_t bits) {
    return bits > 0x8000 ? ~bits & 0xFFFF : bits | 0x8000;
  }
};

struct Wide {
  using Stored = float;
  static __device__ float value(float logit) { return logit; }
  static __device__ uint32_t key(float logit) { return rank_of(logit, 0) >> 32; }
};

struct TopKMemory {
  Noise noise;
  Rank ranks[2][kThreads / kWarp];  // The two are used in turn, which saves a barrier.
  float partials[kThreads / kWarp];
};

// The row of logits that one block works on.
template <class Format>
struct Row {
  using Stored = typename Format::Stored;
  Stored* logits;
  int size;
  TopKMemory& memory = shared_memory<TopKMemory>();

  __device__ Row(const Logits& all, size_t row)
      : logits(static_cast<Stored*>(all.values) + row * all.stride), size(all.size) {}

  __device__ float logit(int token) const { return Format::value(logits[token]); }
  __device__ uint32_t key(int token) const { return Format::key(logits[token]); }

  template <class Value, class Combine>
  __device__ float reduce(float start, Value value, Combine combine) const {
    for (int i = threadIdx.x; i < size; i += kThreads) start = combine(start, value(i));
    __syncthreads();
    return reduce_block(start, memory.partials, combine);
  }

  // Returns the highest key such that the logits from it up measure at least `goal`. Ties are kept.
  template <class Measure>
  __device__ uint32_t threshold(float goal, Measure measure) const {
    uint32_t found = 0;
    for (uint32_t bit = 1u << (8 * sizeof(Stored) - 1); bit; bit /= 2) {
      auto above = [&](int i) { return key(i) >= (found | bit) ? measure(i) : 0.f; };
      if (reduce(0, above, Sum{}) >= goal) found |= bit;
    }
    return found;
  }

  // Finds the top k. Each thread offers its best token, and a round's winner finds its next best.
  template <class Score>
  __device__ void select(Score score, int k, Candidate* best) const {
    auto best_below = [&](Rank bound) {
      Rank found = 0;
      for (int token = threadIdx.x; token < size; token += kThreads) {
        const Rank rank = rank_of(score(token), token);
        found = rank <= bound ? max(found, rank) : found;
      }
      return found;
    };
    Rank offered = best_below(~Rank{0});
    Rank winner = reduce_block(offered, memory.ranks[0], Larger{});
    const float peak = score(index_of(winner));
    auto weight = [&](int token) { return power_of_two((score(token) - peak) * kLog2E); };
    const float total = reduce(0, weight, Sum{});

    for (int place = 0; place < k; ++place) {
      if (place > 0) winner = reduce_block(offered, memory.ranks[place % 2], Larger{});
      if (offered != winner) continue;
      const int token = index_of(winner);
      best[place] = {token, score(token), __fdividef(weight(token), total)};
      if (place + 1 < k) offered = best_below(winner - 1);
    }
  }
};

// Writes the probabilities of a row's support, and takes its tokens out of the row.
template <class Weight>
__device__ void set_aside(const Row<Wide>& row, const Supports& supports, Weight weight) {
  const int first = supports.starts[blockIdx.x], end = supports.starts[blockIdx.x + 1];
  if (first == end) return;
  float* probabilities = supports.probabilities + blockIdx.x;
  const float total = row.reduce(0, weight, Sum{});
  for (int i = first + threadIdx.x; i < end; i += kThreads) {
    probabilities[i] = __fdividef(weight(supports.tokens[i]), total);
    row.logits[supports.tokens[i]] = -INFINITY;
  }
  __syncthreads();
  const float others = row.reduce(0, weight, Sum{});
  if (threadIdx.x == 0) probabilities[end] = __fdividef(others, total);
}

// Each block takes one row. As in transformers, it applies top-k, then top-p, and then min-p.
template <class Format>
__global__ void __launch_bounds__(kThreads)
    top_k(Logits logits, Draws draws, int k, Candidate* best) {
  const Row<Format> row(logits, blockIdx.x);
  best += blockIdx.x * k;
  auto logit = [&](int i) { return row.logit(i); };
  const Draw* draw = draws.each ? draws.each + blockIdx.x / draws.rows_per_draw : nullptr;
  const float sharpness = draw ? draw->sharpness : 0;
  if (sharpness == 0) return row.select(logit, k, best);

  row.memory.noise.prepare(*draw);
  const float peak = row.reduce(-INFINITY, logit, Larger{});
  uint32_t least = draw->top_k ? row.threshold(draw->top_k, [](int) { return 1.f; }) : 0;
  float floor = -INFINITY;
  auto scaled = [&](int i) {
    const float score = (logit(i) - peak) * sharpness;
    return row.key(i) < least || score < floor ? -INFINITY : score;
  };
  auto weight = [&](int i) { return power_of_two(scaled(i) * kLog2E); };
  if (const float top_p = draw->top_p; top_p < 1) {
    least = max(least, row.threshold(max(top_p * row.reduce(0, weight, Sum{}), 1.f), weight));
  }
  floor = max(logf(draw->min_p), kHopeless);
  if constexpr (std::is_same_v<Format, Wide>) {
    if (draws.supports.starts) set_aside(row, draws.supports, weight);
  }
  auto noisy = [&](int i) {
    const float score = scaled(i);
    if (score == -INFINITY) return score;
    return score + row.memory.noise.gumbel(draws.tokens ? draws.tokens[i] : i);
  };
  row.select(noisy, k, best);
}

template <class Half>
__global__ void __launch_bounds__(kThreads)
    look_up_tokens(Logits logits, const RowToken* wanted, int k, Candidate* found) {
  const RowToken own = wanted[blockIdx.x];
  const Row<Narrow<Half>> row(logits, own.row);
  found += blockIdx.x * (k + 1);
  row.select([&](int i) { return row.logit(i); }, k, found);
  if (threadIdx.x == 0) found[k] = {own.token, row.logit(own.token), 0};
}

template <class Half>
__global__ void __launch_bounds__(kThreads) widen(Logits logits, float* floats) {
  const int token = blockIdx.x * kThreads + threadIdx.x;
  const size_t row = blockIdx.y;
  const auto* values = static_cast<const uint16_t*>(logits.values) + row * logits.stride;
  if (token < logits.size) floats[row * logits.size + token] = Half::widen(values[token]);
}

const char* check_k(const Logits& logits, int k) {
  return k >= 1 && k <= logits.size ? nullptr : "k must be from 1 to the number of logits";
}

}  // namespace

const char* specc_top_k(const Logits* logits, const Draws* draws, int k, Candidate* best,
                        void* stream) {
  if (const char* error = check_k(*logits, k)) return error;
  const Launch launch{dim3(logits->rows), kThreads, sizeof(TopKMemory), stream};
  if (logits->type == Type::kFloat) return launch(top_k<Wide>, *logits, *draws, k, best);
  return with_half(logits->type, [&](auto half) {
    return launch(top_k<Narrow<decltype(half)>>, *logits, *draws, k, best);
  });
}

const char* specc_look_up_tokens(const Logits* logits, const RowToken* wanted, int count, int k,
                                 Candidate* found, void* stream) {
  if (const char* error = check_k(*logits, k)) return error;
  const Launch launch{dim3(count), kThreads, sizeof(TopKMemory), stream};
  return with_half(logits->type, [&](auto half) {
    return launch(look_up_tokens<decltype(half)>, *logits, wanted, k, found);
  });
}

const char* specc_widen(const Logits* logits, float* floats, void* stream) {
  const Launch launch{dim3(ceil_div(logits->size, kThreads), logits->rows), kThreads, 0, stream};
  return launch(logits->type == Type::kFp16 ? widen<Fp16> : widen<Bf16>, *logits, floats);
}

}  // namespace specc
