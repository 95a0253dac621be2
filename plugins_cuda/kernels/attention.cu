// Checks an attention call's sizes, chooses its grid, and launches its kernels.
#include <algorithm>

#include "attend.cuh"
#include "write_rows.cuh"

namespace specc {
namespace {

constexpr int kMaxSplits = 32;
constexpr int kWorkspaceBytes = 32768 * sizeof(Partial<128>);

// Returns as many splits as fill the GPU without starting a second wave of blocks.
template <int kHeadSize>
int splits_for(const TreeAttention& call, int blocks) {
  const int tiles = ceil_div(call.table_width * kPageSize, kTileEntries<kHeadSize>);
  const int fit = kWorkspaceBytes / static_cast<int>(sizeof(Partial<std::max(kHeadSize, 128)>)) /
                  call.heads / call.rows;
  return std::max(1, std::min({multiprocessors() / blocks, tiles, fit, kMaxSplits}));
}

template <class Half, int kHeadSize, class Grid>
const char* launch_attend(const TreeAttention& call, void* stream) {
  const int queries = call.rows * (call.heads / call.kv_heads);
  const int least_blocks = std::max(ceil_div(queries, Grid::kQueries), call.sequences);
  const int most_blocks = ceil_div(queries, Grid::kQueries) + call.sequences - 1;
  const int splits = splits_for<kHeadSize>(call, least_blocks * call.kv_heads);

  static_assert(sizeof(AttendMemory<kHeadSize, Grid>) <= 99 << 10, "sm_86 has no more");
  const Launch attention{dim3(most_blocks, call.kv_heads, splits), Grid::kThreads,
                         sizeof(AttendMemory<kHeadSize, Grid>), stream, /*overlapped=*/true};
  const char* error = attention(attend<Half, kHeadSize, Grid>, call);
  if (error || splits == 1) return error;

  const int slices = call.rows * call.heads * (kHeadSize / kSliceSize);
  const Launch merge{dim3(ceil_div(slices, kMergeThreads)), kMergeThreads, 0, stream,
                     /*overlapped=*/true};
  return merge(merge_splits<Half, kHeadSize>, call, splits);
}

template <class Half, int kHeadSize>
const char* launch(const TreeAttention& call, void* stream) {
  const Launch write{dim3(call.heads + 2 * call.kv_heads), kWriteThreads, 0, stream};
  if (const char* error = write(write_rows<Half, kHeadSize>, call)) return error;
  if (call.rows == 0) return nullptr;

  // Picks the smallest block that holds an average sequence's queries, to read each tile once.
  const int queries = ceil_div(call.rows, call.sequences) * (call.heads / call.kv_heads);
  if constexpr (kHeadSize > 128) {  // More warps' results would not fit in shared memory.
    if (queries <= 32) return launch_attend<Half, kHeadSize, WarpGrid<2, 2>>(call, stream);
    return launch_attend<Half, kHeadSize, WarpGrid<4, 1>>(call, stream);
  } else {
    if (queries <= 32) return launch_attend<Half, kHeadSize, WarpGrid<2, 4>>(call, stream);
    if (queries <= 64) return launch_attend<Half, kHeadSize, WarpGrid<4, 2>>(call, stream);
    return launch_attend<Half, kHeadSize, WarpGrid<8, 1>>(call, stream);
  }
}

template <class Half>
const char* launch(const TreeAttention& call, void* stream) {
  if (call.head_size == 64) return launch<Half, 64>(call, stream);
  if (call.head_size == 96) return launch<Half, 96>(call, stream);
  return call.head_size == 128 ? launch<Half, 128>(call, stream) : launch<Half, 256>(call, stream);
}

}  // namespace

const char* specc_check_attention(const TreeAttention* call) {
  const int size = call->head_size;
  if (size != 64 && size != 96 && size != 128 && size != 256) {
    return "head_size must be 64, 96, 128 or 256";
  }
  if (call->heads < 1 || call->kv_heads < 1 || call->heads % call->kv_heads) {
    return "heads must be a positive multiple of kv_heads";
  }
  if (call->rotary_size < 0 || call->rotary_size > call->head_size ||
      call->rotary_size % (2 * kChunk)) {
    return "rotary must be a multiple of 16 wide, up to head_size";
  }
  if (call->window < 0) return "window cannot be negative";
  if (call->rows < 0 || call->move_count < 0 ||
      std::min({call->pages, call->mask_words, call->sequences, call->table_width}) < 1) {
    return "kv_pages, tree_mask, prefix_lens and page_table cannot be empty";
  }
  return nullptr;
}

size_t specc_workspace_bytes() { return kWorkspaceBytes; }

const char* specc_tree_attention(const TreeAttention* call, void* stream) {
  if (const char* error = specc_check_attention(call)) return error;
  return call->type == HalfType::kFp16 ? launch<Fp16>(*call, stream) : launch<Bf16>(*call, stream);
}

}  // namespace specc
