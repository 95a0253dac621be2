// What an instruction set provides: single-threaded kernels over pointers and sizes.
// They trust their arguments. Callers validate, allocate and spread the tasks over threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specc {

using Half = uint16_t;

// Every sum runs in this many lanes whatever the register width, so all paths add in one order.
constexpr int kLanes = 16;

constexpr int kBlock = 32;         // inputs of a panel that are stored together
constexpr int kGroup = 64;         // inputs that are multiplied together; a matrix has whole ones
constexpr int kPanelsPerTask = 4;  // a core reads several distant streams faster than one

constexpr int kBlocksPerGroup = kGroup / kBlock;
constexpr int kCacheLine = 64;

static constexpr int weights_per_scale(int bits) { return bits == 4 ? kBlock : kGroup; }

// A matrix cut into panels of kLanes outputs, each stored in the order it is read.
struct PackedMatrix {
  const void* values;
  const Half* scales;  // [panels, scales of each output, kLanes], if the format has any
  int64_t panels;      // a multiple of kPanelsPerTask
  int64_t blocks;      // of each panel
};

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu };

// output = activation((norm(input) * input_scales) @ weights^T + bias) + residual.
// All but the product is optional.
struct Linear {
  const float* input;         // [rows, inputs]
  const float* norm_weight;   // [inputs] or null
  const float* norm_bias;     // [inputs], which makes it a layer norm; null for an RMS norm
  const float* input_scales;  // [inputs] or null
  const float* bias;          // [outputs], twice if gated, or null
  const float* residual;      // [rows, outputs] or null
  float* output;              // [rows, outputs]
  PackedMatrix weights;
  int64_t rows, inputs, outputs;
  float epsilon;
  Activation activation;
  bool gated;  // the first half of the panels, once activated, multiplies the second
  const int32_t* input_rows =
      nullptr;  // [rows]: the row of `input` that each reads, if not its own
};

struct WeightKernels {
  size_t prepared_group_bytes;
  size_t block_bytes;  // of the weights
  // Normalises and encodes one input row into `prepared`, which is [groups, rows].
  void (*prepare)(const Linear&, int64_t row, void* prepared);
  // Computes the outputs of one task in [0, panels / kPanelsPerTask), for all rows.
  void (*multiply)(const Linear&, const void* prepared, int64_t task);
  // Decodes the first `count` weights of one output, for embedding look-ups.
  void (*unpack)(const PackedMatrix&, int64_t output, int64_t count, float* weights);
};

struct Attention {
  const float* qkv;          // [rows, heads + 2 * kv_heads, head_size]
  const float* rotary;       // [rows, rotary_size]: cosines, then sines
  void* kv_pages;            // [pages, kv_heads, 2, page_size, head_size]
  const int32_t* slots;      // [rows]
  const int32_t* tree_mask;  // [rows, mask_words]
  const int32_t* moves;      // [move_count, 2]: source slot, destination slot
  float* output;             // [rows, heads, head_size]
  int64_t rows, heads, kv_heads, head_size, rotary_size, page_size, mask_words, move_count;
  int64_t window;  // the most positions that a row sees, or 0 for all
  float scale;
  float softcap = 0;  // a scaled score becomes softcap * tanh(score / softcap), unless it is 0
};

constexpr int kKvScaleBytes = sizeof(float);  // which widen each head_size of an int8 cache
constexpr int kMaxHeadSize = 512;
constexpr int kQueriesPerTask = 24;

struct Query {
  int32_t row, head;
};

// Queries of one sequence that read the same KV head.
struct AttentionTask {
  const int32_t* pages;
  int64_t kv_head;
  int64_t prefix;  // entries that come before the masked tail
  int64_t shared;  // leading entries that every query sees
  int64_t extent;  // entries up to the last one that any query sees
  int count;
  Query queries[kQueriesPerTask];
};

// Room for one query's scores: whole runs of kLanes, and one more for padding.
static constexpr int64_t score_stride(int64_t extent) { return (extent / kLanes + 2) * kLanes; }

struct CacheKernels {
  // Applies the moves, then writes this call's keys and values.
  void (*update)(const Attention&, int64_t kv_head);
  // `scratch` holds count * (2 * head_size + score_stride(extent)) floats.
  void (*attend)(const Attention&, const AttentionTask&, float* scratch);
};

struct Kernels {
  WeightKernels int4_weights, int8_weights, fp32_weights;
  WeightKernels int8_weights_by_blocks;  // as in bundle formats 1 to 4: see QuantisedWeights
  CacheKernels int8_cache, fp16_cache, fp32_cache;
  // The k largest of `size` logits, best first; the lower index wins a tie.
  void (*top_k)(const float* logits, int64_t size, int k, int32_t* tokens, float* probabilities);
  void (*softcap)(const float* values, int64_t size, float cap, float* capped);
  // Yardsticks for benchmarks. `spin_multiplies` returns how many int8 products it computed.
  void (*read_memory)(const uint8_t* data, size_t bytes, int streams);
  int64_t (*spin_multiplies)(int64_t rounds);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels, kAvxVnniKernels, kAvx512Kernels, kAvx512VnniKernels;
extern const Kernels kNeonDotKernels, kNeonI8mmKernels;

}  // namespace specc
