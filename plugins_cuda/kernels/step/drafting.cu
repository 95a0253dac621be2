// Feeds each text's new tokens to a draft model, and keeps the trees that it then grows.
#include "kernels/step/inputs.cuh"

namespace specc {
namespace {

// A level's mask has 640 bits, for the rows up to the root and then for the tree.
constexpr int kLongestTail = 512;

struct FeedMemory {
  int wanted[kMaxSeats], given[kMaxSeats];
  int start, total, unfed;
};

__device__ int lag(const Seat& seat, const DraftCall& call) {
  return seat.sequence.length + 1 - call.shift - seat.sequence.drafted[call.model];
}

__device__ int room(const Seat& seat, const DraftCall& call) {
  return seat.order.draft_reserved[call.model] - seat.sequence.drafted[call.model];
}

__device__ int wanted_rows(const Seat& seat, const DraftCall& call) {
  const bool reaches = seat.sequence.length + 1 + call.levels <= call.context_length;
  if (seat.order.calls[call.model] != call.call || !seat.is_live() || !reaches) return 0;
  return clamp(min(lag(seat, call), room(seat, call)), 0, call.longest_chunk);
}

// Every block finds the same shares. Texts that are a step behind go before new prompts.
__device__ void share_rows(const Step& step, const DraftCall& call, int rows, FeedMemory& memory) {
  const int count = step.orders->count, thread = threadIdx.x;
  if (thread < count) memory.wanted[thread] = wanted_rows(Seat(step, thread), call);
  __syncthreads();
  if (thread == 0) {
    memory.start = memory.total = memory.unfed = 0;
    for (int turn = 0; turn < 2; ++turn) {
      for (int place = 0; place < count; ++place) {
        if ((memory.wanted[place] > kMaxPath) != turn) continue;
        memory.given[place] = min(memory.wanted[place], rows - memory.total);
        memory.total += memory.given[place];
        memory.unfed += memory.wanted[place] - memory.given[place];
        if (place < static_cast<int>(blockIdx.x)) memory.start += memory.given[place];
      }
    }
  }
  __syncthreads();
}

__device__ void write_chain(const Seat& seat, const Pass& pass, const DraftCall& call, int start,
                            int rows) {
  const int drafted = seat.sequence.drafted[call.model];
  for (int i = threadIdx.x; i < rows; i += kStepThreads) {
    const int row = start + i, entry = drafted + i, token = seat.token(entry + call.shift);
    // The target may write a padding token that a smaller table lacks. Any stand-in will do.
    pass.input_ids[row] = token < call.vocab_size ? token : 0;
    pass.positions[row] = entry;
    pass.slots[row] = seat.slot(kFirstModelTable + call.model, entry);
    if (!pass.feature_ids) continue;
    pass.feature_ids[row] = row + 1;
    const int first = seat.slot(kTargetTable, seat.entry_of(entry)) * call.feature_layers;
    for (int part = 0; part < call.place_count; ++part) {
      call.feature_parts[row * call.place_count + part] = first + call.feature_places[part];
    }
  }
  for (int i = threadIdx.x; i < rows * pass.mask_words; i += kStepThreads) {
    const int seen = i / pass.mask_words + 1 - i % pass.mask_words * 32;
    pass.tree_mask[start * pass.mask_words + i] = seen >= 32 ? ~0u : (1u << max(seen, 0)) - 1;
  }
}

// Each block takes one sequence of the pass, which may be padding.
__global__ void __launch_bounds__(kStepThreads) feed(Step step, Pass pass, DraftCall call) {
  const int place = blockIdx.x, thread = threadIdx.x, count = step.orders->count;
  if (place == 0 && thread == 0) step.report->times[call.call] = nanoseconds();
  auto& memory = shared_memory<FeedMemory>();
  share_rows(step, call, pass.rows, memory);
  if (place == 0 && thread == 0) step.report->unfed[call.call] = memory.unfed;
  pad(pass, {count, memory.total, count, 0, 0});
  fill(pass.parent_hidden, 0, pass.rows * pass.hidden_size, 0.f);
  fill(call.feature_parts, memory.total * call.place_count, pass.rows * call.place_count, -1);
  if (place >= count) {
    if (thread == 0) call.tail_lens[place] = 0;
    if (thread <= call.levels) call.draws[thread * kMaxSeats + place] = {};
    return;
  }

  const Seat seat(step, place);
  const int rows = memory.given[place], start = memory.start;
  write_chain(seat, pass, call, start, rows);
  copy_table(seat.pages(kFirstModelTable + call.model), seat.order.draft_reserved[call.model],
             pass.page_table + place * pass.table_width, pass.table_width);
  if (thread <= call.levels) {
    call.draws[thread * kMaxSeats + place] =
        seat.sequence.couples ? draw_at(seat.sequence, seat.sequence.length + 1 + thread) : Draw{};
  }
  if (thread > 0) return;
  pass.row_starts[place] = start;
  pass.prefix_lens[place] = seat.sequence.drafted[call.model];
  pass.logit_rows[place] = max(start + rows - 1, 0);
  const bool fits = rows <= kLongestTail && rows + call.nodes <= room(seat, call);
  call.tail_lens[place] = rows == lag(seat, call) && fits ? rows : 0;
  seat.draft.rows = rows;
}

// Returns where a grown node's candidates lie. Node 0 is the root.
__device__ int candidates_row(const GrownNode* grown, int nodes, int node) {
  auto depth = [&](int own) { return own ? __popcll(grown[own - 1].path) : 0; };
  int before = 0, width = 0;
  for (int other = 0; other <= nodes; ++other) {
    before += depth(other) < depth(node), width += depth(other) == depth(node);
  }
  return before * gridDim.x + blockIdx.x * width + node - before;
}

// Each block takes one sequence, and each thread one node.
__global__ void __launch_bounds__(kStepThreads) gather(Step step, DraftCall call) {
  const int place = blockIdx.x, node = threadIdx.x;
  if (place >= step.orders->count) return;
  const Seat seat(step, place);
  if (seat.order.calls[call.model] != call.call) return;
  if (node == 0) {
    // The tree's own entries are not kept. Its accepted tokens are fed in the next step.
    seat.sequence.drafted[call.model] += seat.draft.rows;
    seat.draft.grew[call.model] = call.tail_lens[place] > 0;
  }
  const GrownNode* grown = call.grown + place * kMaxGrownNodes;
  GrownGuesses* guesses = seat.draft.grown[call.model];
  if (node <= call.nodes) {
    const Candidate* best = call.best + candidates_row(grown, call.nodes, node) * kGrownChildren;
    for (int rank = 0; rank < kGrownChildren; ++rank) {
      const auto [token, logit, probability] = best[rank];
      guesses[node].tokens[rank] = call.tokens ? call.tokens[token] : token;
      guesses[node].probabilities[rank] = probability > 0 ? probability : 0;  // It may be NaN.
      guesses[node].places[rank] = -1;
    }
  }
  __syncthreads();
  if (node > 0 && node <= call.nodes) {
    const int source = grown[node - 1].source;
    guesses[source / kGrownChildren].places[source % kGrownChildren] = node;
  }
}

}  // namespace

const char* specc_feed(const Step* step, const Pass* pass, const DraftCall* call, void* stream) {
  if (pass->scored < pass->sequences || call->nodes > kMaxGrownNodes)
    return "the call is too large";
  const Launch launch{dim3(pass->sequences), kStepThreads, sizeof(FeedMemory), stream};
  return launch(feed, *step, *pass, *call);
}

const char* specc_gather(const Step* step, const Pass* pass, const DraftCall* call, void* stream) {
  return Launch{dim3(pass->sequences), kStepThreads, 0, stream}(gather, *step, *call);
}

}  // namespace specc
