// The second attention kernel. It gathers a row's last tiles along its own path, so that each
// ancestor lies where it will once it is committed. It then merges the row's splits, in order.
// The grid is [rows, kv_heads, bands of a group].
#pragma once

#include "warp_attention.cuh"

namespace specc {

template <int kSize>
struct OwnTilesMemory {
  KvTile<kSize> tile;
  SharedHeads<kSize, kBandQueries> queries;
  int slots[KvTile<kSize>::kEntries];
};

// The queries of one row that share a key-value head.
struct Band {
  size_t first;
  int count;
};

// Goes on from where the shared tiles ended. Returns how many partials each query then has.
template <class Half, int kSize>
__device__ int attend_to_own_tiles(const TreeAttention& call, const Partials<kSize>& partials,
                                   Band band, Progress progress) {
  constexpr int kEntries = KvTile<kSize>::kEntries;
  const Path path(call, progress.sequence, blockIdx.x);
  const Span span = path.span();
  if (progress.next_tile >= ceil_div(span.end, kEntries)) return progress.partials;

  auto& memory = shared_memory<OwnTilesMemory<kSize>>();
  memory.queries.start_loading(band.count, call.head_size, call.output, [&](int query) {
    return call.output + (band.first + query) * call.head_size;
  });
  const int column = warp_index();
  WarpAttention<Half, kSize, 1> warp(0, column < HeadShape<kSize>::kColumns ? band.count : 0,
                                     column);
  int open = progress.partials - 1;
  auto place = [&](int partial) {
    return [&, partial](int query) { return partials.of(band.first + query, column) + partial; };
  };
  for (int position = progress.next_tile * kEntries; position < span.end;) {
    // The open split goes on. Or else it has ended, and all partials so far become one.
    const bool has_ended = split_start(split_of(position)) == position;
    warp.clear();
    SPECC_NO_UNROLL
    for (int partial = has_ended ? 0 : open; partial <= open; ++partial) warp.merge(place(partial));
    if (has_ended) warp.save(place(0)), warp.clear(), open = 1;

    const int end = min(split_start(split_of(position) + 1), span.end);
    for (; position < end; position += kEntries) {
      const int own = position + threadIdx.x;
      if (threadIdx.x < kEntries) {
        memory.slots[threadIdx.x] = own < span.end ? path.slot_of_position(own) : -1;
      }
      __syncthreads();
      memory.tile.template start_loading<Half>(call, blockIdx.y, [&](int entry) {
        return Place{memory.slots[entry] >= 0, memory.slots[entry], 0};
      });
      end_copy_group();
      wait_for_copies<0>();
      __syncthreads();
      if (warp.is_idle()) continue;
      warp.attend(call, memory.queries, memory.tile, position, [&](int) { return span; });
    }
    warp.save(place(open));
  }
  __syncthreads();
  return open + 1;
}

// A thread merges four numbers of one query.
template <class Half, int kSize>
__device__ void merge_splits(const TreeAttention& call, const Partials<kSize>& partials, Band band,
                             int count) {
  constexpr int kColumnSize = HeadShape<kSize>::kColumnSize;
  for (int i = 4 * threadIdx.x; i < band.count * call.head_size; i += 4 * kAttentionThreads) {
    const size_t query = band.first + i / call.head_size;
    const int first = i % call.head_size;
    const auto* parts = partials.of(query, first / kColumnSize);
    float4 sum{};
    float peak = kNoScore, total = 0;
    SPECC_UNROLL_BY_4
    for (int n = 0; n < count; ++n) {
      const auto own =
          *reinterpret_cast<const float4*>(parts[n].weighted_values + first % kColumnSize);
      const Merge merge(peak, parts[n].peak);
      sum = {merge(sum.x, own.x), merge(sum.y, own.y), merge(sum.z, own.z), merge(sum.w, own.w)};
      peak = merge.peak, total = merge(total, parts[n].total_weight);
    }
    if (call.sinks)
      total += power_of_two(Half::widen(call.sinks[query % call.heads]) * kLog2E - peak);
    const float share = total > 0 ? __fdividef(1, total) : 0;
    *reinterpret_cast<uint2*>(call.output + query * call.head_size + first) = {
        Half::pack(sum.x * share, sum.y * share), Half::pack(sum.z * share, sum.w * share)};
  }
}

template <class Half, int kSize>
__global__ void __launch_bounds__(kAttentionThreads, 1)
    finish_attention(TreeAttention call, Partials<kSize> partials) {
  const int group = call.heads / call.kv_heads, skipped = blockIdx.z * kBandQueries;
  const Band band{static_cast<size_t>(blockIdx.x) * call.heads + blockIdx.y * group + skipped,
                  min(group - skipped, kBandQueries)};
  const bool live = is_slot(call, call.slots[blockIdx.x]);
  take_turn();
  if (!live) return;
  // If row_starts is wrong, nothing has written the progress.
  Progress progress = partials.progress[band.first];
  progress.sequence = clamp(progress.sequence, 0, call.sequences - 1);
  progress.next_tile = max(progress.next_tile, 0);
  progress.partials = clamp(progress.partials, 1, partials.room);
  merge_splits<Half>(call, partials, band,
                     attend_to_own_tiles<Half>(call, partials, band, progress));
}

}  // namespace specc
