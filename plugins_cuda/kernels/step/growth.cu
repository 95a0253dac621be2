// Chooses a level of each sequence's tree, and writes the inputs of the pass that scores it.
#include "kernels/common.cuh"

namespace specc {
namespace {

constexpr int kThreads = kMaxGrownNodes * kGrownChildren;

struct GrowthMemory {
  float chances[kThreads];
  GrownNode level[kMaxGrownNodes];
};

// Each thread offers one child of one parent. Its place is the number of better offers.
__device__ void choose(const Growth& call, GrowthMemory& memory) {
  const int offer = threadIdx.x, parent = offer / kGrownChildren, rank = offer % kGrownChildren;
  GrownNode* nodes = call.nodes + blockIdx.x * kMaxGrownNodes;
  const int above = call.first - call.parents + parent;
  GrownNode node{0, (above + 1) * kGrownChildren + rank, 0, -1};
  if (parent < call.parents && rank < call.children) {
    const Candidate child = call.candidates[blockIdx.x * call.parents * kGrownChildren + offer];
    node.token = call.tokens ? call.tokens[child.token] : child.token;
    node.chance = child.probability > 0 ? child.probability : 0;  // NaN cannot be ranked.
    if (above >= 0) node.chance *= nodes[above].chance, node.path = nodes[above].path;
  }
  memory.chances[offer] = node.chance;
  __syncthreads();
  int place = 0;
  for (int other = 0; other < kThreads; ++other) {
    const float theirs = memory.chances[other];
    place += theirs > node.chance || (theirs == node.chance && other < offer);
  }
  if (place < call.width) {
    node.path |= uint64_t{1} << (call.first + place);
    memory.level[place] = nodes[call.first + place] = node;
  }
  __syncthreads();
}

// A node sees the first pass's rows, which are a chain, and then its own path.
__device__ uint32_t mask_word(int word, int tail_len, uint64_t path) {
  const int chain = tail_len - 32 * word;
  if (chain >= 32) return ~0u;
  if (chain > 0) return ((1u << chain) - 1) | static_cast<uint32_t>(path << chain);
  return chain > -64 ? static_cast<uint32_t>(path >> -chain) : 0;
}

__device__ void write_row(const Growth& call, int row, int token, int position, int slot) {
  call.input_ids[row] = token;
  call.positions[row] = position;
  call.slots[row] = slot;
  call.logit_rows[row] = row;
  if (call.feature_ids) call.feature_ids[row] = 0;
}

// Each block takes one sequence. A padding sequence gets padding rows.
__global__ void __launch_bounds__(kThreads) grow(Growth call) {
  auto& memory = shared_memory<GrowthMemory>();
  choose(call, memory);
  const int sequence = blockIdx.x, thread = threadIdx.x, start = sequence * call.width;
  const int tail_len = call.tail_lens[sequence], end = call.prefix_lens[sequence] + tail_len;
  if (thread < call.width) {
    const int entry = end + call.first + thread;
    const bool live = tail_len > 0 && entry / kPageSize < call.table_width;
    const int page = live ? call.page_table[sequence * call.table_width + entry / kPageSize] : -1;
    write_row(call, start + thread, memory.level[thread].token, live ? end - 1 + call.depth : 0,
              page < 0 ? -1 : page * kPageSize + entry % kPageSize);
  }
  for (int i = thread; i < call.width * call.mask_words; i += kThreads) {
    const uint64_t path = tail_len ? memory.level[i / call.mask_words].path : 0;
    call.tree_mask[start * call.mask_words + i] = mask_word(i % call.mask_words, tail_len, path);
  }
  for (int i = thread; i < call.width * call.hidden_size; i += kThreads) {
    const int parent = memory.level[i / call.hidden_size].source / kGrownChildren - 1;
    const int row = sequence * call.parents + parent - (call.first - call.parents);
    call.parent_hidden[start * call.hidden_size + i] =
        call.hidden[row * call.hidden_size + i % call.hidden_size];
  }
  if (thread == 0) call.row_starts[sequence + 1] = start + call.width;
  if (sequence > 0) return;

  const int used = gridDim.x * call.width;
  for (int row = used + thread; row < call.rows; row += kThreads) write_row(call, row, 0, 0, -1);
  if (thread == 0) call.row_starts[0] = 0, call.moves[0] = -1;
}

}  // namespace

const char* specc_grow(const Growth* call, void* stream) {
  if (call->children > kGrownChildren || call->width > call->parents * call->children ||
      call->first + call->width > kMaxGrownNodes || call->sequences * call->width > call->rows) {
    return "the level is too large";
  }
  return Launch{dim3(call->sequences), kThreads, sizeof(GrowthMemory), stream}(grow, *call);
}

}  // namespace specc
