// A tile of one head's keys and values, in shared memory.
#pragma once

#include "common.cuh"

namespace specc {

// The count is chosen so that a tile takes at most 32 KiB.
template <int kHeadSize>
constexpr int kTileEntries = (kHeadSize > 128 ? 1 : 2) * kPageSize;

// The cache entries that a block's queries may see: a prefix, then a tail up to `end`.
struct Entries {
  const int32_t* pages;
  int prefix_len, end;
};

template <int kHeadSize>
class KvTile {
 public:
  enum Part { kKeys, kValues };

  // A row's chunks are swizzled, so that those of eight rows lie in different banks.
  __device__ uint4* at(int part, int entry, int chunk) {
    return &chunks_[part][entry][chunk ^ entry % 8];
  }

  // Entries past the end become zeros: their memory may hold NaN, which no mask would remove.
  template <int kThreads>
  __device__ void start_loading(const TreeAttention& call, Entries entries, int kv_head, int tile) {
    const int chunk = threadIdx.x % kLanes;
    if (kChunks < kLanes && chunk >= kChunks) return;
    SPECC_UNROLL
    for (int first = 0; first < kTileEntries<kHeadSize>; first += kPageSize) {
      const int start = tile * kTileEntries<kHeadSize> + first;
      const int page = start < entries.end ? entries.pages[start / kPageSize] : -1;
      const bool exists = page >= 0 && page < call.pages;
      const int count = exists ? entries.end - start : 0;
      const uint4* source = head_page<kHeadSize>(call, exists ? page : 0, kv_head);
      SPECC_UNROLL
      for (int step = 0; step < 2 * kPageSize; step += kThreads / kLanes) {
        const int row = step + threadIdx.x / kLanes, entry = row % kPageSize;
        start_copy(at(row / kPageSize, first + entry, chunk), source + row * kChunks + chunk,
                   entry < count);
      }
    }
  }

 private:
  static constexpr int kChunks = kHeadSize / kChunk, kLanes = kHeadLanes<kHeadSize>;
  uint4 chunks_[2][kTileEntries<kHeadSize>][kLanes];
};

}  // namespace specc
