// Runs before attention: commits the accepted path, then rotates and stores this call's rows.
#pragma once

#include "common.cuh"

namespace specc {

constexpr int kWriteThreads = 512;

// One head's keys, or its values, by slot.
template <int kHeadSize>
struct CacheColumn {
  const TreeAttention& call;
  int kv_head;
  bool values;

  __device__ uint4* operator[](int slot) const {
    const int row = (values ? kPageSize : 0) + slot % kPageSize;
    return head_page<kHeadSize>(call, slot / kPageSize, kv_head) + row * (kHeadSize / kChunk);
  }
};

// Makes many moves at once, with the effect of making them in order.
template <int kHeadSize>
__device__ void apply_moves(const TreeAttention& call, CacheColumn<kHeadSize> cache) {
  constexpr int kLanes = kHeadLanes<kHeadSize>, kAtOnce = kWriteThreads / kLanes;
  const auto* moves = reinterpret_cast<const int2*>(call.moves);
  const int chunk = threadIdx.x % kLanes;

  for (int first = 0; first < call.move_count && moves[first].x >= 0; first += kAtOnce) {
    const int mine = first + threadIdx.x / kLanes, end = min(first + kAtOnce, call.move_count);
    auto [source, destination] = mine < end ? moves[mine] : int2{-1, -1};
    bool lands = chunk < kHeadSize / kChunk && is_slot(call, destination);
    if (lands) {
      for (int earlier = mine - 1; earlier >= first; --earlier) {
        if (moves[earlier].y == source) source = moves[earlier].x;
      }
      for (int later = mine + 1; later < end; ++later) lands &= moves[later].y != destination;
      lands &= is_slot(call, source);
    }
    const uint4 moved = lands ? cache[source][chunk] : uint4{};
    __syncthreads();
    if (lands) cache[destination][chunk] = moved;
    __syncthreads();
  }
}

// Applies RoPE to one chunk of a head. Element i rotates together with i + rotary_size / 2.
template <class Half>
__device__ uint4 rotate(const uint4* head, int chunk, const float* rotary, int rotary_size) {
  const int span = rotary_size / 2 / kChunk;
  if (chunk >= 2 * span) return head[chunk];
  const bool first_half = chunk < span;
  const uint4 own = head[chunk], partner = head[first_half ? chunk + span : chunk - span];
  const auto* cosines = reinterpret_cast<const float2*>(rotary + chunk % span * kChunk);
  const float2* sines = cosines + rotary_size / 4;
  const float sign = first_half ? -1.f : 1.f;

  auto turn = [&](uint32_t a, uint32_t b, int pair) {
    const float2 cosine = cosines[pair], sine = sines[pair];
    return Half::pack(Half::widen(a) * cosine.x + Half::widen(b) * sign * sine.x,
                      Half::widen(a >> 16) * cosine.y + Half::widen(b >> 16) * sign * sine.y);
  };
  return {turn(own.x, partner.x, 0), turn(own.y, partner.y, 1), turn(own.z, partner.z, 2),
          turn(own.w, partner.w, 3)};
}

// Each block takes one head of qkv, so a barrier can put the moves before the writes. The rotated
// queries go to `output`, where attention reads and replaces them. A padding row gets zeros.
template <class Half, int kHeadSize>
__global__ void __launch_bounds__(kWriteThreads) write_rows(TreeAttention call) {
  constexpr int kChunks = kHeadSize / kChunk, kLanes = kHeadLanes<kHeadSize>;
  allow_next_kernel();
  const int head = blockIdx.x, chunk = threadIdx.x % kLanes;
  const bool is_query = head < call.heads, is_value = head >= call.heads + call.kv_heads;
  const CacheColumn<kHeadSize> cache{call, (head - call.heads) % call.kv_heads, is_value};
  if (!is_query) apply_moves(call, cache);
  if (chunk >= kChunks) return;

  for (int row = threadIdx.x / kLanes; row < call.rows; row += kWriteThreads / kLanes) {
    const size_t index = row;
    const auto* source = reinterpret_cast<const uint4*>(call.qkv);
    const int slot = call.slots[row];
    const uint4 rotated =
        rotate<Half>(source + (index * gridDim.x + head) * kChunks, chunk,
                     call.rotary + index * call.rotary_size, is_value ? 0 : call.rotary_size);
    if (is_query) {
      uint4* query = reinterpret_cast<uint4*>(call.output) + (index * call.heads + head) * kChunks;
      query[chunk] = is_slot(call, slot) ? rotated : uint4{};
    } else if (is_slot(call, slot)) {
      cache[slot][chunk] = rotated;
    }
  }
}

}  // namespace specc
