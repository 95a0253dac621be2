// Keys are cut into tiles and splits by their position in the text. So a key is summed in the same
// place whether it is committed, in a prompt's chunk or in a tree, and whatever the batch.
#pragma once

#include "cache.cuh"

namespace specc {

constexpr int kAttentionWarps = 4, kAttentionThreads = kAttentionWarps * kWarp;

// A head is padded with zeros to kSize. Beyond 128, several warps each sum a column of its values.
template <int kSize>
struct HeadShape {
  static constexpr int kColumns = ceil_div(kSize, 128), kColumnSize = kSize / kColumns;
  static constexpr int kTileEntries = kSize > 256 ? kPageSize / 2 : kPageSize;
  static constexpr int kStages = kSize > 128 ? 2 : 3;
};

// Splits have 256 positions at first. From 8,192 on, they double whenever the position does.
constexpr int kShortestSplit = 256, kSplitsPerDoubling = 16;

__host__ __device__ inline int split_of(int position) {
  int doublings = 0, units = position / kShortestSplit;
  for (; units >= 2 * kSplitsPerDoubling; units /= 2) ++doublings;
  return doublings * kSplitsPerDoubling + units;
}

__device__ inline int split_start(int split) {
  const int doublings = max(split / kSplitsPerDoubling - 1, 0);
  return ((split - doublings * kSplitsPerDoubling) << doublings) * kShortestSplit;
}

// The positions that a row sees.
struct Span {
  int oldest, end;
};

// One row's path: the sequence's prefix, and then the tail's entries that its mask names.
class Path {
 public:
  __device__ Path(const TreeAttention& call, int sequence, int row)
      : call_(call),
        pages_(call.page_table + static_cast<size_t>(sequence) * call.table_width),
        mask_(call.tree_mask +
              static_cast<size_t>(mask_row(call, sequence, row)) * call.mask_words),
        prefix_len_(clamp(call.prefix_lens[sequence], 0, capacity())),
        lookahead_(call.lookahead ? clamp(call.lookahead[row], 0, capacity()) : 0) {}

  __device__ Span span() const {
    int end = prefix_len_;
    for (int word = 0; word < call_.mask_words; ++word) end += __popc(mask_[word]);
    end = min(end, capacity());
    return {call_.window ? max(end - call_.window, 0) : 0, min(end + lookahead_, capacity())};
  }

  // Up to the returned position, the n-th entry of the cache holds the n-th token of the path.
  __device__ int straight_end() const {
    int word = 0;
    while (word + 1 < call_.mask_words && mask_[word] == ~0u) ++word;
    return prefix_len_ + lookahead_ + 32 * word + (~mask_[word] ? __ffs(~mask_[word]) - 1 : 32);
  }

  // Returns -1 if there is no such entry.
  __device__ int slot_of_entry(int entry) const {
    const int page = entry < capacity() ? pages_[entry / kPageSize] : -1;
    return page >= 0 && page < call_.pages ? page * kPageSize + entry % kPageSize : -1;
  }

  __device__ int slot_of_position(int position) const {
    int earlier = position - prefix_len_;
    if (earlier < 0 || lookahead_) return slot_of_entry(position);
    for (int word = 0; word < call_.mask_words; ++word) {
      uint32_t bits = mask_[word];
      if (__popc(bits) > earlier) {
        for (; earlier > 0; --earlier) bits &= bits - 1;
        return slot_of_entry(prefix_len_ + 32 * word + __ffs(bits) - 1);
      }
      earlier -= __popc(bits);
    }
    return -1;
  }

 private:
  static __device__ int mask_row(const TreeAttention& call, int sequence, int row) {
    return call.bidirectional ? clamp(call.row_starts[sequence + 1], 1, call.rows) - 1 : row;
  }

  __device__ int capacity() const { return call_.table_width * kPageSize; }

  const TreeAttention& call_;
  const int32_t* pages_;
  const uint32_t* mask_;
  const int prefix_len_, lookahead_;
};

}  // namespace specc
