// Writes the parts of a pass's inputs that the draft models and the target have in common.
#pragma once

#include "kernels/step/noise.cuh"
#include "kernels/step/seats.cuh"

namespace specc {

constexpr int kNone = -1, kFirstLevel = -2;  // as in a state update

__device__ inline StateUpdate* updates_of(const Pass& pass) {
  return reinterpret_cast<StateUpdate*>(pass.updates);
}

// All blocks together fill a part of an input, if the model has that input.
template <class T>
__device__ void fill(T* values, int first, int end, T value) {
  const int threads = gridDim.x * kStepThreads;
  for (int i = first + blockIdx.x * kStepThreads + threadIdx.x; values && i < end; i += threads) {
    values[i] = value;
  }
}

// All blocks together give the rest the values that the contract has for padding.
__device__ inline void pad(const Pass& pass, Used used) {
  auto pad_pool = [&](int32_t* slots, int32_t* table, int32_t* moves) {
    fill(slots, used.rows, pass.rows, -1);
    fill(table, used.sequences * pass.table_width, pass.sequences * pass.table_width, -1);
    fill(moves, 2 * used.moves, 2 * pass.move_count, -1);
  };
  pad_pool(pass.slots, pass.page_table, pass.moves);
  pad_pool(pass.window_slots, pass.window_page_table, pass.window_moves);
  fill(pass.input_ids, used.rows, pass.rows, 0);
  fill(pass.positions, used.rows, pass.rows, 0);
  fill(pass.feature_ids, used.rows, pass.rows, 0);
  fill(pass.scored_ids, used.rows, pass.rows, 0);
  fill(pass.tree_mask, used.rows * pass.mask_words, pass.rows * pass.mask_words, 0u);
  fill(pass.logit_rows, used.logits, pass.scored, 0);
  fill(pass.previous_ids, used.logits, pass.scored, 0);
  fill(pass.updates, 4 * used.updates, 4 * pass.update_count, -1);
  fill(pass.row_starts, used.sequences, pass.sequences + 1, used.rows);
  fill(pass.prefix_lens, used.sequences, pass.sequences, 0);
}

// One block copies a seat's block tables, which have room for `reserved` entries, into a pass.
__device__ inline void copy_tables(const Seat& seat, int table, int window_table, int reserved,
                                   const Pass& pass, int sequence) {
  for (int i = threadIdx.x; i < pass.table_width; i += kStepThreads) {
    auto page = [&](int own) { return i < reserved / kPageSize ? seat.pages(own)[i] : -1; };
    const int at = sequence * pass.table_width + i;
    pass.page_table[at] = page(table);
    if (pass.window_slots) pass.window_page_table[at] = page(window_table);
  }
}

__device__ inline Draw draw_at(const Sequence& sequence, int position) {
  Draw draw{{}, {}, sequence.sharpness, sequence.top_k, sequence.top_p, sequence.min_p};
  if (sequence.sharpness != 0) seed_generator(sequence.seed, position, draw);
  return draw;
}

}  // namespace specc
