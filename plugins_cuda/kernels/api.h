// The kernels' C interface. runtime/engines/cuda/kernels.py mirrors it.
//
// Each function only enqueues work on `stream`, so a CUDA graph can capture it. It returns null, or
// an error message. Pointers are to device memory, and aligned to 16 bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#define SPECC_EXPORT extern "C" __attribute__((visibility("default")))

namespace specc {

constexpr int kPageSize = 32;
constexpr int kGrownChildren = 4, kMaxGrownNodes = 64;
constexpr int kMaxDrawnTokens = 1 << 19;

enum class HalfType : int32_t { kFp16, kBf16 };

// One layer's call of the engine contract in docs/design.md. The host never sees the indices, so a
// bad one cannot be refused: it spoils the result, but reaches no memory outside these arrays.
struct TreeAttention {
  const uint16_t* qkv;         // [rows, heads + 2 kv_heads, head_size]
  const float* rotary;         // [rows, rotary_size]: cosines, then sines
  uint16_t* kv_pages;          // [pages, kv_heads, 2, kPageSize, head_size]
  const int32_t* slots;        // [rows]
  const uint32_t* tree_mask;   // [rows, mask_words]
  const int32_t* row_starts;   // [sequences + 1]
  const int32_t* prefix_lens;  // [sequences]
  const int32_t* page_table;   // [sequences, table_width]
  const int32_t* moves;        // [move_count, 2], perhaps padded at the end with -1
  uint16_t* output;            // [rows, heads, head_size]
  void* workspace;             // specc_workspace_bytes() of scratch memory
  HalfType type;
  int32_t heads, kv_heads, head_size, rotary_size, pages;
  int32_t rows, mask_words, sequences, table_width, move_count;
  int32_t window;  // A row sees at most this many positions, or all if it is 0.
  float scale;
};

struct Logits {
  const uint16_t* values;  // [rows, stride], of which the first `size` in a row count
  HalfType type;
  int32_t rows, size, stride;
};

struct Candidate {
  int32_t token;
  float logit, probability;
};

// The sampling settings of one position. With a sharpness of 0, the logits stay as they are.
struct Draw {
  uint64_t state[2], increment[2];  // A PCG64 generator, with the low halves first.
  float sharpness;                  // 1 / temperature
  int32_t top_k;
  float top_p, min_p;
};

struct Draws {
  const Draw* each;       // [rows / rows_per_draw], or null
  const int32_t* tokens;  // each logit's token, or null if that is its index
  int32_t rows_per_draw;
};

struct GrownNode {
  uint64_t path;   // It has a bit for the node, and for each ancestor below the root.
  int32_t source;  // (its parent + 1) * kGrownChildren + its rank
  int32_t token;
  float chance;  // The probability of its whole path.
};

// One level of each sequence's draft tree. It adds `width` nodes, numbered from `first`, as
// children of the last `parents` nodes.
struct Growth {
  const Candidate* candidates;              // [sequences, parents, kGrownChildren]
  const int32_t* tokens;                    // as in Draws
  const int32_t* tail_lens;                 // [sequences]: the rows up to the root, or 0 for none
  const int32_t *prefix_lens, *page_table;  // as in TreeAttention
  const float* hidden;                      // [sequences, parents, hidden_size], of a draft head
  GrownNode* nodes;                         // [sequences, kMaxGrownNodes]
  // The next pass's inputs, of `rows` rows. Only a draft head has feature_ids and parent_hidden.
  int32_t *input_ids, *positions, *slots, *row_starts, *logit_rows, *moves, *feature_ids;
  uint32_t* tree_mask;
  float* parent_hidden;
  int32_t sequences, rows, mask_words, table_width, hidden_size;
  int32_t depth, first, parents, children, width;
};

// Copies `rows` rows. If the source is the destination, they are copied one after the other.
struct RowCopy {
  const float* source;
  float* destination;
  // Each gives the i-th row's number at [i * index_stride], or is null if that number is i.
  const int32_t *source_rows, *destination_rows;
  int32_t index_stride, rows, width;
  int32_t limit;  // A row is skipped if its number is negative, or at least this.
};

// Checks a call's sizes, and reads none of its pointers.
SPECC_EXPORT const char* specc_check_attention(const TreeAttention* call);
SPECC_EXPORT size_t specc_workspace_bytes();
SPECC_EXPORT const char* specc_tree_attention(const TreeAttention* call, void* stream);

// Fills best[rows, k], best first. The lowest token wins a tie. A row with a draw is first scaled
// and truncated, and gets Gumbel noise, so that its best token is a sample.
SPECC_EXPORT const char* specc_top_k(const Logits* logits, const Draws* draws, int k,
                                     Candidate* best, void* stream);
SPECC_EXPORT const char* specc_grow(const Growth* call, void* stream);
SPECC_EXPORT const char* specc_copy_rows(const RowCopy* call, void* stream);
// Converts the logits to floats[rows, size].
SPECC_EXPORT const char* specc_widen(const Logits* logits, float* floats, void* stream);

}  // namespace specc
