// Runs before attention: commits the accepted path, then rotates and stores this call's rows.
#pragma once

#include <type_traits>

#include "cache.cuh"

namespace specc {

// A team of lanes shares one head of one row.
constexpr int kWriteThreads = 512, kTeamLanes = 16, kTeams = kWriteThreads / kTeamLanes;

// Makes many moves at once, with the effect of making them in order. `at` gives this thread's part
// of a slot.
template <class At>
__device__ void move_parts(const TreeAttention& call, bool has_part, At at) {
  const auto* moves = reinterpret_cast<const int2*>(call.moves);
  for (int first = 0; first < call.move_count && moves[first].x >= 0; first += kTeams) {
    const int mine = first + threadIdx.x / kTeamLanes, end = min(first + kTeams, call.move_count);
    auto [source, destination] = mine < end ? moves[mine] : int2{-1, -1};
    bool lands = has_part && is_slot(call, destination);
    if (lands) {
      SPECC_NO_UNROLL
      for (int earlier = mine - 1; earlier >= first; --earlier) {
        if (moves[earlier].y == source) source = moves[earlier].x;
      }
      SPECC_NO_UNROLL
      for (int later = mine + 1; later < end; ++later) lands &= moves[later].y != destination;
      lands &= is_slot(call, source);
    }
    std::remove_pointer_t<decltype(at(0))> moved{};
    if (lands) moved = *at(source);
    __syncthreads();
    if (lands) *at(destination) = moved;
    __syncthreads();
  }
}

__device__ inline void apply_moves(const TreeAttention& call, CacheColumn cache) {
  const int pieces = cache.entry_bytes() / sizeof(uint4);
  for (int first = 0; first < pieces; first += kTeamLanes) {
    const int piece = first + threadIdx.x % kTeamLanes;
    move_parts(call, piece < pieces,
               [&](int slot) { return reinterpret_cast<uint4*>(cache.entry(slot)) + piece; });
  }
  if (call.int8_cache) {
    move_parts(call, threadIdx.x % kTeamLanes == 0, [&](int slot) { return &cache.scale(slot); });
  }
}

// One head of one row of qkv, after RoPE. Element i rotates together with i + rotary_size / 2.
template <class Half>
struct RotatedHead {
  const uint16_t* values;
  const float* cosines;
  int span;

  __device__ RotatedHead(const TreeAttention& call, size_t row, int head) {
    const int heads = call.heads + (call.writes_cache ? 2 * call.kv_heads : 0);
    values = call.qkv + (row * heads + head) * call.head_size;
    cosines = call.rotary + row * call.rotary_size;
    span = head < call.heads + call.kv_heads ? call.rotary_size / 2 : 0;
  }

  __device__ Floats<Half> chunk(int first) const {
    Floats<Half> own(chunk_at(values + first));
    SPECC_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const int index = first + i, angle = index < span ? index : index - span;
      if (index >= 2 * span) continue;
      const float other =
          index < span ? -Half::widen(values[index + span]) : Half::widen(values[angle]);
      own.at[i] = fmaf(own.at[i], cosines[angle], other * cosines[span + angle]);
    }
    return own;
  }
};

__device__ inline int first_of_lane() { return threadIdx.x % kTeamLanes * kChunk; }

// All lanes of a warp must call it. A slot of -1 stores nothing.
template <class Half>
__device__ void store_entry(const RotatedHead<Half>& head, CacheColumn cache, int slot) {
  const int end = slot < 0 ? 0 : cache.call.head_size;
  float peak = 0;
  if (cache.call.int8_cache) {
    for (int first = first_of_lane(); first < end; first += kTeamLanes * kChunk) {
      const Floats<Half> values = head.chunk(first);
      // A NaN must spoil the scale, or rounding would hide it.
      SPECC_UNROLL
      for (const float value : values.at)
        peak = value == value ? max(peak, fabsf(value)) : INFINITY;
    }
    peak = reduce_lanes<kTeamLanes>(peak, Larger{});
    if (first_of_lane() == 0 && slot >= 0) cache.scale(slot) = peak * (1.f / 127);
  }
  for (int first = first_of_lane(); first < end; first += kTeamLanes * kChunk) {
    const Floats<Half> values = head.chunk(first);
    if (!cache.call.int8_cache) {
      *reinterpret_cast<uint4*>(cache.entry(slot) + 2 * first) = values.packed();
      continue;
    }
    const float sharpness = peak > 1e-30f ? __fdividef(127, peak) : 0;
    uint32_t words[2] = {};
    SPECC_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      words[i / 4] |= (__float2int_rn(values.at[i] * sharpness) & 0xFFu) << i % 4 * 8;
    }
    *reinterpret_cast<uint2*>(cache.entry(slot) + first) = {words[0], words[1]};
  }
}

// The first `columns` blocks each take one head's keys or values, so a barrier can put the moves
// before the writes. The others put the rotated queries into `output`, where attention reads and
// replaces them. A padding row gets zeros.
template <class Half>
__global__ void __launch_bounds__(kWriteThreads) write_rows(TreeAttention call, int columns) {
  take_turn();
  const int block = blockIdx.x, team = threadIdx.x / kTeamLanes;
  if (block < columns) {
    const CacheColumn cache{call, block % call.kv_heads, block / call.kv_heads};
    apply_moves(call, cache);
    for (int first = 0; first < call.rows; first += kTeams) {
      const int row = first + team, slot = row < call.rows ? call.slots[row] : -1;
      store_entry(RotatedHead<Half>(call, row, call.heads + block), cache,
                  is_slot(call, slot) ? slot : -1);
    }
    return;
  }
  const int query = (block - columns) * kTeams + team, row = query / call.heads;
  if (row >= call.rows) return;
  const RotatedHead<Half> head(call, row, query % call.heads);
  uint16_t* output = call.output + static_cast<size_t>(query) * call.head_size;
  for (int first = first_of_lane(); first < call.head_size; first += kTeamLanes * kChunk) {
    *reinterpret_cast<uint4*>(output + first) =
        is_slot(call, call.slots[row]) ? head.chunk(first).packed() : uint4{};
  }
}

}  // namespace specc
