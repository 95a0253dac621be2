// Grows each sequence's tree with a draft model, a level at a time, and keeps its guesses.
#include "kernels/step/draft_rows.cuh"

namespace specc {
namespace {

static_assert(kStepThreads == kMaxGrownNodes * kGrownChildren, "a thread takes one offer");

struct GrowthMemory {
  float chances[kStepThreads];
  GrownNode level[kMaxGrownNodes];
};

// Each thread offers one child of one parent. Its place is the number of better offers.
__device__ void choose(const DraftCall& call, const Level& level, GrowthMemory& memory) {
  const int offer = threadIdx.x, parent = offer / kGrownChildren, rank = offer % kGrownChildren;
  GrownNode* nodes = call.grown + blockIdx.x * kMaxGrownNodes;
  const int first_parent = level.first - level.parents, above = first_parent + parent;
  GrownNode node{0, (above + 1) * kGrownChildren + rank, 0, -1};
  if (parent < level.parents && rank < level.children) {
    const int first_row = (first_parent + 1) * gridDim.x + blockIdx.x * level.parents;
    const Candidate child = call.best[first_row * kGrownChildren + offer];
    node.token = call.tokens ? call.tokens[child.token] : child.token;
    node.chance = child.probability > 0 ? child.probability : 0;  // NaN cannot be ranked.
    if (above >= 0) node.chance *= nodes[above].chance, node.path = nodes[above].path;
  }
  memory.chances[offer] = node.chance;
  __syncthreads();
  int place = 0;
  for (int other = 0; other < kStepThreads; ++other) {
    const float theirs = memory.chances[other];
    place += theirs > node.chance || (theirs == node.chance && other < offer);
  }
  if (place < level.width) {
    node.path |= uint64_t{1} << (level.first + place);
    memory.level[place] = nodes[level.first + place] = node;
  }
  __syncthreads();
}

// A recurrent stack lasts for one pass, so a node first replays its ancestors' entries.
__device__ void write_updates(const DraftSeat& seat, int row, uint64_t path, StateUpdate* updates) {
  int source = seat.allowed.own_state;
  for (int node = 0; path; ++node, path >>= 1) {
    if (!(path & 1)) continue;
    const int entry = seat.tail_entry(1 + seat.call.model, node);
    *updates++ = {path == 1 ? row : kNone, entry, source, kFirstLevel};
    source = kFirstLevel;
  }
}

// Each block takes one sequence. One that has no tree gets padding rows.
__global__ void __launch_bounds__(kStepThreads)
    grow(Step step, Pass pass, DraftCall call, Level level) {
  auto& memory = shared_memory<GrowthMemory>();
  choose(call, level, memory);
  const int place = blockIdx.x, thread = threadIdx.x, start = place * level.width;
  const DraftSeat seat(step, call, min(place, step.orders->count - 1));
  const int tail_len = call.tail_lens[place], end = seat.prefix_len() + tail_len;
  int trees_before = 0, trees = 0;
  for (int other = 0; pass.updates && other < pass.sequences; ++other) {
    if (call.tail_lens[other]) ++trees, trees_before += other < place;
  }
  const int rows = pass.sequences * level.width;
  pad(pass, {pass.sequences, rows, rows, 0, trees * level.width * level.depth});

  if (thread == 0) pass.row_starts[place] = start;
  if (const int row = start + thread; thread < level.width) {
    const GrownNode& node = memory.level[thread];
    pass.logit_rows[row] = row;
    if (pass.feature_ids) pass.feature_ids[row] = 0;
    if (tail_len) {
      seat.write_row(pass, row, node.token, end - 1 + level.depth, end + level.first + thread);
      const int first_update = (trees_before * level.width + thread) * level.depth;
      if (pass.updates) write_updates(seat, row, node.path, updates_of(pass) + first_update);
    } else {
      pass.input_ids[row] = pass.positions[row] = 0, pass.slots[row] = -1;
      if (pass.window_slots) pass.window_slots[row] = -1;
    }
  }
  // A node sees the first pass's rows, which are a chain, and then its own path.
  for (int i = thread; i < level.width * pass.mask_words; i += kStepThreads) {
    const uint64_t path = call.borrows ? seat.last_path() : memory.level[i / pass.mask_words].path;
    pass.tree_mask[start * pass.mask_words + i] =
        tail_len ? mask_word(i % pass.mask_words, call.borrows ? 0 : tail_len, path) : 0;
  }
  for (int i = thread; i < level.width * pass.hidden_size; i += kStepThreads) {
    const int parent = memory.level[i / pass.hidden_size].source / kGrownChildren - 1;
    const int row = place * level.parents + parent - (level.first - level.parents);
    pass.parent_hidden[start * pass.hidden_size + i] =
        call.hidden[row * pass.hidden_size + i % pass.hidden_size];
  }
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

// Each block takes one sequence, and each thread one node. A block head has a node for each depth.
__global__ void __launch_bounds__(kStepThreads) gather(Step step, DraftCall call) {
  const int place = blockIdx.x, node = threadIdx.x;
  if (place >= step.orders->count) return;
  const DraftSeat seat(step, call, place);
  if (!seat.is_asked()) return;
  if (node == 0) {
    // The tree's own entries are not kept. Its accepted tokens are fed in the next step.
    seat.sequence.drafted[call.model] += seat.draft.rows;
    seat.draft.grew[call.model] = call.tail_lens[place] > 0;
  }
  const GrownNode* grown = call.grown + place * kMaxGrownNodes;
  GrownGuesses* guesses = seat.draft.grown[call.model];
  if (node <= (call.block ? call.levels : call.nodes)) {
    const int row = call.block ? node * gridDim.x + place : candidates_row(grown, call.nodes, node);
    for (int rank = 0; rank < kGrownChildren; ++rank) {
      const auto [token, logit, probability] = call.best[row * kGrownChildren + rank];
      guesses[node].tokens[rank] = call.tokens ? call.tokens[token] : token;
      guesses[node].probabilities[rank] = probability > 0 ? probability : 0;  // It may be NaN.
      // With a Markov bias, the next depth's guesses hold only after this depth's first.
      const bool goes_on = call.block && node < call.levels && !(call.markov && rank);
      guesses[node].places[rank] = goes_on ? node + 1 : -1;
    }
  }
  __syncthreads();
  if (node > 0 && node <= call.nodes) {
    const int source = grown[node - 1].source;
    guesses[source / kGrownChildren].places[source % kGrownChildren] = node;
  }
}

}  // namespace

const char* specc_grow(const Step* step, const Pass* pass, const DraftCall* call,
                       const Level* level, void* stream) {
  if (level->children > kGrownChildren || level->width > level->parents * level->children ||
      level->first + level->width > kMaxGrownNodes || pass->sequences * level->width > pass->rows) {
    return "the level is too large";
  }
  const Launch launch{dim3(pass->sequences), kStepThreads, sizeof(GrowthMemory), stream};
  return launch(grow, *step, *pass, *call, *level);
}

const char* specc_gather(const Step* step, const Pass* pass, const DraftCall* call, void* stream) {
  return Launch{dim3(pass->sequences), kStepThreads, 0, stream}(gather, *step, *call);
}

}  // namespace specc
