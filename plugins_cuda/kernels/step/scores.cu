// Finds top tokens and samples on the device, so that whole rows of logits need not go to the host.
#include "noise.cuh"

namespace specc {
namespace {

constexpr int kThreads = Noise::kLandmarks;
// The noise lies between -3.2 and 22.9, so a lower score never wins.
constexpr float kHopeless = -27;

// Maps a 16-bit logit to an integer of the same order.
__device__ int key_of(uint16_t bits) { return bits > 0x8000 ? ~bits & 0xFFFF : bits | 0x8000; }

struct TopKMemory {
  Noise noise;
  Rank ranks[2][kThreads / kWarp];  // The two are used in turn, which saves a barrier.
  float partials[kThreads / kWarp];
};

// The row of logits that one block works on.
struct Row {
  const uint16_t* logits;
  int size;
  TopKMemory& memory;

  template <class Value, class Combine>
  __device__ float reduce(float start, Value value, Combine combine) const {
    for (int i = threadIdx.x; i < size; i += kThreads) start = combine(start, value(i));
    __syncthreads();
    return reduce_block(start, memory.partials, combine);
  }

  // Returns the highest key such that the logits from it up measure at least `goal`. Ties are kept.
  template <class Measure>
  __device__ int threshold(float goal, Measure measure) const {
    int key = 0;
    for (int bit = 0x8000; bit; bit /= 2) {
      auto above = [&](int i) { return key_of(logits[i]) >= (key | bit) ? measure(i) : 0.f; };
      if (reduce(0, above, Sum{}) >= goal) key |= bit;
    }
    return key;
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

// Each block takes one row. As in transformers, it applies top-k, then top-p, and then min-p.
template <class Half>
__global__ void __launch_bounds__(kThreads)
    top_k(Logits logits, Draws draws, int k, Candidate* best) {
  const Row row{logits.values + static_cast<size_t>(blockIdx.x) * logits.stride, logits.size,
                shared_memory<TopKMemory>()};
  best += blockIdx.x * k;
  auto logit = [&](int i) { return Half::widen(row.logits[i]); };
  const Draw* draw = draws.each ? draws.each + blockIdx.x / draws.rows_per_draw : nullptr;
  const float sharpness = draw ? draw->sharpness : 0;
  if (sharpness == 0) return row.select(logit, k, best);

  row.memory.noise.prepare(*draw);
  const float peak = row.reduce(-INFINITY, logit, Larger{});
  int least = draw->top_k ? row.threshold(draw->top_k, [](int) { return 1.f; }) : 0;
  auto scaled = [&](int i) {
    return key_of(row.logits[i]) < least ? -INFINITY : (logit(i) - peak) * sharpness;
  };
  auto weight = [&](int i) { return power_of_two(scaled(i) * kLog2E); };
  if (const float top_p = draw->top_p; top_p < 1) {
    least = max(least, row.threshold(max(top_p * row.reduce(0, weight, Sum{}), 1.f), weight));
  }
  const float floor = max(logf(draw->min_p), kHopeless);
  auto noisy = [&](int i) {
    const float score = scaled(i);
    if (score < floor) return -INFINITY;
    return score + row.memory.noise.gumbel(draws.tokens ? draws.tokens[i] : i);
  };
  row.select(noisy, k, best);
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

const char* specc_top_k(const Logits* logits, const Draws* draws, int k, Candidate* best,
                        void* stream) {
  if (k < 1 || k > logits->size) return "k must be from 1 to the number of logits";
  const Launch launch{dim3(logits->rows), kThreads, sizeof(TopKMemory), stream};
  return launch(logits->type == Type::kFp16 ? top_k<Fp16> : top_k<Bf16>, *logits, *draws, k, best);
}

const char* specc_widen(const Logits* logits, float* floats, void* stream) {
  const Launch launch{dim3(ceil_div(logits->size, kThreads), logits->rows), kThreads, 0, stream};
  return launch(logits->type == Type::kFp16 ? widen<Fp16> : widen<Bf16>, *logits, floats);
}

}  // namespace specc
