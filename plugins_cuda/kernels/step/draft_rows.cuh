// One sequence's place in a draft model's cache, and the rows of that model's passes.
#pragma once

#include "kernels/step/inputs.cuh"

namespace specc {

struct DraftSeat : Seat {
  const DraftCall& call;
  const DraftOrder& allowed;

  __device__ DraftSeat(const Step& step, const DraftCall& call, int place)
      : Seat(step, place), call(call), allowed(order.drafts[call.model]) {}

  __device__ bool is_asked() const { return allowed.call == call.call; }
  __device__ int reserved() const { return call.borrows ? order.reserved : allowed.reserved; }

  // The entries before this call's rows. The target's last path still lies where it was scored.
  __device__ int prefix_len() const {
    if (!call.borrows) return sequence.drafted[call.model];
    return sequence.length - max(sequence.path_length, 1);
  }

  // The rows that bring the model up to the root.
  __device__ int lag() const {
    return call.borrows ? 1 : sequence.length + 1 - call.shift - prefix_len();
  }

  // The mask with which every row of a borrower sees the target's last path.
  __device__ uint64_t last_path() const {
    uint64_t mask = 1;
    for (int i = 0; i < sequence.path_length; ++i) mask |= uint64_t{1} << sequence.path[i];
    return mask;
  }

  __device__ void write_row(const Pass& pass, int row, int token, int position, int entry) const {
    // The target may write a padding token that a smaller table lacks. Any stand-in will do.
    pass.input_ids[row] = token < call.vocab_size ? token : 0;
    // A borrower writes no entry, and all its nodes have the root's position.
    if (call.borrows) position = sequence.length, entry = prefix_len();
    pass.positions[row] = position;
    pass.slots[row] = slot(call.table, entry);
    if (pass.window_slots) pass.window_slots[row] = slot(call.window_table, entry);
  }
};

// A word of the mask that sees a chain of entries, and then those of `path`.
__device__ inline uint32_t mask_word(int word, int chain, uint64_t path) {
  chain -= 32 * word;
  if (chain >= 32) return ~0u;
  if (chain > 0) return ((1u << chain) - 1) | static_cast<uint32_t>(path << chain);
  return chain > -64 ? static_cast<uint32_t>(path >> -chain) : 0;
}

}  // namespace specc
