#include "launch.h"

#include <algorithm>
#include <numeric>

#include "require.h"
#include "thread_pool.h"

namespace specc {
namespace {

// Valid until the calling thread asks again. Operations do not share theirs, since a line is slow
// to write once another core has read it.
template <class Operation>
void* scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes)
    lines = std::vector<Line>(bytes / sizeof(Line) * 3 / 2 + 1);
  return lines.data();
}

// The matrix that this thread multiplied after this one the last time. A wrong guess is harmless.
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

// Groups one sequence's live queries for KV head 0, in tasks of about equal size.
std::vector<AttentionTask> group_queries(const Attention& op, const Sequences& sequences,
                                         int64_t sequence, int min_groups) {
  const int32_t first = sequences.row_starts[sequence], end = sequences.row_starts[sequence + 1];
  const int64_t prefix = sequences.prefix_lens[sequence], sharing = op.heads / op.kv_heads;
  const int32_t* pages = sequences.page_table + sequence * sequences.table_width;
  require(first >= 0 && first <= end && end <= op.rows, "row_starts must rise from 0 to at most ",
          op.rows);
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

}  // namespace

void launch_linear(const WeightKernels& kernels, const Linear& op, int threads) {
  if (op.rows == 0) return;
  const int64_t groups = op.weights.blocks / kBlocksPerGroup;
  void* prepared = scratch<Linear>(op.rows * groups * kernels.prepared_group_bytes);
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

void launch_attention(const CacheKernels& kernels, const Attention& op, const Sequences& sequences,
                      int threads) {
  check_slots(op, sequences.cache_pages * op.page_size);
  require(sequences.row_starts[0] == 0, "row_starts must begin with 0");
  // A few heads are cut into as many tasks as the threads can share evenly. A single row's are
  // limited by reading the cache, which each task would do again.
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
  parallel_for(threads, op.kv_heads, [&](int64_t head, int) { kernels.update(op, head); });
  const int64_t count = groups.size();
  parallel_for(threads, op.kv_heads * count, [&](int64_t index, int thread) {
    AttentionTask task = groups[index % count];
    task.kv_head = index / count;
    for (int q = 0; q < task.count; ++q)
      task.queries[q].head += task.kv_head * op.heads / op.kv_heads;
    kernels.attend(op, task, memory + thread * floats);
  });
}

}  // namespace specc
