// Follows the target's choices through each tree, learns from them, and commits the path.
#include "kernels/step/offers.cuh"

namespace specc {
namespace {

struct VerifyMemory {
  int chosen[kTreeRows];  // The token after each row, or -1 if its logits are not finite.
  int next[kTreeRows];    // The child that holds that token, or -1.
  Offers offers[kMaxPath];
};

__device__ int choice(const Seat& seat, const Choices& choices, int logit, int row) {
  // One NaN or infinity spoils the whole softmax. Top-k, top-p or a mask could hide it.
  if (!(choices.best[logit * kGrownChildren].probability > 0)) return -1;
  if (seat.order.shaped >= 0) return choices.shaped[seat.order.shaped + row].token;
  return (seat.sequence.sharpness != 0 ? choices.drawn : choices.best)[logit * kGrownChildren]
      .token;
}

__device__ void walk(const VerifyMemory& memory, Outcome& outcome) {
  int count = 0;
  outcome.failed = false;
  for (int row = outcome.rows ? 0 : -1; row >= 0; row = memory.next[row], ++count) {
    const int next = memory.next[row];
    outcome.failed |= memory.chosen[row] < 0;
    outcome.written[count] = {outcome.first_logit + row, memory.chosen[row]};
    outcome.winners[count] = next < 0 ? -1 : outcome.nodes[next].winner;
  }
  outcome.count = outcome.failed ? 0 : count;
  for (int i = outcome.count; i < kMaxPath; ++i) outcome.written[i] = {};
}

// Judges every guess after an accepted node, whether it was scored or not.
__device__ void learn(const Seat& seat, const TreeNode& node, int written, Offers& offers) {
  offers.find(seat, node);
  for (int i = 0; i < offers.count; ++i) {
    const Offer& offer = offers.each[i];
    Rate& rate = rates_of(seat.step)[offer.kind];
    atomicAdd(&rate.new_accepted, offer.token == written ? 1.f : 0.f);
    atomicAdd(&rate.new_expected, offer.prior);
    atomicAdd(&rate.new_count, 1.f);
    if (const int model = offer.drafter - kFirstModel; model >= 0 && !offer.rank) {
      atomicAdd(seat.step.report->first_guesses + model, 1);
      atomicAdd(seat.step.report->first_hits + model, offer.token == written);
    }
  }
}

// Two rows may write one entry at once. Both are one owner's, and any mix of them is a valid guess.
__device__ void recycle(const Seat& seat, int token, const Candidate* best) {
  if (!(best->probability > 0)) return;
  Recycled& known = seat.recycled(token);
  for (int rank = 0; rank < kGrownChildren; ++rank) {
    known.tokens[rank] = best[rank].token, known.probabilities[rank] = best[rank].probability;
  }
  known.token = token, known.owner = seat.sequence.owner;
}

__device__ void commit(const Seat& seat, Outcome& outcome) {
  Sequence& own = seat.sequence;
  for (int model = 0; model < kMaxModels; ++model) outcome.drafted[model] = own.drafted[model];
  if (outcome.failed) own.end = 0;
  if (!outcome.count) return;
  for (int i = 0; i < outcome.count; ++i) {
    seat.step.text[seat.slot(kTargetTable, own.length + i)] = own.root;
    own.root = outcome.written[i].token;
    own.path[i] = outcome.written[i].row - outcome.first_logit;
  }
  own.length += own.path_length = outcome.count;
}

// Each block takes one sequence.
__global__ void __launch_bounds__(kStepThreads) verify(Step step, Choices choices) {
  const int place = blockIdx.x, thread = threadIdx.x;
  if (place == 0 && thread == 0) step.report->times[kMaxCalls + 1] = nanoseconds();
  if (place >= step.orders->count) return;
  auto& memory = shared_memory<VerifyMemory>();
  const Seat seat(step, place);
  Outcome& outcome = step.report->each[place];
  const int rows = outcome.rows, logit = outcome.first_logit + thread;
  if (thread < rows)
    memory.chosen[thread] = choice(seat, choices, logit, thread), memory.next[thread] = -1;
  __syncthreads();
  if (thread > 0 && thread < rows && !(seat.order.closed[thread / 32] >> thread % 32 & 1)) {
    const TreeNode& node = outcome.nodes[thread];
    if (node.token == memory.chosen[node.parent]) memory.next[node.parent] = thread;
  }
  if (thread < kDrafters) {
    int proposed = 0;
    for (int row = 1; row < rows; ++row) proposed += outcome.nodes[row].drafters >> thread & 1;
    outcome.proposed[thread] = proposed;
    outcome.skipped[thread] = !(outcome.nodes[0].drafters >> thread & 1);
  }
  __syncthreads();
  if (thread == 0) walk(memory, outcome);
  __syncthreads();
  if (thread < outcome.count && !seat.order.is_fixed) {
    const auto [row, token] = outcome.written[thread];
    learn(seat, outcome.nodes[row - outcome.first_logit], token, memory.offers[thread]);
  }
  __syncthreads();
  if (thread < rows && seat.order.drafters >> kRecycling & 1) {
    recycle(seat, outcome.nodes[thread].token, choices.best + logit * kGrownChildren);
  }
  if (thread == 0) commit(seat, outcome);
}

}  // namespace

const char* specc_verify(const Step* step, const Pass* pass, const Choices* choices, void* stream) {
  const Launch launch{dim3(pass->sequences), kStepThreads, sizeof(VerifyMemory), stream};
  return launch(verify, *step, *choices);
}

}  // namespace specc
