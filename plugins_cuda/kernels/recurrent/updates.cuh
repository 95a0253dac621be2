// Runs one sequence's state updates, which docs/design.md explains. A block is one warp, and keeps
// its part of the state in registers. The grid's y is the sequence.
//
// A stack of whole states would take megabytes for each level. So where the updates go back to a
// level, the warp reloads the lasting state and replays that level's path, with the same
// arithmetic.
#pragma once

#include "kernels/arithmetic.cuh"

namespace specc {

constexpr int kMaxDepth = 640;  // A path has at most one node for each entry of the tail.
constexpr int kZeroState = -1;

struct PathMemory {
  int updates[kMaxDepth];   // Those that lead from the lasting state to the one in the registers.
  short depths[kMaxDepth];  // For each level, how many of them lead to its state.
};

__device__ inline bool has_row(const Recurrence& call, StateUpdate update) {
  return update.row >= 0 && update.row < call.rows;
}

__device__ inline bool has_entry(const Recurrence& call, StateUpdate update) {
  return update.entry >= 0 && update.entry < call.tail_entries;
}

__device__ inline int live_rows(const Recurrence& call) {
  return clamp(call.row_starts[call.sequences], 0, call.rows);
}

// A sequence's last update has a row, so its updates end with the last one that has a row of its
// own.
__device__ inline int updates_before(const Recurrence& call, int sequence) {
  const int first_row = call.row_starts[sequence];
  int count = 0;
  for (int index = lane_index(); index < call.update_count; index += kWarp) {
    const int row = call.updates[index].row;
    if (row >= 0 && row < first_row) count = index + 1;
  }
  return reduce_lanes<kWarp>(count, Larger{});
}

// A State has load(slot), store(slot), advance(index, update) and emit(index, update).
template <class State>
__device__ void run_updates(const Recurrence& call, State& state) {
  auto& path = shared_memory<PathMemory>();
  auto level_of = [](int number) { return min(kZeroState - 1 - number, kMaxDepth - 1); };
  const int first = updates_before(call, blockIdx.y), end = updates_before(call, blockIdx.y + 1);
  int base = kZeroState, depth = 0;
  state.load(base);
  for (int index = first; index < end; ++index) {
    const StateUpdate update = call.updates[index];
    if (max(update.source, update.destination) >= call.state_slots) continue;
    const bool is_lasting = update.source >= kZeroState;
    const int kept = is_lasting ? 0 : clamp(path.depths[level_of(update.source)], 0, depth);
    if (kept < depth || (is_lasting && update.source != base)) {
      state.load(base = is_lasting ? update.source : base);
      for (depth = 0; depth < kept; ++depth) {
        state.advance(path.updates[depth], call.updates[path.updates[depth]]);
      }
    }
    state.advance(index, update);
    if (has_row(call, update)) state.emit(index, update);

    if (update.destination >= 0) {
      const StateUpdate next = call.updates[min(index + 1, end - 1)];
      const bool is_replaced =
          index + 1 < end && next.source == update.destination && next.destination == next.source;
      if (!is_replaced) state.store(update.destination);
      base = update.destination, depth = 0;
    } else if (update.destination < kZeroState && depth < kMaxDepth) {
      __syncwarp();
      if (lane_index() == 0) {
        path.updates[depth] = index, path.depths[level_of(update.destination)] = depth + 1;
      }
      __syncwarp();
      ++depth;
    }
  }
}

}  // namespace specc
