// Runs whole operations: cuts them into tasks, gives them scratch memory, and uses the thread pool.
#pragma once

#include <vector>

#include <vector>

#include "kernels/kernels.h"

namespace specc {

void launch_linear(const WeightKernels& kernels, Linear op, int threads);

// Runs matmuls of one shape, with `rows` rows in all, as one job. Each is too small to divide.
void launch_together(const WeightKernels& format, const std::vector<Linear>& ops, int64_t rows,
                     int threads);

struct Experts {
  Linear up;                   // The first expert's, for all rows, without an output.
  PackedMatrix down;           // The first expert's. In both, the others' weights follow.
  const float* router_logits;  // [rows, count]
  const float* residual;       // [rows, up.inputs] or null
  float* output;               // [rows, up.inputs]
  const float* down_bias;      // [count, up.inputs] or null
  // [count] or null. With it an expert's share is a sigmoid, and it adds to that only for the
  // choice.
  const float* choice_bias;
  int64_t count, chosen;
  bool normalize;       // If set, the chosen experts' shares are divided by their total.
  float share_epsilon;  // It is added to that total.
};

// Sorts the rows by expert, and reads each chosen expert's weights once.
void launch_experts(const Kernels& kernels, const WeightKernels& format, const Experts& op,
                    int threads);

// Says which rows belong to which sequence, and where each sequence's cache entries lie.
struct Sequences {
  const int32_t* row_starts;   // [count + 1]
  const int32_t* prefix_lens;  // [count]
  const int32_t* page_table;   // [count, table_width]
  int64_t count, table_width;
  int64_t cache_pages;
};

// Returns a mask in which each row sees all that its sequence's last row sees.
std::vector<int32_t> last_rows_masks(const Attention& op, const Sequences& sequences);

// Returns a mask in which each row also sees the entries that it looks ahead to.
std::vector<int32_t> masks_with_lookahead(const Attention& op);

// Throws std::invalid_argument, before it writes anything, if an index is out of range.
void launch_attention(const CacheKernels& kernels, const Attention& op, const Sequences& sequences,
                      int threads);

// These also check their indices first.
void launch_convolution(const Kernels& kernels, const CausalConv& op, int threads);
void launch_delta_rule(const Kernels& kernels, const DeltaRule& op, int threads);
void launch_scan(const Kernels& kernels, SelectiveScan op, int threads);

}  // namespace specc
