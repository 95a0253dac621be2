// The first attention kernel, for the tiles that are the same on the paths of all of a block's
// rows. A block takes some queries of one sequence that share a key-value head, and some of its
// splits. The grid is [query blocks, kv_heads, parts].
#pragma once

#include <climits>

#include "warp_attention.cuh"

namespace specc {

// A block's queries. They are numbered by row, and then by head within the group.
struct Queries {
  int sequence, first, count;
};

// Finds this block's queries. The grid is sized without row_starts, so a block may get none.
template <int kQueries>
__device__ Queries find_queries(const TreeAttention& call) {
  const int group = call.heads / call.kv_heads;
  int skipped = blockIdx.x * kQueries;
  for (int sequence = 0; sequence < call.sequences; ++sequence) {
    const int start = clamp(call.row_starts[sequence], 0, call.rows);
    const int count = (clamp(call.row_starts[sequence + 1], start, call.rows) - start) * group;
    if (skipped < count) return {sequence, start * group + skipped, min(count - skipped, kQueries)};
    skipped -= ceil_div(count, kQueries) * kQueries;
  }
  return {};
}

// Gives each split of some tiles a partial. If there is too little room, the first splits share
// one.
template <int kEntries>
struct Splits {
  int first_tile, end_tile, first, partials, merged;

  __device__ Splits(int first_tile, int end_tile, int room)
      : first_tile(first_tile), end_tile(end_tile), first(split_of(first_tile * kEntries)) {
    const int count = split_of(max(end_tile - 1, first_tile) * kEntries) + 1 - first;
    partials = min(count, room), merged = count - partials;
  }

  __device__ int partial_of(int split) const { return max(split - first - merged, 0); }
  __device__ int first_of(int partial) const { return partial ? first + merged + partial : first; }
  __device__ int tile_at(int split) const {
    return clamp(split_start(split) / kEntries, first_tile, end_tile);
  }
};

template <int kSize, int kBands>
struct SharedTilesMemory {
  static constexpr int kQueries =
      kAttentionWarps / HeadShape<kSize>::kColumns * kBands * kBandQueries;
  KvTile<kSize> stages[HeadShape<kSize>::kStages];
  SharedHeads<kSize, kQueries> queries;
  Span spans[kAttentionThreads];
  int indices[kAttentionThreads];  // Each query's number among those of the whole call.
  int per_warp[3][kAttentionWarps];
  Splits<HeadShape<kSize>::kTileEntries> splits;  // They lie here to spare registers.
};

template <class Half, int kSize, int kBands>
__global__ void __launch_bounds__(kAttentionThreads, 1)
    attend_to_shared_tiles(TreeAttention call, Partials<kSize> partials) {
  using Shape = HeadShape<kSize>;
  using Memory = SharedTilesMemory<kSize, kBands>;
  using Warp = WarpAttention<Half, kSize, kBands>;
  constexpr int kEntries = Shape::kTileEntries, kStages = Shape::kStages;
  auto& memory = shared_memory<Memory>();
  const Queries queries = find_queries<Memory::kQueries>(call);
  if (queries.count == 0) return take_turn();

  const int group = call.heads / call.kv_heads, kv_head = blockIdx.y;
  const int own = queries.first + min(static_cast<int>(threadIdx.x), queries.count - 1);
  const Path path(call, queries.sequence, own / group);
  const Span span = path.span();
  const int straight_end = path.straight_end();
  const int index = own / group * call.heads + kv_head * group + own % group;
  memory.spans[threadIdx.x] = span, memory.indices[threadIdx.x] = index;
  const int oldest = reduce_block(span.oldest, memory.per_warp[0], Smaller{});
  const int end = reduce_block(span.end, memory.per_warp[1], Larger{});
  const int fork =
      reduce_block(straight_end < span.end ? straight_end : INT_MAX, memory.per_warp[2], Smaller{});
  const int shared_tiles = min(ceil_div(end, kEntries), fork / kEntries);
  if (threadIdx.x == 0) {
    memory.splits = {min(oldest / kEntries, shared_tiles), shared_tiles, partials.room};
  }
  __syncthreads();
  const Splits<kEntries>& splits = memory.splits;
  take_turn();
  if (blockIdx.z == 0 && static_cast<int>(threadIdx.x) < queries.count) {
    partials.progress[index] = {queries.sequence, shared_tiles, splits.partials};
  }
  const int first_split = splits.first_of(splits.partials * blockIdx.z / gridDim.z);
  const int end_split = splits.first_of(splits.partials * (blockIdx.z + 1) / gridDim.z);
  if (first_split == end_split) return;

  const int end_tile = splits.tile_at(end_split);
  auto start_loading = [&](int tile) {
    if (tile < end_tile) {
      const int first = tile * kEntries, slot = path.slot_of_entry(first);
      memory.stages[tile % kStages].template start_loading<Half>(call, kv_head, [&](int entry) {
        return Place{slot >= 0 && first + entry < end, slot, entry};
      });
    }
    end_copy_group();
  };
  memory.queries.start_loading(queries.count, call.head_size, call.output, [&](int query) {
    return call.output + static_cast<size_t>(memory.indices[query]) * call.head_size;
  });
  int tile = splits.tile_at(first_split);
  SPECC_NO_UNROLL
  for (int ahead = 0; ahead < kStages - 1; ++ahead) start_loading(tile + ahead);

  const int column = warp_index() % Shape::kColumns;
  Warp warp(warp_index() / Shape::kColumns * Warp::kQueries, queries.count, column);
  for (int split = first_split; split < end_split; ++split) {
    warp.clear();
    for (const int next_split = splits.tile_at(split + 1); tile < next_split; ++tile) {
      wait_for_copies<kStages - 2>();
      __syncthreads();  // Now this tile has arrived, and every warp has left the one before.
      start_loading(tile + kStages - 1);
      if (warp.is_idle()) continue;
      warp.attend(call, memory.queries, memory.stages[tile % kStages], tile * kEntries,
                  [&](int query) { return memory.spans[query]; });
    }
    const int partial = splits.partial_of(split);
    auto place = [&](int query) { return partials.of(memory.indices[query], column) + partial; };
    if (partial == 0 && split > splits.first) warp.merge(place);
    warp.save(place);
  }
  wait_for_copies<0>();
}

}  // namespace specc
