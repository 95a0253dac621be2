// Queries, keys and values in shared memory.
#pragma once

#include "positions.cuh"

namespace specc {

// A head's chunks are swizzled, so that those of eight heads lie in different banks.
template <int kSize, int kHeads>
class SharedHeads {
 public:
  static constexpr int kChunks = kSize / kChunk;

  __device__ uint4* at(int head, int chunk) { return &chunks_[head][chunk ^ head % 8]; }

  // Loads the first `count` heads. Each is `size` numbers at `source(head)`, or zeros for null.
  template <class Source>
  __device__ void start_loading(int count, int size, const void* anywhere, Source source) {
    SPECC_UNROLL_BY_4
    for (int i = threadIdx.x; i < count * kChunks; i += kAttentionThreads) {
      const int head = i / kChunks, chunk = i % kChunks;
      const void* from = chunk * kChunk < size ? source(head) : nullptr;
      start_copy(
          at(head, chunk),
          from ? static_cast<const uint4*>(from) + chunk : static_cast<const uint4*>(anywhere),
          from);
    }
  }

 private:
  uint4 chunks_[kHeads][kChunks];
};

// Where a tile's entry lies: `later` entries after a slot, in the same page.
struct Place {
  bool exists;
  int slot, later;
};

template <int kSize>
struct KvTile {
  static constexpr int kEntries = HeadShape<kSize>::kTileEntries, kChunks = kSize / kChunk;
  SharedHeads<kSize, kEntries> parts[2];

  // A missing entry becomes zeros: its memory may hold NaN, which no mask would remove.
  template <class Half, class PlaceOf>
  __device__ void start_loading(const TreeAttention& call, int kv_head, PlaceOf place_of) {
    if (call.int8_cache) return load_integers<Half>(call, kv_head, place_of);
    SPECC_NO_UNROLL
    for (int part = kKeys; part <= kValues; ++part) {
      parts[part].start_loading(kEntries, call.head_size, call.kv_pages, [&](int entry) {
        const Place place = place_of(entry);
        const char* start = CacheColumn{call, kv_head, part}.entry(max(place.slot, 0));
        return place.exists ? start + place.later * 2 * call.head_size : nullptr;
      });
    }
  }

 private:
  template <class Half, class PlaceOf>
  __device__ void load_integers(const TreeAttention& call, int kv_head, PlaceOf place_of) {
    SPECC_NO_UNROLL
    for (int i = threadIdx.x; i < kEntries * kChunks; i += kAttentionThreads) {
      const int entry = i / kChunks, chunk = i % kChunks;
      const Place place = place_of(entry);
      const int slot =
          place.exists && chunk * kChunk < call.head_size ? place.slot + place.later : -1;
      SPECC_UNROLL
      for (int part = kKeys; part <= kValues; ++part) {
        const CacheColumn cache{call, kv_head, part};
        const uint2 bytes = slot < 0 ? uint2{} : reinterpret_cast<uint2*>(cache.entry(slot))[chunk];
        const float scale = slot < 0 ? 0 : cache.scale(slot);
        Floats<Half> values;
        SPECC_UNROLL
        for (int n = 0; n < kChunk; ++n) {
          values.at[n] = static_cast<int8_t>((n < 4 ? bytes.x : bytes.y) >> n % 4 * 8) * scale;
        }
        *parts[part].at(entry, chunk) = values.packed();
      }
    }
  }
};

}  // namespace specc
