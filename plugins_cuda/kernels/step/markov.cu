// Adds DSpark's or DFlash 2's bias to one depth of a block's logits. It depends on the token
// before.
#include "kernels/arithmetic.cuh"
#include "kernels/step/seats.cuh"

namespace specc {
namespace {

// Each block takes one sequence. Each thread keeps the best of its tokens and rules out the rest,
// so that only a few rows of the table are read.
template <class Half>
__global__ void __launch_bounds__(kStepThreads)
    add_markov_bias(Step step, DraftCall call, Logits logits, int depth) {
  const int place = blockIdx.x, thread = threadIdx.x;
  if (place >= step.orders->count) return;
  uint16_t* row = static_cast<uint16_t*>(logits.values) + size_t(place) * logits.stride;
  Rank best = 0;
  float logit = 0;
  for (int index = thread; index < logits.size; index += kStepThreads) {
    const float own = Half::widen(row[index]);
    if (rank_of(own, index) > best) best = rank_of(own, index), logit = own;
    row[index] = narrow<Half>(-INFINITY);
  }

  auto& bests = shared_memory<Rank[kStepThreads]>();
  bests[thread] = best;
  __syncthreads();
  int better = 0;
  for (int other = 0; call.selector_top_k && other < kStepThreads; ++other)
    better += bests[other] > best;
  if (thread >= logits.size || (call.selector_top_k && better >= call.selector_top_k)) return;

  auto token_of = [&](int index) { return call.tokens ? call.tokens[index] : index; };
  auto table_row = [&](int table, int token) {
    return call.markov + (size_t(table) * call.markov_tokens + min(token, call.markov_tokens - 1)) *
                             call.markov_rank;
  };
  const int last_row = (depth - 1) * logits.rows + place;
  const int last = depth ? token_of(call.best[last_row * kGrownChildren].token)
                         : Seat(step, place).sequence.root;
  const uint16_t *before = table_row(0, last), *after = table_row(1, token_of(index_of(best)));
  const size_t gates = size_t((call.idle_rows + depth) * logits.rows + place) * call.markov_rank;
  for (int i = 0; i < call.markov_rank; ++i) {
    const float gate = call.selector_top_k ? call.hidden[gates + i] : 1;
    logit += Fp16::widen(before[i]) * Fp16::widen(after[i]) * gate;
  }
  row[index_of(best)] = narrow<Half>(logit);
}

}  // namespace

const char* specc_add_markov_bias(const Step* step, const DraftCall* call, const Logits* logits,
                                  int depth, void* stream) {
  const Launch launch{dim3(logits->rows), kStepThreads, kStepThreads * sizeof(Rank), stream};
  return with_half(logits->type, [&](auto half) {
    return launch(add_markov_bias<decltype(half)>, *step, *call, *logits, depth);
  });
}

}  // namespace specc
