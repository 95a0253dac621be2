// Merges the drafters' guesses into each sequence's tree, and shares the pass's rows among them.
#include "kernels/step/offers.cuh"

namespace specc {
namespace {

constexpr int kLongestMatch = 32;
constexpr float kLeastChance = 1.f / (1 << kChanceBins / 4);
constexpr float kMemory = 0.99f;  // Each guess multiplies the weight of the earlier ones by this.

struct ProposeMemory {
  int last_tokens[kLongestMatch];  // The root is first.
  Rank per_warp[2][kStepThreads / kWarp];
  Offers offers;
  int size;
  TreeNode nodes[kTreeRows];
};

// Finds the latest of the longest matches of the last tokens, among `size` tokens. It returns the
// match's length and the position after it, in the high and the low half.
template <class Token>
__device__ Rank find_match(Token token, int size, ProposeMemory& memory, int turn) {
  Rank best = 0;
  for (int end = 1 + threadIdx.x; end < size; end += kStepThreads) {
    int length = 0;
    while (length < min(end, kLongestMatch) &&
           token(end - 1 - length) == memory.last_tokens[length]) {
      ++length;
    }
    if (length && token(end) >= 0) best = max(best, Rank(length) << 32 | end);
  }
  return reduce_block(best, memory.per_warp[turn], Larger{});
}

__device__ void find_chains(const Seat& seat, ProposeMemory& memory) {
  const int thread = threadIdx.x, size = seat.sequence.length + 1, drafters = seat.order.drafters;
  if (thread < kLongestMatch) {
    memory.last_tokens[thread] = thread < size ? seat.token(size - 1 - thread) : -2;
  }
  __syncthreads();
  const int history = drafters >> kSuffix & 1 ? seat.sequence.history : -1;
  const int32_t* index = seat.step.indices + max(history, 0) * seat.step.index_size;
  const int indexed = history < 0 ? 0 : seat.step.orders->index_lengths[history];
  const Rank own = find_match([&](int at) { return seat.token(at); },
                              drafters >> kLookup & 1 ? size : 0, memory, 0);
  const Rank earlier = find_match([&](int at) { return index[at]; }, indexed, memory, 1);

  if (thread >= kRecycling) return;
  Chain& chain = seat.draft.chains[thread];
  const Rank match = thread == kLookup ? own : earlier;
  const int end = static_cast<int>(match);
  auto next = [&](int i) {
    if (thread == kGrammar) return i < seat.order.forced_length ? seat.order.forced[i] : -1;
    if (!match) return -1;
    if (thread == kSuffix) return end + i < indexed ? index[end + i] : -1;
    return seat.token(end + i % (size - end));  // Past the root, the text would repeat itself.
  };
  int length = 0;
  while (length < kMaxPath && (chain.tokens[length] = next(length)) >= 0) ++length;
  chain.matched = static_cast<int>(match >> 32), chain.length = length;
}

// Makes room for a node with this chance, and returns it, or null if `most` others are likelier.
// It comes after its parent, so no node that has children is ever moved.
__device__ TreeNode* insert(ProposeMemory& memory, int most, float chance) {
  if (memory.size == most && memory.nodes[most - 1].chance >= chance) return nullptr;
  int at = min(memory.size, most - 1);
  for (memory.size = at + 1; memory.nodes[at - 1].chance < chance; --at) {
    memory.nodes[at] = memory.nodes[at - 1];
  }
  return memory.nodes + at;
}

// Whether this is the surest offer of its token. The first wins a tie.
__device__ bool wins(const Step& step, const Offers& offers, int index) {
  for (int other = 0; other < offers.count; ++other) {
    if (other == index || offers.each[other].token != offers.each[index].token) continue;
    const float lead = offers.chance(step, index) - offers.chance(step, other);
    if (lead < 0 || (lead == 0 && other < index)) return false;
  }
  return true;
}

__device__ void expand(const Seat& seat, ProposeMemory& memory, int parent, int most) {
  const TreeNode& above = memory.nodes[parent];
  Offers& offers = memory.offers;
  offers.find(seat, above);
  uint32_t winners = 0;
  float total = 0;
  for (int i = 0; i < offers.count; ++i) {
    if (wins(seat.step, offers, i)) winners |= 1u << i, total += offers.chance(seat.step, i);
  }
  const float scale = above.chance * __fdividef(0.99f, max(total, 0.99f));
  for (; winners; winners &= winners - 1) {
    const int index = __ffs(winners) - 1;
    const Offer& winner = offers.each[index];
    const float chance = seat.order.is_fixed ? 1 : scale * offers.chance(seat.step, index);
    TreeNode* child = chance > kLeastChance ? insert(memory, most, chance) : nullptr;
    if (!child) continue;
    *child = {winner.token,       parent, above.depth + 1, 0, winner.drafter,
              winner.probability, chance, {-1, -1, -1, -1}};
    for (int i = 0; i < offers.count; ++i) {
      const Offer& offer = offers.each[i];
      if (offer.token != winner.token) continue;
      child->drafters |= 1 << offer.drafter;
      if (const int model = offer.drafter - kFirstModel; model >= 0) {
        child->places[model] = seat.draft.grown[model][above.places[model]].places[offer.rank];
      }
    }
  }
}

// Each block takes one sequence, and lists its nodes from the likeliest down.
__global__ void __launch_bounds__(kStepThreads) propose(Step step) {
  const int place = blockIdx.x, thread = threadIdx.x;
  if (place == 0 && thread == 0) step.report->times[kMaxCalls] = nanoseconds();
  if (place >= step.orders->count) return;
  const Seat seat(step, place);
  if (!seat.is_live()) {
    if (thread == 0) seat.draft.size = 0;
    return;
  }
  auto& memory = shared_memory<ProposeMemory>();
  find_chains(seat, memory);
  __syncthreads();
  if (thread == 0) {
    const Sequence& own = seat.sequence;
    TreeNode& root = memory.nodes[0];
    root = {own.root, -1, 0, seat.order.drafters % (1 << kFirstModel), -1, 1, 1, {-1, -1, -1, -1}};
    for (int model = 0; model < kMaxModels; ++model) {
      if (seat.order.drafts[model].call < 0 || !seat.draft.grew[model]) continue;
      root.places[model] = 0, root.drafters |= 1 << (kFirstModel + model);
    }
    const int most =
        min(min(1 + seat.order.max_nodes, seat.order.reserved - own.length), kTreeRows);
    const int deepest = min(own.end - own.length - 2, kMaxPath - 1);
    memory.size = 1;
    for (int node = 0; node < memory.size && node + 1 < most; ++node) {
      if (memory.nodes[node].depth < deepest) expand(seat, memory, node, most);
    }
    seat.draft.size = memory.size;
  }
  __syncthreads();
  if (thread < memory.size) seat.draft.nodes[thread] = memory.nodes[thread];
}

struct AllotMemory {
  int bins[kChanceBins], autos[kChanceBins];
  int last_bin, left;  // The bin in which the rows run out, and the rows that are left for it.
  // For each place: its rows before that bin and its nodes in it, its moves, and its replays.
  int rows[kMaxSeats], tied[kMaxSeats], moves[kMaxSeats], replays[kMaxSeats];
};

__device__ int bin_of(const TreeNode& node) {
  return clamp(static_cast<int>(-4 * log2f(node.chance)), 0, kChanceBins - 1);
}

// Adds the last step's guesses to the rates. No other kernel is reading them now.
__device__ void calibrate(const Step& step) {
  for (int kind = threadIdx.x; kind < kKinds; kind += kStepThreads) {
    const Rate old = rates_of(step)[kind];
    const float kept = power_of_two(old.new_count * log2f(kMemory));
    rates_of(step)[kind] = {old.accepted * kept + old.new_accepted,
                            old.expected * kept + old.new_expected, 0, 0, 0};
  }
  if (const int model = threadIdx.x; model < kMaxModels) {
    step.report->first_guesses[model] = step.report->first_hits[model] = 0;
  }
}

// Gives each place its rows, its moves and its updates, in order.
__device__ void place_trees(const Step& step, const Pass& pass, AllotMemory& memory) {
  const Orders& orders = *step.orders;
  int row = orders.first_row, move = orders.first_move, update = orders.first_update;
  for (int place = 0; place < orders.count; ++place) {
    const int tied = min(memory.tied[place], memory.left);
    // If its moves do not fit, the sequence waits for the next step.
    const int rows = move + memory.moves[place] <= pass.move_count ? memory.rows[place] + tied : 0;
    Draft& draft = drafts_of(step)[place];
    draft.rows = rows, draft.first_row = row, draft.first_move = move, draft.first_update = update;
    if (!rows) continue;
    memory.left -= tied;
    row += rows, move += memory.moves[place], update += memory.replays[place] + rows;
  }
  used_in(step) = {orders.first_sequence + orders.count, row,
                   orders.first_logit + row - orders.first_row, move, update};
}

// One block takes all sequences, with a thread for each.
__global__ void __launch_bounds__(kStepThreads) allot(Step step, Pass pass) {
  auto& memory = shared_memory<AllotMemory>();
  const Orders& orders = *step.orders;
  const int thread = threadIdx.x;
  calibrate(step);
  if (thread < kChanceBins) memory.bins[thread] = memory.autos[thread] = 0;
  __syncthreads();
  const Seat seat(step, min(thread, orders.count - 1));
  const int size = thread < orders.count ? seat.draft.size : 0;
  for (int node = 1; node < size; ++node) {
    const int bin = bin_of(seat.draft.nodes[node]);
    atomicAdd(memory.bins + bin, 1);
    if (!seat.order.is_fixed) atomicAdd(memory.autos + bin, 1);
  }
  __syncthreads();
  if (thread < kChanceBins) step.report->chances[thread] = memory.autos[thread];
  if (thread == 0) {
    int left = min(pass.rows - orders.first_row, pass.scored - orders.first_logit) - orders.count;
    int bin = 0;
    for (; bin < kChanceBins && memory.bins[bin] <= left; ++bin) left -= memory.bins[bin];
    memory.last_bin = bin, memory.left = left;
  }
  __syncthreads();
  int rows = size > 0, tied = 0, moves = 0;
  for (int node = 1; node < size; ++node) {
    const int bin = bin_of(seat.draft.nodes[node]);
    rows += bin < memory.last_bin, tied += bin == memory.last_bin;
  }
  for (int i = 0; i < seat.sequence.path_length; ++i) moves += seat.sequence.path[i] != i;
  memory.rows[thread] = rows, memory.tied[thread] = tied;
  memory.moves[thread] = moves, memory.replays[thread] = seat.sequence.path_length;
  __syncthreads();
  if (thread == 0) place_trees(step, pass, memory);
}

}  // namespace

const char* specc_pick(const Step* step, const Pass* pass, void* stream) {
  if (step->seats > kMaxSeats || pass->sequences > kMaxSeats) return "there are too many sequences";
  const Launch each{dim3(pass->sequences), kStepThreads, sizeof(ProposeMemory), stream};
  if (const char* error = each(propose, *step)) return error;
  return Launch{dim3(1), kStepThreads, sizeof(AllotMemory), stream}(allot, *step, *pass);
}

}  // namespace specc
