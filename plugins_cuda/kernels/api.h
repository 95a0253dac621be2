// The kernels' C interface. runtime/engines/cuda/kernels.py mirrors it.
//
// Each function only enqueues work on `stream`, so a CUDA graph can capture it. It returns null, or
// what went wrong. Pointers are the device's, and aligned to 16 bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#define SPECC_EXPORT extern "C" __attribute__((visibility("default")))

namespace specc {

constexpr int kPageSize = 32;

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
  void* workspace;             // specc_workspace_bytes(), holding anything
  HalfType type;
  int32_t heads, kv_heads, head_size, rotary_size, pages;
  int32_t rows, mask_words, sequences, table_width, move_count;
  int32_t window;  // the most positions that a row sees, or 0 for all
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

// Needs the sizes only.
SPECC_EXPORT const char* specc_check_attention(const TreeAttention* call);
SPECC_EXPORT size_t specc_workspace_bytes();
SPECC_EXPORT const char* specc_tree_attention(const TreeAttention* call, void* stream);

// best[rows, k], best first; the lowest token wins a tie.
SPECC_EXPORT const char* specc_top_k(const Logits* logits, int k, Candidate* best, void* stream);
// floats[rows, size]
SPECC_EXPORT const char* specc_widen(const Logits* logits, float* floats, void* stream);

}  // namespace specc
