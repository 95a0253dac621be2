// Tree attention. A block takes some queries of one sequence that share a key-value head, and one
// split of its entries: the grid is [query blocks, kv_heads, splits].
#pragma once

#include "warp_attention.cuh"

namespace specc {

constexpr int kStages = 3;  // They take at most 96 KiB, which just fits on sm_86 and sm_89.

// A block's warps form a grid: each row has its own queries, and each column its part of a tile.
template <int kRows, int kColumns>
struct WarpGrid {
  static constexpr int kWarpRows = kRows, kWarpColumns = kColumns, kWarps = kRows * kColumns;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kQueries = kRows * kWarpQueries;
};

template <int kHeadSize, class Grid>
struct AttendMemory {
  union {
    KvTile<kHeadSize> stages[kStages];
    Partial<kHeadSize> partials[Grid::kWarpColumns][Grid::kWarpRows][kWarpQueries];
  };
  int tail_lens[Grid::kWarps];
};

// A block's queries. They are numbered by row, and then by head within the group.
struct Queries {
  int sequence, first, count;
  int group;

  __device__ int row(int query) const { return (first + query) / group; }
  __device__ size_t index(const TreeAttention& call, int query) const {
    return static_cast<size_t>(row(query)) * call.heads + blockIdx.y * group +
           (first + query) % group;
  }
};

// Finds this block's queries. The grid is sized without row_starts, so a block may get none.
template <int kQueries>
__device__ Queries find_queries(const TreeAttention& call) {
  const int group = call.heads / call.kv_heads;
  int skipped = blockIdx.x * kQueries;
  for (int sequence = 0; sequence < call.sequences; ++sequence) {
    const int start = clamp(call.row_starts[sequence], 0, call.rows);
    const int count = (clamp(call.row_starts[sequence + 1], start, call.rows) - start) * group;
    if (skipped < count) {
      return {sequence, start * group + skipped, min(count - skipped, kQueries), group};
    }
    skipped -= ceil_div(count, kQueries) * kQueries;
  }
  return {};
}

template <int kWarps>
__device__ Entries find_entries(const TreeAttention& call, Queries queries,
                                int (&per_warp)[kWarps]) {
  const int capacity = call.table_width * kPageSize;
  const int prefix_len = clamp(call.prefix_lens[queries.sequence], 0, capacity);
  const int end_word = (queries.row(queries.count - 1) + 1) * call.mask_words;
  int tail_len = 0;
  for (int i = queries.row(0) * call.mask_words + threadIdx.x; i < end_word; i += kWarps * kWarp) {
    if (const uint32_t word = call.tree_mask[i]) {
      tail_len = max(tail_len, i % call.mask_words * 32 + 32 - __clz(word));
    }
  }
  tail_len = reduce_block(tail_len, per_warp, Larger{});
  return {call.page_table + queries.sequence * call.table_width, prefix_len,
          min(prefix_len + tail_len, capacity)};
}

// Returns the oldest entry in a row's window. Its n-th visible tail entry is at prefix_len + n.
__device__ inline int window_start(const TreeAttention& call, const uint32_t* mask,
                                   int prefix_len) {
  int left = call.window;
  for (int word = call.mask_words - 1; word >= 0; --word) {
    uint32_t bits = mask[word];
    if (__popc(bits) >= left) {
      while (__popc(bits) > left) bits &= bits - 1;
      return prefix_len + 32 * word + __ffs(bits) - 1;
    }
    left -= __popc(bits);
  }
  return prefix_len - left;
}

// Merges the warp columns' results, into the output or into this split's place in the workspace.
template <class Half, int kHeadSize, class Grid>
__device__ void store(const TreeAttention& call, Queries queries,
                      const AttendMemory<kHeadSize, Grid>& memory) {
  constexpr int kSlices = kHeadSize / kSliceSize;
  if (Grid::kThreads % kSlices && threadIdx.x >= Grid::kThreads / kSlices * kSlices) return;
  const int slice = threadIdx.x % kSlices;
  for (int query = threadIdx.x / kSlices; query < queries.count;
       query += Grid::kThreads / kSlices) {
    Slice sum;
    SPECC_UNROLL
    for (const auto& column : memory.partials) {
      sum.merge(column[query / kWarpQueries][query % kWarpQueries], slice);
    }
    const size_t index = queries.index(call, query);
    if (gridDim.z > 1) {
      auto* parts = static_cast<Partial<kHeadSize>*>(call.workspace);
      sum.save(parts[index * gridDim.z + blockIdx.z], slice);
    } else if (is_slot(call, call.slots[queries.row(query)])) {
      sum.finish<Half>(call.output + index * kHeadSize, slice);
    }
  }
}

template <class Half, int kHeadSize, class Grid>
__global__ void __launch_bounds__(Grid::kThreads) attend(TreeAttention call) {
  constexpr int kEntries = kTileEntries<kHeadSize>, kWarpEntries = kEntries / Grid::kWarpColumns;
  auto& memory = shared_memory<AttendMemory<kHeadSize, Grid>>();
  allow_next_kernel();
  const Queries queries = find_queries<Grid::kQueries>(call);
  if (queries.count == 0) return wait_for_previous_kernel();
  const Entries entries = find_entries(call, queries, memory.tail_lens);
  const int too_old = call.window ? max(entries.prefix_len - call.window, 0) / kEntries : 0;
  const int tiles = ceil_div(entries.end, kEntries) - too_old;
  const int first_tile = too_old + tiles * blockIdx.z / gridDim.z;
  const int end_tile = too_old + tiles * (blockIdx.z + 1) / gridDim.z;
  wait_for_previous_kernel();

  auto start_loading = [&](int tile) {
    if (tile < end_tile) {
      memory.stages[tile % kStages].template start_loading<Grid::kThreads>(call, entries,
                                                                           blockIdx.y, tile);
    }
    end_copy_group();
  };
  for (int ahead = 0; ahead < kStages - 1; ++ahead) start_loading(first_tile + ahead);

  const int warp_row = threadIdx.x / kWarp / Grid::kWarpColumns;
  const int warp_column = threadIdx.x / kWarp % Grid::kWarpColumns;
  WarpAttention<Half, kHeadSize, kWarpEntries> warp;
  SPECC_UNROLL
  for (int side = 0; side < 2; ++side) {  // Spare lanes repeat the last query.
    const int query = min(warp_row * kWarpQueries + warp.own_query(side), queries.count - 1);
    const uint32_t* mask = call.tree_mask + queries.row(query) * call.mask_words;
    warp.load_query(side, call.output + queries.index(call, query) * kHeadSize, mask,
                    call.window ? window_start(call, mask, entries.prefix_len) : 0);
  }

  for (int tile = first_tile; tile < end_tile; ++tile) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // Now this tile has arrived, and every warp has left the one before.
    start_loading(tile + kStages - 1);
    const int first = tile * kEntries + warp_column * kWarpEntries;
    if (warp_row * kWarpQueries < queries.count && first < entries.end) {
      warp.attend(memory.stages[tile % kStages], first, entries, call.scale);
    }
  }

  __syncthreads();
  warp.save(memory.partials[warp_column][warp_row]);
  __syncthreads();
  store<Half>(call, queries, memory);
}

}  // namespace specc
