// What the kernels of a step keep between them, and their view of one sequence.
#pragma once

#include "kernels/common.cuh"
#include "step.h"

namespace specc {

constexpr int kStepThreads = kMaxSeats;

// Guesses are of one kind if these are equal: the calibration, the drafter, whether they are its
// first choice, the band that their chance lies in, and what the other drafters say.
constexpr int kCalibrations = 3, kBands = 5;
enum { kAlone, kEchoed, kContradicted, kCompanies };
constexpr int kKinds = kCalibrations * kDrafters * 2 * kBands * kCompanies;

struct Rate {
  float accepted, expected;                     // Sums in which older guesses count for less.
  float new_accepted, new_expected, new_count;  // The last step's guesses.
};

struct Guesses {
  int32_t tokens[kGrownChildren];
  float probabilities[kGrownChildren];
};

// A grown node's best next tokens, and the number of the node that holds each, or -1.
struct GrownGuesses : Guesses {
  int8_t places[kGrownChildren];
};

struct Recycled : Guesses {
  int32_t token, owner;
};

// It holds what followed a match of `matched` tokens.
struct Chain {
  int32_t matched, length, tokens[kMaxPath];
};

// One place's draft. It lasts for one step.
struct Draft {
  int32_t grew[kMaxModels];
  GrownGuesses grown[kMaxModels][1 + kMaxGrownNodes];
  Chain chains[kRecycling];
  int32_t size;
  TreeNode nodes[kTreeRows];  // The likeliest is first, so any first few of them form a tree.
  int32_t rows, first_row, first_move, first_update;
};

// How much of each kind of a pass's inputs the real sequences take.
struct Used {
  int sequences, rows, logits, moves, updates;
};

// The seats' drafts follow it, and then a recycling table for each history and each seat.
struct StepMemory {
  Rate rates[kKinds];
  Used used;  // This is for the target's pass.
};

__device__ inline Used& used_in(const Step& step) {
  return static_cast<StepMemory*>(step.memory)->used;
}

__device__ inline Rate* rates_of(const Step& step) {
  return static_cast<StepMemory*>(step.memory)->rates;
}

__device__ inline Draft* drafts_of(const Step& step) {
  return reinterpret_cast<Draft*>(static_cast<StepMemory*>(step.memory) + 1);
}

struct Seat {
  const Step& step;
  const Order& order;
  Sequence& sequence;
  Draft& draft;

  __device__ Seat(const Step& step, int place)
      : step(step),
        order(step.orders->each[place]),
        sequence(step.sequences[order.seat]),
        draft(drafts_of(step)[place]) {}

  __device__ bool is_live() const {
    return sequence.length + 1 < sequence.end && sequence.length < order.reserved;
  }

  __device__ const int32_t* pages(int table) const {
    return step.tables + size_t(table * step.seats + order.seat) * step.table_width;
  }

  __device__ int slot(int table, int entry) const {
    return pages(table)[entry / kPageSize] * kPageSize + entry % kPageSize;
  }

  // Model 0 is the target.
  __device__ int tail_entry(int model, int row) const {
    return step.entries[(model * step.seats + order.seat) * kTreeRows + row];
  }

  __device__ int token(int position) const {
    return position == sequence.length ? sequence.root : step.text[slot(kTargetTable, position)];
  }

  // The entry at which a committed token lies until the next pass of the target has moved it.
  __device__ int entry_of(int position) const {
    const int start = sequence.length - sequence.path_length;
    return position < start ? position : start + sequence.path[position - start];
  }

  __device__ Recycled& recycled(int token) const {
    const int table = sequence.history >= 0 ? sequence.history : kHistories + order.seat;
    auto* tables = reinterpret_cast<Recycled*>(drafts_of(step) + step.seats);
    return tables[table * kRecycledTokens + token % kRecycledTokens];
  }
};

}  // namespace specc
