#include "launch.h"

#include <algorithm>
#include <numeric>

#include "require.h"
#include "scratch.h"
#include "system.h"
#include "thread_pool.h"
#include "weights_hook.h"

namespace specc {
namespace {

// Predicts the next matrix: the one that followed this one last time. A wrong guess is harmless.
Streams read_after(const Streams& weights) {
  constexpr size_t kSlots = 4093, kAlignment = 4096;
  thread_local std::vector<Streams> successors(kSlots);
  thread_local size_t slot = 0;
  successors[slot] = weights;
  slot = weights.address / kAlignment % kSlots;
  return successors[slot];
}

// The tail entries that one row sees: all of [0, leading), and none from `end` on.
struct Sight {
  int64_t leading = 0, end = 0;
};

Sight sight_of(const Attention& op, int64_t row) {
  Sight sight;
  for (int64_t word = 0; word < op.mask_words; ++word) {
    const uint32_t bits = op.tree_mask[row * op.mask_words + word];
    if (sight.leading == 32 * word) sight.leading += ~bits ? __builtin_ctz(~bits) : 32;
    if (bits) sight.end = 32 * (word + 1) - __builtin_clz(bits);
  }
  return sight;
}

void check_slots(const Attention& op, int64_t slots) {
  for (int64_t row = 0; row < op.rows; ++row) {
    require(op.slots[row] >= -1 && op.slots[row] < slots, "slot ", op.slots[row],
            " is outside the cache of ", slots, " slots");
  }
  for (int64_t i = 0; i < 2 * op.move_count; ++i) {
    require(op.moves[i] >= 0 && op.moves[i] < slots, "moves names slot ", op.moves[i],
            ", outside the cache of ", slots, " slots");
  }
}

void check_pages(const Sequences& sequences, const int32_t* pages, int64_t needed) {
  require(needed <= sequences.table_width, "a sequence needs ", needed,
          " pages, but page_table has room for ", sequences.table_width);
  for (int64_t i = 0; i < needed; ++i) {
    require(pages[i] >= 0 && pages[i] < sequences.cache_pages, "page ", pages[i],
            " is outside the cache of ", sequences.cache_pages, " pages");
  }
}

std::pair<int32_t, int32_t> rows_of(const Attention& op, const Sequences& sequences,
                                    int64_t sequence) {
  const int32_t first = sequences.row_starts[sequence], end = sequences.row_starts[sequence + 1];
  require(first >= 0 && first <= end && end <= op.rows, "row_starts must rise from 0 to at most ",
          op.rows);
  return {first, end};
}

// Groups one sequence's live queries for KV head 0, in tasks of about equal size.
std::vector<AttentionTask> group_queries(const Attention& op, const Sequences& sequences,
                                         int64_t sequence, int min_groups) {
  const auto [first, end] = rows_of(op, sequences, sequence);
  const int64_t prefix = sequences.prefix_lens[sequence], sharing = op.heads / op.kv_heads;
  const int32_t* pages = sequences.page_table + sequence * sequences.table_width;
  require(prefix >= 0, "prefix_lens holds ", prefix);

  const int64_t queries = (end - first) * sharing;
  const int64_t groups =
      std::max<int64_t>(min_groups, (queries + kQueriesPerTask - 1) / kQueriesPerTask);
  const int64_t group_size = (queries + groups - 1) / groups;
  std::vector<AttentionTask> tasks;
  int64_t extent = 0;
  for (int32_t row = first; row < end; ++row) {
    if (op.slots[row] < 0) continue;
    const Sight sight = sight_of(op, row);
    require(sight.end > 0, "row ", row, " has an empty tree_mask; a row sees at least itself");
    extent = std::max(extent, prefix + sight.end);
    for (int32_t head = 0; head < sharing; ++head) {
      if (tasks.empty() || tasks.back().count == group_size) {
        tasks.push_back({pages, 0, prefix, prefix + sight.leading, 0, 0, {}});
      }
      AttentionTask& task = tasks.back();
      task.shared = std::min(task.shared, prefix + sight.leading);
      task.extent = std::max(task.extent, prefix + sight.end);
      task.queries[task.count++] = {row, head};
    }
  }
  check_pages(sequences, pages, (extent + op.page_size - 1) / op.page_size);
  return tasks;
}

// Returns how many states must lie in scratch memory: the zeros, and the stack's levels.
int64_t check_updates(const Recurrence& op) {
  std::vector<bool> has_update(op.rows);
  int32_t lowest = kZeroState;
  for (int64_t i = 0; i < op.update_count; ++i) {
    const StateUpdate& update = op.updates[i];
    require(update.row >= -1 && update.row < op.rows, "an update names row ", update.row, " of ",
            op.rows);
    require(update.entry >= (update.row < 0 ? 0 : -1) && update.entry < op.tail_entries,
            "an update names entry ", update.entry, " of a tail of ", op.tail_entries);
    require(update.source >= lowest && update.destination >= lowest - 1 &&
                update.destination != kZeroState &&
                std::max(update.source, update.destination) < op.state_count,
            "an update cannot go from state ", update.source, " to ", update.destination, " of ",
            op.state_count);
    lowest = std::min(lowest, update.destination);
    if (update.row >= 0) has_update[update.row] = true;
  }
  require(std::count(has_update.begin(), has_update.end(), false) == 0, "a row has no update");
  return kZeroState - lowest + 1;
}

constexpr int kRowsWorthSharing = 16;  // Fewer norms take less time than waking the threads.

int64_t head_scratch(const DeltaRule& op) {
  return check_updates(op) * op.key_size * kLanes +
         op.update_count * delta_input_stride(op.key_size, op.value_size);
}

template <class Operation>
void launch_recurrence(void (*kernel)(const Operation&, int64_t, float*), const Operation& op,
                       int64_t tasks, int64_t floats, int threads) {
  auto* memory = static_cast<float*>(scratch<Operation>(threads * floats * sizeof(float)));
  parallel_for(threads, tasks,
               [&](int64_t task, int thread) { kernel(op, task, memory + thread * floats); });
}

size_t prepared_row_bytes(const WeightKernels& format, const PackedMatrix& weights) {
  return (weights.blocks + format.group_blocks - 1) / format.group_blocks * format.group_bytes;
}

void* room_for_inputs(const WeightKernels& format, const PackedMatrix& weights, int64_t rows) {
  return scratch<Linear>(rows * prepared_row_bytes(format, weights) +
                         kAmxRows * format.group_bytes);
}

}  // namespace

void launch_together(const WeightKernels& format, const std::vector<Linear>& ops, int64_t rows,
                     int threads) {
  const size_t row_bytes = prepared_row_bytes(format, ops[0].weights);
  std::vector<char*> prepared{static_cast<char*>(room_for_inputs(format, ops[0].weights, rows))};
  for (const Linear& op : ops) {
    prepared.push_back(prepared.back() + op.rows * row_bytes);
    require(!weights_hook || weights_hook(op.weights.values), "the weights could not be read");
  }
  parallel_for(threads, ops.size(), [&](int64_t i, int) {
    for (int64_t row = 0; row < ops[i].rows; ++row) format.prepare(ops[i], row, prepared[i]);
  });
  const int64_t tasks = ops[0].weights.panels / kPanelsPerTask;
  parallel_for(threads, ops.size() * tasks, [&](int64_t task, int) {
    format.multiply(ops[task / tasks], prepared[task / tasks], task % tasks);
  });
}

void launch_linear(const WeightKernels& kernels, Linear op, int threads) {
  if (op.rows == 0) return;
  // A large model's weights never last until the next pass, and would only push a drafter's out.
  constexpr size_t kLargeBytes = 2 << 20;
  static const bool streams_faster = processor_features().streams_faster;
  op.weights.bypasses_cache =
      streams_faster && op.weights.panels * op.weights.blocks * kernels.block_bytes >= kLargeBytes;
  void* prepared = room_for_inputs(kernels, op.weights, op.rows);
  // Neighbouring rows share cache lines in `prepared`, so a few are faster on one thread.
  parallel_for(op.rows < 4 ? 1 : threads, op.rows,
               [&](int64_t row, int) { kernels.prepare(op, row, prepared); });
  const int64_t tasks = op.weights.panels / kPanelsPerTask;
  const Streams weights{reinterpret_cast<uintptr_t>(op.weights.values), kPanelsPerTask,
                        tasks * op.weights.blocks * kernels.block_bytes};
  parallel_for(
      threads, tasks, [&](int64_t task, int) { kernels.multiply(op, prepared, task); },
      read_after(weights));
}

std::vector<int32_t> last_rows_masks(const Attention& op, const Sequences& sequences) {
  std::vector<int32_t> masks(op.rows * op.mask_words);
  for (int64_t sequence = 0; sequence < sequences.count; ++sequence) {
    const auto [first, end] = rows_of(op, sequences, sequence);
    for (int32_t row = first; row < end; ++row) {
      std::copy_n(op.tree_mask + (end - 1) * op.mask_words, op.mask_words,
                  &masks[row * op.mask_words]);
    }
  }
  return masks;
}

std::vector<int32_t> masks_with_lookahead(const Attention& op) {
  std::vector<int32_t> masks(op.tree_mask, op.tree_mask + op.rows * op.mask_words);
  for (int64_t row = 0; row < op.rows; ++row) {
    if (!op.lookahead[row]) continue;
    const int64_t first = sight_of(op, row).end, end = first + op.lookahead[row];
    require(first < end && end <= 32 * op.mask_words, "row ", row, " looks ahead by ",
            op.lookahead[row], ", past its tree_mask");
    for (int64_t i = first; i < end; ++i) masks[row * op.mask_words + i / 32] |= 1u << i % 32;
  }
  return masks;
}

void launch_attention(const CacheKernels& kernels, const Attention& op, const Sequences& sequences,
                      int threads) {
  check_slots(op, sequences.cache_pages * op.page_size);
  require(sequences.row_starts[0] == 0, "row_starts must begin with 0");
  // With few KV heads, each is cut into enough tasks for the threads to share evenly. A single row
  // is cut less, since it is bound by reading the cache, which each task would do again.
  const int min_groups = op.rows > 1 && op.kv_heads < 2 * threads
                             ? threads / std::gcd<int>(threads, op.kv_heads)
                             : (threads + op.kv_heads - 1) / op.kv_heads;
  std::vector<AttentionTask> groups;
  int64_t floats = 0;
  for (int64_t sequence = 0; sequence < sequences.count; ++sequence) {
    for (const AttentionTask& group : group_queries(op, sequences, sequence, min_groups)) {
      groups.push_back(group);
      floats = std::max(floats, group.count * (2 * op.head_size + score_stride(group.extent)));
    }
  }
  auto* memory = static_cast<float*>(scratch<Attention>(threads * floats * sizeof(float)));

  const int64_t width = op.heads * op.head_size, end = sequences.row_starts[sequences.count];
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.slots[row] < 0 || row >= end) std::fill_n(op.output + row * width, width, 0.f);
  }
  if (!op.shared) {
    parallel_for(threads, op.kv_heads, [&](int64_t head, int) { kernels.update(op, head); });
  }
  const int64_t count = groups.size();
  parallel_for(threads, op.kv_heads * count, [&](int64_t index, int thread) {
    AttentionTask task = groups[index % count];
    task.kv_head = index / count;
    for (int q = 0; q < task.count; ++q)
      task.queries[q].head += task.kv_head * op.heads / op.kv_heads;
    kernels.attend(op, task, memory + thread * floats);
  });
}

void launch_convolution(const Kernels& kernels, const CausalConv& op, int threads) {
  const int64_t tasks = (op.channels + kChannelsPerTask - 1) / kChannelsPerTask;
  const int64_t floats = check_updates(op) * op.taps * kChannelsPerTask;
  launch_recurrence(kernels.convolve, op, tasks, floats, threads);
}

void launch_delta_rule(const Kernels& kernels, const DeltaRule& op, int threads) {
  launch_recurrence(kernels.delta_rule, op, op.value_heads, head_scratch(op), threads);
}

void launch_scan(const Kernels& kernels, SelectiveScan op, int threads) {
  const int64_t floats = head_scratch(op), width = op.key_heads * op.key_size;
  auto* keys = static_cast<float*>(scratch<StateUpdate>(op.update_count * width * sizeof(float)));
  op.keys = keys;
  for (int64_t i = 0; i < op.update_count; ++i, keys += width) {
    const auto [row, entry, source, destination] = op.updates[i];
    const int64_t row_width = 2 * width + op.value_heads * op.value_size;
    std::copy_n(row < 0 ? tail_entry(op, entry) : op.qkv + row * row_width + width, width, keys);
    if (row >= 0 && entry >= 0) std::copy_n(keys, width, tail_entry(op, entry));
  }
  launch_recurrence(kernels.scan, op, op.value_heads, floats, threads);
  parallel_for(op.rows < kRowsWorthSharing ? 1 : threads, op.rows,
               [&](int64_t row, int) { kernels.norm_scanned(op, row); });
}

}  // namespace specc
