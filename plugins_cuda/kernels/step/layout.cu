// Lays each tree out depth first, and writes the target's pass with the last step's commit.
#include "kernels/step/inputs.cuh"

namespace specc {
namespace {

// For each node, in the order of the draft.
struct LayoutMemory {
  int parents[kTreeRows], sizes[kTreeRows], rows[kTreeRows], next_rows[kTreeRows];
  int levels[kTreeRows];  // Where its recurrent state lies on the stack.
  uint64_t masks[kTreeRows];
};

// A last child takes over its parent's level, so a chain needs only one.
__device__ void order_depth_first(LayoutMemory& memory, int count) {
  for (int node = count - 1; node > 0; --node) {
    memory.sizes[memory.parents[node]] += memory.sizes[node];
  }
  memory.rows[0] = 0, memory.next_rows[0] = 1, memory.masks[0] = 1, memory.levels[0] = kFirstLevel;
  for (int node = 1; node < count; ++node) {
    const int parent = memory.parents[node], row = memory.next_rows[parent];
    memory.next_rows[parent] += memory.sizes[node];
    memory.rows[node] = row, memory.next_rows[node] = row + 1;
    memory.masks[node] = memory.masks[parent] | uint64_t{1} << row;
    const bool is_last = memory.next_rows[parent] == memory.rows[parent] + memory.sizes[parent];
    memory.levels[node] = memory.levels[parent] - !is_last;
  }
}

__device__ void write_moves(const Seat& seat, int table, int32_t* moves) {
  const Sequence& own = seat.sequence;
  moves += 2 * seat.draft.first_move;
  for (int position = own.length - own.path_length; position < own.length; ++position) {
    const int entry = seat.entry_of(position);
    if (entry == position) continue;
    *moves++ = seat.slot(table, entry);
    *moves++ = seat.slot(table, position);
  }
}

// Advances the lasting state by the last accepted path, and returns the snapshot that it fills.
__device__ int write_replays(const Seat& seat, const Pass& pass) {
  Sequence& own = seat.sequence;
  StateUpdate* updates = updates_of(pass) + seat.draft.first_update;
  int filled = kNone;
  for (int i = 0; i < own.path_length; ++i) {
    const bool is_wanted = own.length - own.path_length + i + 1 == seat.order.snapshot_at;
    const int destination = is_wanted ? filled = seat.order.snapshot : own.own_state;
    updates[i] = {kNone, seat.tail_entry(0, own.path[i]), own.state, destination};
    own.state = destination;
  }
  return filled;
}

__device__ void write_row(const Seat& seat, const Pass& pass, const LayoutMemory& memory, int node,
                          Outcome& outcome, Draw* draws) {
  const Sequence& own = seat.sequence;
  const int local = memory.rows[node], row = seat.draft.first_row + local;
  const int parent = memory.parents[node], logit = outcome.first_logit + local;
  TreeNode& laid = outcome.nodes[local];
  laid = seat.draft.nodes[node];
  laid.parent = node ? memory.rows[parent] : -1;
  pass.input_ids[row] = laid.token;
  pass.positions[row] = own.length + laid.depth;
  pass.logit_rows[logit] = row;
  pass.slots[row] = seat.slot(kTargetTable, own.length + local);
  if (pass.window_slots) pass.window_slots[row] = seat.slot(kWindowTable, own.length + local);
  for (int word = 0; word < pass.mask_words; ++word) {
    pass.tree_mask[row * pass.mask_words + word] = word < 2 ? memory.masks[node] >> 32 * word : 0;
  }
  if (pass.updates) {
    updates_of(pass)[seat.draft.first_update + own.path_length + local] = {
        row, seat.tail_entry(0, local), node ? memory.levels[parent] : own.state,
        memory.levels[node]};
  }
  if (draws) draws[logit] = draw_at(own, own.length + laid.depth + 1);
}

// Each block takes one sequence, and each thread one node.
__global__ void __launch_bounds__(kStepThreads) lay_out(Step step, Pass pass, Draw* draws) {
  const Orders& orders = *step.orders;
  const int place = blockIdx.x, thread = threadIdx.x;
  pad(pass, used_in(step));
  fill(draws, 0, orders.first_logit, Draw{});
  fill(draws, used_in(step).logits, pass.scored, Draw{});
  if (place >= orders.count) return;

  auto& memory = shared_memory<LayoutMemory>();
  const Seat seat(step, place);
  Outcome& outcome = step.report->each[place];
  const int rows = seat.draft.rows, sequence = orders.first_sequence + place;
  copy_tables(seat, kTargetTable, kWindowTable, seat.order.reserved, pass, sequence);
  if (thread < rows)
    memory.parents[thread] = seat.draft.nodes[thread].parent, memory.sizes[thread] = 1;
  __syncthreads();
  if (thread == 0) {
    pass.row_starts[sequence] = seat.draft.first_row;
    pass.prefix_lens[sequence] = seat.sequence.length;
    outcome.rows = rows;
    outcome.first_logit = orders.first_logit + seat.draft.first_row - orders.first_row;
    outcome.snapshot = rows && pass.updates ? write_replays(seat, pass) : kNone;
    if (rows) {
      order_depth_first(memory, rows);
      write_moves(seat, kTargetTable, pass.moves);
      if (pass.window_slots) write_moves(seat, kWindowTable, pass.window_moves);
    }
  }
  __syncthreads();
  if (thread < rows) write_row(seat, pass, memory, thread, outcome, draws);
}

}  // namespace

const char* specc_lay_out(const Step* step, const Pass* pass, Draw* draws, void* stream) {
  const Launch launch{dim3(pass->sequences), kStepThreads, sizeof(LayoutMemory), stream};
  return launch(lay_out, *step, *pass, draws);
}

}  // namespace specc
