// The recurrent layers: a short causal convolution, the gated delta rule, and Mamba-2's scan.
//
// All run a call's updates in order. An update does the same arithmetic wherever its input and its
// states lie, so a row's result depends only on the tokens of its own path.
#pragma once

#include <type_traits>

#include "kernels/activations.h"

namespace specc {
namespace {

// One task's part of every state. It has `size` floats, and the zeros and the stack lie in scratch.
class StatePart {
 public:
  StatePart(float* kept, int64_t kept_stride, float* scratch, int64_t size)
      : kept_(kept), kept_stride_(kept_stride), scratch_(scratch), size_(size) {}

  const float* source(int32_t state) const {
    if (state == kZeroState) std::memset(scratch_, 0, size_ * sizeof(float));
    return destination(state);
  }
  float* destination(int32_t state) const {
    return state >= 0 ? kept_ + state * kept_stride_ : scratch_ + (kZeroState - state) * size_;
  }

 private:
  float* kept_;
  int64_t kept_stride_;
  float* scratch_;
  int64_t size_;
};

// A state is its channels' last inputs, oldest first. Each task's channels lie together.
template <class Isa>
void convolve(const CausalConv& op, int64_t task, float* scratch) {
  using L = Lanes<Isa>;
  const int64_t first = task * kChannelsPerTask;
  const int64_t width = smaller<int64_t>(kChannelsPerTask, op.channels - first);
  const StatePart states(op.states + first * op.taps, op.channels * op.taps, scratch,
                         width * op.taps);
  for (const StateUpdate* update = op.updates; update < op.updates + op.update_count; ++update) {
    float* saved = op.tail + larger(update->entry, 0) * op.channels + first;
    const float* input = update->row < 0 ? saved : op.input + update->row * op.channels + first;
    if (update->row >= 0 && update->entry >= 0) std::memcpy(saved, input, width * sizeof(float));
    float* state = states.destination(update->destination);
    std::memmove(state, states.source(update->source) + width,
                 (op.taps - 1) * width * sizeof(float));
    std::memcpy(state + (op.taps - 1) * width, input, width * sizeof(float));
    if (update->row < 0) continue;
    for (int64_t i = 0; i < width; i += kLanes) {
      L sum = op.bias ? L::load(op.bias + first + i) : L::all(0);
      for (int64_t tap = 0; tap < op.taps; ++tap) {
        const L weight = L::load(op.weight + tap * op.channels + first + i);
        sum = fma(weight, L::load(state + tap * width + i), sum);
      }
      activate(op.activation, sum).store(op.output + update->row * op.channels + first + i);
    }
  }
}

template <class L>
float sum_of_squares(const float* vector, int64_t size) {
  L sum = L::all(0);
  for (int64_t i = 0; i < size; i += kLanes) {
    sum = fma(L::load(vector + i), L::load(vector + i), sum);
  }
  return sum.sum();
}

template <class L>
void norm_in_place(float* vector, const float* weight, int64_t size, float epsilon) {
  const L gain = L::all(1 / __builtin_sqrtf(sum_of_squares<L>(vector, size) / size + epsilon));
  for (int64_t i = 0; i < size; i += kLanes) {
    (L::load(vector + i) * gain * L::load(weight + i)).store(vector + i);
  }
}

// Runs one value head, whose state is [value_size / kLanes, key_size, kLanes]. Columns do not mix,
// so each run of them takes all the updates while it is in the L1 cache.
template <class Isa, class Operation>
class RecurrentHead {
 public:
  RecurrentHead(const Operation& op, int64_t head, float* scratch)
      : op_(op),
        head_(head),
        keys_(op.key_size),
        values_(op.value_size),
        inputs_(scratch),
        stack_(scratch + op.update_count * delta_input_stride(keys_, values_)) {}

  void run() {
    for (int64_t u = 0; u < op_.update_count; ++u) gather(op_.updates[u], input(u));
    const int64_t head_floats = keys_ * values_;
    for (int64_t column = 0; column < values_; column += kLanes) {
      const StatePart states(op_.states + head_ * head_floats + column * keys_,
                             op_.value_heads * head_floats, stack_, keys_ * kLanes);
      const float *next = nullptr, *end = nullptr;
      for (int64_t u = 0; u < op_.update_count; ++u) {
        const StateUpdate& update = op_.updates[u];
        const float* from = states.source(update.source);
        float* to = states.destination(update.destination);
        // The next run of a sequence's state comes from memory while its tree works on this one.
        if (update.source >= 0 && from + 2 * keys_ * kLanes != end) {
          next = from + keys_ * kLanes, end = next + keys_ * kLanes;
        }
        if (next < end)
          prefetch<kSecondLevel>(next, 0, kPrefetchedLines * kCacheLine),
              next += kPrefetchedLines * kLanes;
        if (update.row < 0) {
          advance<false>(u, column, from, to);
        } else {
          advance<true>(u, column, from, to).store(output(update.row) + column);
        }
      }
    }
    for (int64_t row = 0; row < op_.rows; ++row) finish(row);
  }

 private:
  using L = Lanes<Isa>;
  static constexpr bool kScans = std::is_same_v<Operation, SelectiveScan>;
  static constexpr int kChains = 4;  // Several partial sums hide the latency of each multiply-add.
  static constexpr int kPrefetchedLines = 16;

  // Points to an update's query, key, value, decay and strength. A scan's heads share the first
  // two.
  float* input(int64_t update) const {
    return inputs_ + update * delta_input_stride(keys_, values_);
  }
  float* output(int64_t row) const {
    return op_.output + (row * op_.value_heads + head_) * values_;
  }

  const float* qkv(int64_t row) const {
    return op_.qkv + row * (2 * op_.key_heads * keys_ + op_.value_heads * values_);
  }
  const float* value_of(int64_t row) const {
    return qkv(row) + 2 * op_.key_heads * keys_ + head_ * values_;
  }

  int64_t key_offset() const { return head_ / (op_.value_heads / op_.key_heads) * keys_; }

  void gather(const StateUpdate& update, float* query) const {
    float *key = query + keys_, *value = key + keys_, *kept = kScans ? value : key;
    const int64_t width = value + values_ + kDeltaGates - kept;
    float* saved = tail_entry(op_, larger(update.entry, 0)) + head_ * width;
    if (kScans) saved += op_.key_heads * keys_;
    if (update.row < 0) {
      std::memcpy(kept, saved, width * sizeof(float));
      return;
    }
    std::memcpy(value, value_of(update.row), values_ * sizeof(float));
    const float* gates = op_.gates + update.row * (kScans ? 1 : kDeltaGates) * op_.value_heads;
    const L time = softplus(L::all(gates[head_] + op_.time_bias[head_]));
    (L::all(0) - L::all(op_.log_rate[head_]).exp() * time).exp().store(value + values_, 1);
    if constexpr (kScans) {
      time.store(value + values_ + 1, 1);
    } else {
      const float* own_query = qkv(update.row) + key_offset();
      to_length(own_query, 1 / __builtin_sqrtf(keys_), query);
      to_length(own_query + op_.key_heads * keys_, 1, key);
      gated_by(L::all(1), L::all(gates[op_.value_heads + head_])).store(value + values_ + 1, 1);
    }
    if (update.entry >= 0) std::memcpy(saved, kept, width * sizeof(float));
  }

  // Decays the state, moves what it recalls for the key towards the value, and applies the query.
  // A scan adds the whole value, whatever the state recalls.
  template <bool Reads>
  SPECC_INLINE L advance(int64_t update, int64_t column, const float* from, float* to) const {
    const float *query = input(update), *key = query + keys_, *value = key + keys_;
    if constexpr (kScans) {
      key = op_.keys + update * op_.key_heads * keys_ + key_offset();
      if (Reads) query = qkv(op_.updates[update].row) + key_offset();
    }
    const L decay = L::all(value[values_]), strength = L::all(value[values_ + 1]);
    L change = L::load(value + column);
    if constexpr (!kScans) {
      const L recalled = sum_over_keys([&](int64_t i, const L& sum) {
        return fma(L::load(from + i * kLanes), L::all(key[i]), sum);
      });
      change = change - recalled * decay;
    }
    change = change * strength;
    return sum_over_keys([&](int64_t i, const L& sum) {
      const L state = fma(L::load(from + i * kLanes), decay, L::all(key[i]) * change);
      state.store(to + i * kLanes);
      return Reads ? fma(state, L::all(query[i]), sum) : sum;
    });
  }

  template <class Add>
  SPECC_INLINE L sum_over_keys(const Add& add) const {
    L sums[kChains] = {};
    for (int64_t i = 0, end = keys_; i < end; i += kChains) {
      SPECC_UNROLL for (int c = 0; c < kChains; ++c) sums[c] = add(i + c, sums[c]);
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  void to_length(const float* from, float length, float* to) const {
    const L gain = L::all(length / __builtin_sqrtf(sum_of_squares<L>(from, keys_) + 1e-6f));
    for (int64_t i = 0; i < keys_; i += kLanes) (L::load(from + i) * gain).store(to + i);
  }

  void finish(int64_t row) const {
    float* vector = output(row);
    if constexpr (kScans) {
      const float *value = value_of(row), *gate = op_.output_gate + (vector - op_.output);
      for (int64_t i = 0; i < values_; i += kLanes) {
        const L sum = fma(L::load(value + i), L::all(op_.skip[head_]), L::load(vector + i));
        (sum * L::load(gate + i)).store(vector + i);
      }
    } else {
      norm_in_place<L>(vector, op_.norm_weight, values_, op_.epsilon);
    }
  }

  const Operation& op_;
  const int64_t head_, keys_, values_;
  float *const inputs_, *const stack_;
};

template <class Isa, class Operation>
void run_head(const Operation& op, int64_t head, float* scratch) {
  RecurrentHead<Isa, Operation>(op, head, scratch).run();
}

template <class Isa>
void norm_scanned(const SelectiveScan& op, int64_t row) {
  const int64_t width = op.value_heads * op.value_size, size = width / op.key_heads;
  for (int64_t first = 0; first < width; first += size) {
    norm_in_place<Lanes<Isa>>(op.output + row * width + first, op.norm_weight + first, size,
                              op.epsilon);
  }
}

}  // namespace
}  // namespace specc
