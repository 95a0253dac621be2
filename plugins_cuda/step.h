// The C interface of the decode step. runtime/engines/cuda/step/records.py mirrors it.
//
// A request holds a *seat* from the end of its prefill on, and all that its next step needs lies on
// the device. A *place* is its position in one step's batch. The host may enqueue a step before it
// has seen the last one's results, so it gives only upper limits, and the kernels keep within them.
#pragma once

#include "api.h"

namespace specc {

constexpr int kMaxSeats = 256;
constexpr int kTreeRows = 64, kMaxPath = 21;  // Both count the root.
constexpr int kMaxModels = 4, kMaxCalls = 16, kHistories = 16;
constexpr int kRecycledTokens = 2048;
constexpr int kChanceBins = 24;  // Four bins halve the chance. A less likely node is never kept.

// The drafters before kRecycling each propose one chain.
enum { kGrammar, kLookup, kSuffix, kRecycling, kFirstModel, kDrafters = kFirstModel + kMaxModels };
// A seat has a block table for the target and one for its sliding windows. Each draft model's two
// come after those.
enum { kTargetTable, kWindowTable };

// The host writes it when a request takes the seat. From then on, only the kernels do.
struct Sequence {
  int32_t length;  // The committed tokens. The root comes next.
  int32_t root;
  int32_t end;                          // The text may have this many tokens.
  int32_t path_length, path[kMaxPath];  // The last accepted rows, which the next pass moves.
  int32_t drafted[kMaxModels];          // The entries in each draft model's cache.
  int32_t state, own_state;             // The slots of its newest recurrent state, and its own.
  int32_t history;                      // Its tenant's suffix index and recycling table, or -1.
  int32_t owner;                        // It reads only the recycled tokens that have this mark.
  int32_t calibration;                  // Which set of acceptance rates it uses and teaches.
  int32_t couples;                      // Whether draft models get the target's noise.
  uint32_t seed[4];                     // The pool of NumPy's SeedSequence.
  float sharpness;                      // These four are as in Draw.
  int32_t top_k;
  float top_p, min_p;
};

// What the host allows one sequence in one draft model.
struct DraftOrder {
  int32_t call;                    // The call in which the model drafts for it, or -1.
  int32_t reserved, tail_entries;  // The room in its block table, and in the recurrent tail.
  // Its recurrent state lies in slot `state` after `state_length` tokens, and later in its own.
  int32_t state, state_length, own_state;
};

// What the host allows one sequence in one step.
struct Order {
  int32_t seat;
  int32_t reserved;  // The entries that its block table has room for.
  int32_t max_nodes;
  int32_t drafters;                    // A bit for each one that it uses.
  int32_t is_fixed, widths[kMaxPath];  // A fixed tree's children at each depth, and then zeros.
  DraftOrder drafts[kMaxModels];
  int32_t snapshot, snapshot_at;  // A slot for the recurrent state after this many tokens.
  int32_t forced_length, forced[kMaxPath];  // The text that its grammar demands next.
  // The host sets these once it has seen the tree, and only if it shapes the logits.
  int32_t shaped;      // Its root's place among the shaped rows, or -1.
  uint32_t closed[2];  // A bit for each row that verification must not enter.
};

struct Orders {
  int32_t count;
  // The host may fill the start of the target's pass itself, as with a prompt. Ours go after it.
  int32_t first_sequence, first_row, first_logit, first_move, first_update;
  int32_t index_lengths[kHistories];
  Order each[kMaxSeats];
};

struct TreeNode {
  int32_t token, parent, depth;
  int32_t drafters, winner;   // A bit for each that proposed it, and the surest of them.
  float probability;          // The winner's own.
  float chance;               // That of its whole path being accepted.
  int8_t places[kMaxModels];  // Its number in each model's grown tree, or -1.
};

struct Outcome {
  int32_t count;   // The new tokens. There are none if it has ended, or had no room.
  int32_t failed;  // Whether a row on its path had logits that are not finite.
  int32_t rows, first_logit;
  int32_t snapshot;  // The slot that it has filled, or -1.
  int32_t drafted[kMaxModels];
  // Each drafter's scored nodes, and whether it went unasked.
  int32_t proposed[kDrafters], skipped[kDrafters];
  int32_t winners[kMaxPath];   // The drafter of each token, or -1 for the target's own.
  RowToken written[kMaxPath];  // Each token, with its row of logits. The rest are zeros.
  TreeNode nodes[kTreeRows];   // Depth first.
};

struct Report {
  // Nanoseconds at the start of each draft call, of picking the nodes, and of verification.
  uint64_t times[kMaxCalls + 2];
  int32_t chances[kChanceBins];  // How many nodes `auto` could have kept, the likeliest first.
  // How often each model's first guess was judged, and accepted.
  int32_t first_guesses[kMaxModels], first_hits[kMaxModels];
  int32_t unfed[kMaxCalls];  // The tokens that each call had no rows for.
  Outcome each[kMaxSeats];
};

struct Step {
  const Orders* orders;
  Sequence* sequences;
  const int32_t* tables;   // [tables, seats, table_width]
  const int32_t* entries;  // [1 + models, seats, kTreeRows]: each row's entry in a recurrent tail
  int32_t* text;           // Each committed token, in its slot of the target's cache.
  const int32_t* indices;  // [kHistories, index_size], with -1 between two requests' tokens
  void* memory;            // Zeros at first. specc_step_bytes gives its size.
  Report* report;
  int32_t seats, table_width, index_size;
};

// The inputs of one pass, as in the engine contract. Those that the model lacks are null.
struct Pass {
  int32_t *input_ids, *positions, *row_starts, *prefix_lens, *logit_rows;
  int32_t *slots, *page_table, *moves, *window_slots, *window_page_table, *window_moves;
  int32_t *updates, *feature_ids, *scored_ids, *previous_ids;
  uint32_t* tree_mask;
  float* parent_hidden;
  int32_t rows, scored, sequences, mask_words, table_width, move_count, update_count, hidden_size;
};

struct GrownNode {
  uint64_t path;   // It has a bit for the node, and for each ancestor below the root.
  int32_t source;  // (its parent + 1) * kGrownChildren + its rank
  int32_t token;
  float chance;  // The probability of its whole path.
};

// One call of a draft model: a pass up to each root, and then the levels of specc_grow. A block
// head scores all its levels in that first pass.
struct DraftCall {
  int32_t *tail_lens, *feature_parts;  // A part is one layer's features in one slot.
  const int32_t* feature_places;       // The layers that a draft head reads.
  Draw* draws;                         // [1 + levels, sequences]
  const Candidate* best;               // Each depth's lie together, sequence by sequence.
  GrownNode* grown;                    // [sequences, kMaxGrownNodes]
  const int32_t* tokens;               // as in Draws
  const float* hidden;                 // What a head's last pass gives for each scored row.
  const uint16_t* markov;  // The bias's tables: [2, markov_tokens, markov_rank], in fp16
  int32_t call, model, levels, nodes;
  int32_t table, window_table;
  int32_t borrows;  // Whether it has no cache, and reads the target's.
  int32_t shift;    // It is 1 for a head, whose first entry holds the second token.
  int32_t block, mask_token, causal;  // Any other model has a block of 0 rows.
  int32_t markov_tokens, markov_rank;
  int32_t selector_top_k;  // If set, `hidden` gates the bias, which ranks only this many tokens.
  int32_t idle_rows;       // This many first rows of a block guess nothing.
  int32_t context_length, vocab_size, longest_chunk, place_count, feature_layers;
};

// One level of each sequence's draft tree. It adds `width` nodes, numbered from `first`. Each of
// the last `parents` nodes offers `children` of them.
struct Level {
  int32_t depth, first, parents, children, width;
};

// The target's choices. `best` and `drawn` have kGrownChildren for each row of logits.
struct Choices {
  const Candidate *best, *drawn, *shaped;
};

// Copies `count` words, from word `from` of the patches to word `to` of the memory.
struct Patch {
  int32_t to, from, count;
};

SPECC_EXPORT size_t specc_step_bytes(int seats);
// `patches` begins with the `count` Patch records, which must not overlap.
SPECC_EXPORT const char* specc_patch(int32_t* memory, const int32_t* patches, int count,
                                     void* stream);
// Writes the pass in which a draft model catches up on each text, as far as its rows allow.
SPECC_EXPORT const char* specc_feed(const Step* step, const Pass* pass, const DraftCall* call,
                                    void* stream);
// Chooses a level of each tree, and writes the pass that scores it.
SPECC_EXPORT const char* specc_grow(const Step* step, const Pass* pass, const DraftCall* call,
                                    const Level* level, void* stream);
// Changes one depth's logits by the root, or by the best candidate of the depth before.
SPECC_EXPORT const char* specc_add_markov_bias(const Step* step, const DraftCall* call,
                                               const Logits* logits, int depth, void* stream);
// Keeps the trees that the model has grown.
SPECC_EXPORT const char* specc_gather(const Step* step, const Pass* pass, const DraftCall* call,
                                      void* stream);
// Merges all drafters' guesses, and shares the pass's rows among the likeliest nodes of any tree.
SPECC_EXPORT const char* specc_pick(const Step* step, const Pass* pass, void* stream);
// Writes the target's pass, and a draw for each row of logits unless `draws` is null.
SPECC_EXPORT const char* specc_lay_out(const Step* step, const Pass* pass, Draw* draws,
                                       void* stream);
// Follows the target's choices through each tree, learns from them, and commits the path.
SPECC_EXPORT const char* specc_verify(const Step* step, const Pass* pass, const Choices* choices,
                                      void* stream);

}  // namespace specc
