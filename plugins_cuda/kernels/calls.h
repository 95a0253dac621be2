// The arguments of each operator's kernels. docs/cpu-operators.md defines the arithmetic.
//
// A row's result never depends on the other rows of a call, or on how the call is tiled.
#pragma once

#include "api.h"

namespace specc {

constexpr int kChunk = 8;   // A uint4, the unit of every copy, holds this many 16-bit numbers.
constexpr int kBlock = 32;  // This many quantised weights share a scale.
constexpr int kMaxHeadSize = 512, kMaxExperts = 1024, kMaxTaps = 8, kMaxKeySize = 256;

enum class Activation : int32_t {
  kNone,
  kSilu,
  kGelu,
  kGeluTanh,
  kRelu,
  kSigmoid,
  kRelu2,
  kClampedSilu,
  kCount
};

// With a bias it is a layer norm, and otherwise an RMS norm. With no weight there is no norm.
struct Norm {
  const uint16_t *weight, *bias;
  float epsilon;
};

// docs/bundle.md has the layouts. Only a quantised matrix has scales.
struct Matrix {
  const char* values;      // [outputs, inputs], after an axis of experts if there are any
  const uint16_t* scales;  // [outputs, inputs / kBlock]
  const uint16_t* bias;    // [outputs], likewise, or null
  int bits;
  bool fp4;  // Whether its four bits are a float.
};

// Some of the rows that chose one expert.
struct alignas(16) ExpertTask {
  int expert, first, count;
};

// A choice is one of a row's experts, and its number is row * chosen + rank.
struct Routing {
  const ExpertTask* tasks;  // Null for a dense matrix.
  const int* choices;       // They are sorted by expert. Each is also a row of the output.
  int task_count, choices_per_input;
};

struct Linear {
  const uint16_t *input, *input_scales, *residual;
  uint16_t* output;
  Norm norm;
  Matrix matrix, gate;
  Routing routing;
  Type type;
  Activation activation;
  int rows, inputs, outputs;
};

struct Experts {
  Linear inner;  // The first matmul. Its residual and its output are those of the whole operator.
  Matrix down;
  const uint16_t* router_logits;  // [rows, count]
  // [count] or null. With it an expert's share is a sigmoid, and it adds to that only for the
  // choice.
  const uint16_t* choice_bias;
  void* workspace;
  int count, chosen;
  bool normalize;
  float share_epsilon;
};

struct Embedding {
  const int32_t* ids;
  Matrix table;
  uint16_t* output;
  Type type;
  int rows, vocab_size, width;
};

// Normalises up to three parts of each row, such as the queries, the keys and the values.
struct RowNorms {
  struct Part {
    Norm norm;
    int spans, size;  // The part has this many spans, and each is normalised by itself.
  };
  const uint16_t *input, *residual;
  uint16_t* output;
  Part parts[3];
  Type type;
  int rows, width;
};

struct Softcap {
  const uint16_t* input;
  uint16_t* output;
  Type type;
  size_t size;
  float cap;
};

// One layer's call of the engine contract in docs/design.md.
struct TreeAttention {
  const uint16_t* qkv;         // [rows, heads + 2 kv_heads, head_size], or only the queries
  const float* rotary;         // [rows, rotary_size]: cosines, then sines
  char* kv_pages;              // [pages, kv_heads, 2], each kPageSize entries and any scales
  const int32_t* slots;        // [rows]
  const uint32_t* tree_mask;   // [rows, mask_words]
  const int32_t* row_starts;   // [sequences + 1]
  const int32_t* prefix_lens;  // [sequences]
  const int32_t* page_table;   // [sequences, table_width]
  const int32_t* moves;        // [move_count, 2], perhaps padded at the end with -1
  const uint16_t* sinks;  // [heads] or null: one more score in each softmax, which has no value
  // [rows] or null: a row of a chain also sees this many entries after it, beside its window.
  const int32_t* lookahead;
  uint16_t* output;  // [rows, heads, head_size]
  void* workspace;
  Type type;
  bool int8_cache, writes_cache;
  bool bidirectional;  // Each row takes the mask of its sequence's last row.
  int heads, kv_heads, head_size, rotary_size, pages;
  int rows, mask_words, sequences, table_width, move_count;
  int window;  // A row sees at most this many positions, or all if it is 0.
  float scale, softcap;
};

struct alignas(16) StateUpdate {
  int row, entry, source, destination;
};

struct Recurrence {
  const StateUpdate* updates;  // Sequence by sequence, perhaps padded at the end with -1.
  const int32_t* row_starts;   // [sequences + 1]
  float *states, *tail;
  int update_count, sequences, state_slots, tail_entries, rows;
};

struct CausalConv {
  Recurrence recurrence;
  const uint16_t *input, *weight, *bias;
  uint16_t* output;
  Type type;
  Activation activation;
  int taps, channels;
};

struct DeltaRule {
  Recurrence recurrence;
  const uint16_t *qkv, *gates, *log_rate, *time_bias, *gain;
  const uint16_t *output_gate, *skip;  // With these it is Mamba-2's selective scan.
  uint16_t* output;
  void* workspace;
  Type type;
  int key_heads, value_heads, key_size, value_size;
  float epsilon;
};

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

// Each returns null, or an error message.
const char* launch(const Copy& call, void* stream);
const char* launch(const Linear& call, void* stream);
const char* launch(const Experts& call, void* stream);
const char* launch(const Embedding& call, void* stream);
const char* launch(const RowNorms& call, void* stream);
const char* launch(const Softcap& call, void* stream);
const char* launch(const TreeAttention& call, void* stream);
const char* launch(const CausalConv& call, void* stream);
const char* launch(const DeltaRule& call, void* stream);

// It never shrinks as a call grows, so the largest call's workspace serves all.
size_t workspace_bytes(const Experts& call);
size_t workspace_bytes(const TreeAttention& call);
size_t workspace_bytes(const DeltaRule& call);
template <class Call>
size_t workspace_bytes(const Call&) {
  return 0;
}

}  // namespace specc
