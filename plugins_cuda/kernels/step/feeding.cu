// Writes the pass in which a draft model catches up on each text, and scores its root or its block.
#include "kernels/step/draft_rows.cuh"

namespace specc {
namespace {

// A level's mask has 640 bits, for the rows up to the root and then for the tree.
constexpr int kLongestTail = 512;

struct FeedMemory {
  int lags[kMaxSeats], wanted[kMaxSeats], given[kMaxSeats];
  int start, total, unfed;
};

__device__ int wanted_rows(const DraftSeat& seat) {
  const DraftCall& call = seat.call;
  const int end = seat.sequence.length + max(call.block, 1 + call.levels);
  if (!seat.is_asked() || !seat.is_live() || end > call.context_length) return 0;
  const int room = seat.reserved() - seat.prefix_len();
  return clamp(min(seat.lag() + call.block, room), 0, call.longest_chunk);
}

// Every block finds the same shares. Texts that are a step behind go before new prompts.
__device__ void share_rows(const Step& step, const DraftCall& call, int rows, FeedMemory& memory) {
  const int count = step.orders->count, thread = threadIdx.x;
  if (thread < count) {
    const DraftSeat seat(step, call, thread);
    memory.lags[thread] = seat.lag(), memory.wanted[thread] = wanted_rows(seat);
  }
  __syncthreads();
  if (thread == 0) {
    memory.start = memory.total = memory.unfed = 0;
    for (int turn = 0; turn < 2; ++turn) {
      for (int place = 0; place < count; ++place) {
        const int lag = memory.lags[place], wanted = memory.wanted[place];
        if ((lag > kMaxPath) != turn) continue;
        int given = min(wanted, rows - memory.total);
        if (given < lag + call.block) given = min(given, lag);  // A block is of use only whole.
        memory.given[place] = given, memory.total += given, memory.unfed += wanted - given;
        if (place < static_cast<int>(blockIdx.x)) memory.start += given;
      }
    }
  }
  __syncthreads();
}

__device__ void write_features(const DraftSeat& seat, const Pass& pass, int row, int position) {
  const DraftCall& call = seat.call;
  pass.feature_ids[row] = position < 0 ? 0 : row + 1;
  const int slot = position < 0 ? -1 : seat.slot(kTargetTable, seat.entry_of(position));
  for (int part = 0; part < call.place_count; ++part) {
    call.feature_parts[row * call.place_count + part] =
        slot < 0 ? -1 : slot * call.feature_layers + call.feature_places[part];
  }
}

// Committed tokens cannot be rejected, so they advance a recurrent state at once.
__device__ void write_committed(const DraftSeat& seat, const Pass& pass, int row, int index) {
  const DraftOrder& allowed = seat.allowed;
  const int entry = seat.call.borrows ? seat.sequence.length - 1 : seat.prefix_len() + index;
  seat.write_row(pass, row, seat.token(entry + seat.call.shift), entry, entry);
  if (pass.feature_ids) write_features(seat, pass, row, entry);
  if (pass.scored_ids) pass.scored_ids[row] = 0;
  if (!pass.updates) return;
  const int source = entry == allowed.state_length ? allowed.state : allowed.own_state;
  updates_of(pass)[row] = {row, kNone, source, allowed.own_state};
}

// The rows of logits go by their place in the block first, so that each depth's lie together.
__device__ void write_in_block(const DraftSeat& seat, const Pass& pass, int row, int index) {
  const int entry = seat.sequence.length + index;
  seat.write_row(pass, row, index ? seat.call.mask_token : seat.sequence.root, entry, entry);
  write_features(seat, pass, row, -1);
  pass.scored_ids[row] = index * pass.sequences + blockIdx.x + 1;
}

__device__ void write_rows(const DraftSeat& seat, const Pass& pass, int start, int rows) {
  const DraftCall& call = seat.call;
  const int lag = seat.lag();
  for (int i = threadIdx.x; i < rows; i += kStepThreads) {
    if (i < lag) {
      write_committed(seat, pass, start + i, i);
    } else {
      write_in_block(seat, pass, start + i, i - lag);
    }
  }
  for (int i = threadIdx.x; i < rows * pass.mask_words; i += kStepThreads) {
    const int row = i / pass.mask_words, word = i % pass.mask_words;
    const int seen = row < lag || call.causal ? row + 1 : rows;
    pass.tree_mask[start * pass.mask_words + i] =
        call.borrows ? mask_word(word, 0, seat.last_path()) : mask_word(word, seen, 0);
  }
}

// Each block takes one sequence of the pass, which may be padding.
__global__ void __launch_bounds__(kStepThreads) feed(Step step, Pass pass, DraftCall call) {
  const int place = blockIdx.x, thread = threadIdx.x, count = step.orders->count;
  if (place == 0 && thread == 0) step.report->times[call.call] = nanoseconds();
  auto& memory = shared_memory<FeedMemory>();
  share_rows(step, call, pass.rows, memory);
  if (place == 0 && thread == 0) step.report->unfed[call.call] = memory.unfed;
  const int scored = max(call.block, 1);
  pad(pass, {count, memory.total, scored * pass.sequences, 0, memory.total});
  fill(pass.parent_hidden, 0, pass.rows * pass.hidden_size, 0.f);
  fill(call.feature_parts, memory.total * call.place_count, pass.rows * call.place_count, -1);

  const bool is_real = place < count;
  const DraftSeat seat(step, call, min(place, count - 1));
  const Sequence& own = seat.sequence;
  const int rows = is_real ? memory.given[place] : 0, start = memory.start;
  const bool has_caught_up = rows > 0 && rows == seat.lag() + call.block;
  if (thread < scored) {
    const int index = thread * pass.sequences + place;
    pass.logit_rows[index] = has_caught_up ? start + rows - scored + thread : 0;
    if (pass.previous_ids) pass.previous_ids[index] = thread ? index - pass.sequences + 1 : 0;
  }
  if (thread <= call.levels) {
    call.draws[thread * pass.sequences + place] =
        is_real && own.couples ? draw_at(own, own.length + 1 + thread) : Draw{};
  }
  if (thread == 0) {
    const bool has_pages = call.borrows || rows + call.nodes <= seat.reserved() - seat.prefix_len();
    const bool has_entries = !pass.updates || call.nodes <= seat.allowed.tail_entries;
    const bool can_grow = has_caught_up && rows <= kLongestTail && has_pages && has_entries;
    call.tail_lens[place] = can_grow ? rows : 0;
  }
  if (!is_real) return;

  write_rows(seat, pass, start, rows);
  copy_tables(seat, call.table, call.window_table, seat.reserved(), pass, place);
  if (thread > 0) return;
  pass.row_starts[place] = start;
  pass.prefix_lens[place] = seat.prefix_len();
  seat.draft.rows = call.borrows ? 0 : min(rows, seat.lag());
}

}  // namespace

const char* specc_feed(const Step* step, const Pass* pass, const DraftCall* call, void* stream) {
  if (pass->scored < pass->sequences || pass->scored < pass->sequences * call->block ||
      call->nodes > kMaxGrownNodes || call->levels >= kMaxPath || call->block > kStepThreads) {
    return "the call is too large";
  }
  const Launch launch{dim3(pass->sequences), kStepThreads, sizeof(FeedMemory), stream};
  return launch(feed, *step, *pass, *call);
}

}  // namespace specc
