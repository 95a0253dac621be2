// Whole operations: cut into tasks, given scratch memory, and run on the pool.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace specc {

void launch_linear(const WeightKernels& kernels, const Linear& op, int threads);

// Which rows belong to which sequence, and where each sequence's entries lie.
struct Sequences {
  const int32_t* row_starts;   // [count + 1]
  const int32_t* prefix_lens;  // [count]
  const int32_t* page_table;   // [count, table_width]
  int64_t count, table_width;
  int64_t cache_pages;
};

// Throws std::invalid_argument, before it writes anything, if an index is out of range.
void launch_attention(const CacheKernels& kernels, const Attention& op, const Sequences& sequences,
                      int threads);

}  // namespace specc
