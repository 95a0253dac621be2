// The library's C interface. runtime/engines/cuda/kernels.py mirrors it.
//
// A function with a `stream` only enqueues work, so a CUDA graph can capture it. It returns null,
// or an error message. Pointers are to device memory, and aligned to 16 bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#define SPECC_EXPORT extern "C" __attribute__((visibility("default")))

namespace specc {

constexpr int kPageSize = 32;
constexpr int kGrownChildren = 4, kMaxGrownNodes = 64;
constexpr int kMaxDrawnTokens = 1 << 19;
constexpr int kTileChoices = 5;

enum class Type : int32_t { kFp16, kBf16, kFloat, kInt32, kInt8 };

struct Tensor {
  void* data;
  Type type;
  int32_t rank;
  int64_t shape[5];
};

// The attributes of all operators. Each operator reads only its own, and the rest are 0.
struct Attributes {
  // Bit n says that the operator's n-th input is left out of the list. The bits past its last
  // input are set too, so that a stored node still fits once the operator has more.
  int32_t omitted;
  int32_t outputs, activation;
  int32_t heads, kv_heads, head_size, window, bidirectional;
  int32_t chosen, normalize, fp4;
  int32_t key_heads, value_heads, key_size, value_size;
  float scale, softcap, epsilon, share_epsilon;
};

// One use of an operator in operators/table.cpp. Its outputs are a row for each row of its first
// input, and then the states that it updates, which lie at the same addresses as those inputs.
struct Node {
  const char* name;
  Attributes attributes;
  const Tensor* inputs;
  int32_t input_count;
  void* output;
  void* workspace;
};

// The matmuls that have the same choice of tile. `rows` is the most that they take.
struct MatmulShape {
  int32_t bits, outputs, inputs, gated, rows;
};

struct Logits {
  void* values;  // [rows, stride], of which the first `size` in a row count
  Type type;     // Only specc_top_k takes floats.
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

// Tokens that are kept out of each row's sample. Their logits must be floats, and are overwritten.
struct Supports {
  const int32_t* starts;  // [rows + 1], or null for none
  const int32_t* tokens;  // A row's are distinct.
  // For each row, the probability of each of its tokens, and then that of all others together.
  // Row r's begin at starts[r] + r.
  float* probabilities;
};

struct Draws {
  const Draw* each;       // [rows / rows_per_draw], or null
  const int32_t* tokens;  // each logit's token, or null if that is its index
  int32_t rows_per_draw;
  Supports supports;
};

// What a request's text and options say of one token. A request has at most one for each token.
struct TokenRule {
  int32_t token;
  int32_t count;  // How often the answer has it. It is -1 if the prompt does not have it either.
  float bias;
};

// One node of a tree whose logits are changed before its token is chosen.
struct ShapedRow {
  int32_t row;     // Its row of logits.
  int32_t parent;  // An earlier ShapedRow. It is -1 for a root, whose token the rules count.
  int32_t token;
  int32_t mask;  // Its place in `masks`, or -1 if every token is allowed.
  int32_t first_rule, rules;
  float repetition_penalty, presence_penalty, frequency_penalty;
};

struct Shaping {
  const ShapedRow* rows;
  const TokenRule* rules;
  const uint32_t* masks;  // Each has a bit for every token, and is padded to whole words.
  float* shaped;          // [count, the logits' size]
  int32_t first, count;   // These of the rows are shaped.
};

struct RowToken {
  int32_t row, token;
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

// Checks a node's types and shapes, and gives the scratch memory that it needs. It reads no data.
SPECC_EXPORT const char* specc_check_node(const Node* node, size_t* workspace_bytes);
// The host never sees the indices, so a bad one cannot be refused. It spoils the result, but
// reaches no memory outside the node's tensors.
SPECC_EXPORT const char* specc_run_node(const Node* node, void* stream);

// Gives one of the shapes that have run with no tile chosen, and forgets it. Returns false for
// none.
SPECC_EXPORT bool specc_take_untuned_shape(MatmulShape* shape);
// Chooses a shape's tile, numbered from 0. It returns false if that tile does not suit the shape.
SPECC_EXPORT bool specc_choose_tile(const MatmulShape* shape, int tile);

// Fills best[rows, k], best first. The lowest token wins a tie. A row with a draw is first scaled
// and truncated, and gets Gumbel noise, so that its best token is a sample.
SPECC_EXPORT const char* specc_top_k(const Logits* logits, const Draws* draws, int k,
                                     Candidate* best, void* stream);
// Applies the biases, then the penalties along each node's own path, and then the masks.
SPECC_EXPORT const char* specc_shape(const Logits* logits, const Shaping* call, void* stream);
// Fills found[count, k + 1]: the best k tokens of each wanted row, and then the wanted token.
SPECC_EXPORT const char* specc_look_up_tokens(const Logits* logits, const RowToken* wanted,
                                              int count, int k, Candidate* found, void* stream);
SPECC_EXPORT const char* specc_copy_rows(const RowCopy* call, void* stream);
// Converts the logits to floats[rows, size].
SPECC_EXPORT const char* specc_widen(const Logits* logits, float* floats, void* stream);

}  // namespace specc
