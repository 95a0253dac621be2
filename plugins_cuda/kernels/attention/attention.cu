// Chooses the grids of an attention call, and launches its three kernels.
#include <algorithm>

#include "own_tiles.cuh"
#include "shared_tiles.cuh"
#include "write_rows.cuh"

namespace specc {
namespace {

constexpr size_t kSpareBytes = 32 << 20;  // With this, a small call has a partial for each split.
constexpr int kLeastPartials = 2, kBlocksPerMultiprocessor = 3;

template <class Use>
auto with_padded_size(int head_size, Use use) {
  if (head_size <= 64) return use(std::integral_constant<int, 64>{});
  if (head_size <= 128) return use(std::integral_constant<int, 128>{});
  if (head_size <= 256) return use(std::integral_constant<int, 256>{});
  return use(std::integral_constant<int, kMaxHeadSize>{});
}

int most_splits(const TreeAttention& call) {
  return split_of(call.table_width * kPageSize - 1) + 1;
}

template <int kSize>
Partials<kSize> partials_in(Workspace& space, const TreeAttention& call) {
  using Own = typename Partials<kSize>::Own;
  const size_t queries = static_cast<size_t>(std::max(call.rows, 1)) * call.heads;
  const size_t columns = queries * HeadShape<kSize>::kColumns;
  const size_t spare = std::min(kSpareBytes / sizeof(Own), columns * most_splits(call));
  return {space.take<Progress>(queries), space.take<Own>(kLeastPartials * columns + spare),
          kLeastPartials + static_cast<int>(spare / columns)};
}

template <class Half, int kSize, int kBands>
const char* attend(const TreeAttention& call, void* stream) {
  using Memory = SharedTilesMemory<kSize, kBands>;
  static_assert(sizeof(Memory) <= 99 << 10, "sm_86 has no more");
  const int group = call.heads / call.kv_heads,
            blocks = ceil_div(call.rows * group, Memory::kQueries);
  Workspace space(call.workspace);
  Partials<kSize> partials = partials_in<kSize>(space, call);
  // If the queries alone fill the GPU, each block merges its splits itself.
  const int wanted = kBlocksPerMultiprocessor * multiprocessors() /
                     (std::max(blocks, call.sequences) * call.kv_heads);
  const int parts = std::clamp(wanted, 1, std::min(partials.room, most_splits(call)));
  if (parts == 1) partials.room = kLeastPartials;

  const Launch shared{dim3(blocks + call.sequences - 1, call.kv_heads, parts), kAttentionThreads,
                      sizeof(Memory), stream, true};
  const Launch own{dim3(call.rows, call.kv_heads, ceil_div(group, kBandQueries)), kAttentionThreads,
                   sizeof(OwnTilesMemory<kSize>), stream, true};
  const char* error = shared(attend_to_shared_tiles<Half, kSize, kBands>, call, partials);
  return error ? error : own(finish_attention<Half, kSize>, call, partials);
}

}  // namespace

size_t workspace_bytes(const TreeAttention& call) {
  Workspace space(nullptr);
  with_padded_size(call.head_size,
                   [&](auto size) { partials_in<decltype(size)::value>(space, call); });
  return space.bytes();
}

const char* launch(const TreeAttention& call, void* stream) {
  const int columns = call.writes_cache ? 2 * call.kv_heads : 0;
  const Launch write{dim3(columns + ceil_div(call.rows * call.heads, kTeams)), kWriteThreads, 0,
                     stream, true};
  const int average_queries = ceil_div(call.rows, call.sequences) * (call.heads / call.kv_heads);
  return with_half(call.type, [&](auto half) {
    using Half = decltype(half);
    if (const char* error = write(write_rows<Half>, call, columns)) return error;
    return with_padded_size(call.head_size, [&](auto size) {
      constexpr int kSize = decltype(size)::value;
      if constexpr (kSize <=
                    128) {  // More of a wider head's queries would not fit in shared memory.
        if (average_queries > kAttentionWarps * kBandQueries) {
          return attend<Half, kSize, 2>(call, stream);
        }
      }
      return attend<Half, kSize, 1>(call, stream);
    });
  });
}

}  // namespace specc
