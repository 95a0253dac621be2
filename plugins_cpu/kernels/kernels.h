// The interface of an instruction set: single-threaded kernels over pointers and sizes.
// They trust their arguments. Callers validate, allocate and spread the tasks over threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specc {

using Half = uint16_t;

// Every sum runs in this many lanes whatever the register width, so all paths add in one order.
constexpr int kLanes = 16;

constexpr int kBlock = 32;         // A panel stores this many inputs together.
constexpr int kPadding = 64;       // A row's inputs are padded to a multiple of this.
constexpr int kWideSpan = 256;     // In a wide layout, this many share a scale.
constexpr int kPanelsPerTask = 4;  // A core reads several distant streams faster than one.

constexpr int kCacheLine = 64;
constexpr int kAmxRows = 16;  // AMX reads this many rows' inputs at once, even past the last row.

// A *span* of inputs shares a scale. A row's last span may be shorter.
static constexpr int64_t spans_in(int64_t blocks, int span) {
  return (blocks * kBlock + span - 1) / span;
}

// A matrix cut into panels of kLanes outputs, each stored in the order it is read.
struct PackedMatrix {
  const void* values;
  const Half* scales;           // [panels, spans, span_halves], if the format has any
  int64_t panels;               // a multiple of kPanelsPerTask
  int64_t blocks;               // of each panel
  bool bypasses_cache = false;  // Whether it is read with non-temporal prefetches.
};

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kSigmoid, kRelu2, kClampedSilu };

// output = activation((norm(input) * input_scales) @ weights^T + bias) + residual.
// Only the matmul is required.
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
  bool gated;  // If set, the first half of the panels is activated, and multiplies the second.
  // [rows]: the row of `input` that each row reads. If it is null, each reads its own.
  const int32_t* input_rows = nullptr;
};

struct WeightKernels {
  int group_blocks;    // A row's inputs are encoded in groups of this many blocks.
  size_t group_bytes;  // The size of one such group.
  size_t block_bytes;  // The size of one block of weights.
  int span;            // It is 0 if the weights have no scales.
  int span_halves;     // The size of one panel's scales for a span, with its grids.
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
  int64_t window;  // A row sees at most this many positions, or all if it is 0.
  float scale;
  float softcap = 0;    // Unless it is 0, a score becomes softcap * tanh(score / softcap).
  bool shared = false;  // Another layer writes the cache, and `qkv` holds only the queries.
  const float* sinks = nullptr;  // [heads]: one more score in each softmax, which has no value.
  // [rows]: this many of the last entries that a row sees follow it, so its window omits them.
  const int32_t* lookahead = nullptr;
};

constexpr int kKvScaleBytes = sizeof(float);  // An int8 cache adds this to each head_size.
constexpr int kMaxHeadSize = 512;
constexpr int kQueriesPerTask = 24;

struct Query {
  int32_t row, head;
};

// Queries of one sequence that read the same KV head.
struct AttentionTask {
  const int32_t* pages;
  int64_t kv_head;
  int64_t prefix;  // This many entries come before the masked tail.
  int64_t shared;  // Every query sees this many leading entries.
  int64_t extent;  // No query sees an entry from here on.
  int count;
  Query queries[kQueriesPerTask];
};

// Returns the room for one query's scores: whole runs of kLanes, and one more for padding.
static constexpr int64_t score_stride(int64_t extent) { return (extent / kLanes + 2) * kLanes; }

struct CacheKernels {
  // Applies the moves, then writes this call's keys and values.
  void (*update)(const Attention&, int64_t kv_head);
  // `scratch` holds count * (2 * head_size + score_stride(extent)) floats.
  void (*attend)(const Attention&, const AttentionTask&, float* scratch);
};

// Advances a recurrent state by one token. States from 0 up last between calls. Those below
// kZeroState are the levels of a stack, which lasts for one call.
struct StateUpdate {
  int32_t row;    // The row that gives the input and gets the result, or -1 to replay `entry`.
  int32_t entry;  // The tail's entry that keeps the row's input for a replay, or -1.
  int32_t source, destination;
};

constexpr int32_t kZeroState = -1;

struct Recurrence {
  const StateUpdate* updates;
  float* states;  // [state_count, the operator's own size]
  float* tail;    // [tail_entries, the operator's own size]
  float* output;
  int64_t update_count, state_count, tail_entries, rows;
};

// output = activation(bias + each channel's last `taps` inputs, weighted)
struct CausalConv : Recurrence {
  const float* input;   // [rows, channels]
  const float* weight;  // [taps, channels], the oldest first
  const float* bias;    // [channels] or null
  int64_t channels, taps;
  Activation activation;
};

constexpr int kChannelsPerTask = 256;

// Gated DeltaNet (Yang et al., 2025). Each head's output has an RMS norm.
struct DeltaRule : Recurrence {
  const float* qkv;          // [rows, 2 * key_heads * key_size + value_heads * value_size]
  const float* gates;        // [rows, kDeltaGates, value_heads], or [rows, value_heads] in a scan
  const float* log_rate;     // [value_heads]
  const float* time_bias;    // [value_heads]
  const float* norm_weight;  // [value_size], or [value_heads * value_size] in a scan
  int64_t key_heads, value_heads, key_size, value_size;
  float epsilon;
};

// Mamba-2 (Dao and Gu, 2024). Its one gate sets the time step, and its norm spans a key's heads.
struct SelectiveScan : DeltaRule {
  const float* output_gate;     // [rows, value_heads * value_size]
  const float* skip;            // [value_heads]
  const float* keys = nullptr;  // [update_count, key_heads * key_size]. `launch_scan` sets it.
};

constexpr int kDeltaGates = 2;  // One sets the decay, and one the strength of the write.

// It holds each head's key, value and gates. In a scan the keys come first, and each only once.
static inline float* tail_entry(const DeltaRule& op, int64_t entry) {
  return op.tail + entry * op.value_heads * (op.key_size + op.value_size + kDeltaGates);
}

static constexpr int64_t delta_input_stride(int64_t key_size, int64_t value_size) {
  return 2 * key_size + value_size + kLanes;
}

struct Kernels {
  // These are named after their spans, or after the spans of their grids.
  WeightKernels int4_g32, int4_s32, int4_s64, mxfp4, int8_g64, int8_g256, fp32_weights;
  CacheKernels int8_cache, fp16_cache, fp32_cache;
  // Finds the k largest of `size` logits, best first. The lower index wins a tie.
  void (*top_k)(const float* logits, int64_t size, int k, int32_t* tokens, float* probabilities);
  void (*sigmoid)(const float* values, int64_t size, float* results);
  void (*softcap)(const float* values, int64_t size, float cap, float* capped);
  // `scratch` holds taps * kChannelsPerTask floats for the zeros, and for each level of the stack.
  void (*convolve)(const CausalConv&, int64_t task, float* scratch);
  // `scratch` holds delta_input_stride floats for each update, and then key_size * kLanes for the
  // zeros and for each level of the stack.
  void (*delta_rule)(const DeltaRule&, int64_t value_head, float* scratch);
  void (*scan)(const SelectiveScan&, int64_t value_head, float* scratch);
  void (*norm_scanned)(const SelectiveScan&, int64_t row);  // It follows the scan of all heads.
  // These measure the machine's limits. `spin_multiplies` returns its count of int8 multiplies.
  void (*read_memory)(const uint8_t* data, size_t bytes, int streams);
  int64_t (*spin_multiplies)(int64_t rounds);
};

// These replace `multiply` in the layouts whose sums span at least 64 inputs.
struct AmxKernels {
  decltype(WeightKernels::multiply) int4_s64, int8_g64, int8_g256;
};

extern const AmxKernels kAmxKernels;
extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels, kAvxVnniKernels, kAvx512Kernels, kAvx512VnniKernels;
extern const Kernels kNeonDotKernels, kNeonI8mmKernels;

}  // namespace specc
