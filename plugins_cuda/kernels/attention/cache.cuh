// Where an entry of the KV cache lies.
#pragma once

#include "kernels/arithmetic.cuh"

namespace specc {

enum Part { kKeys, kValues };

__device__ inline bool is_slot(const TreeAttention& call, int slot) {
  return slot >= 0 && slot / kPageSize < call.pages;
}

// One head's keys, or its values, by slot. In int8, a page's scales follow its entries.
struct CacheColumn {
  const TreeAttention& call;
  int kv_head, part;

  __device__ int entry_bytes() const { return call.head_size * (call.int8_cache ? 1 : 2); }

  __device__ char* entry(int slot) const { return page(slot) + slot % kPageSize * entry_bytes(); }

  __device__ float& scale(int slot) const {
    return reinterpret_cast<float*>(page(slot) + kPageSize * call.head_size)[slot % kPageSize];
  }

 private:
  __device__ char* page(int slot) const {
    const size_t index =
        (static_cast<size_t>(slot / kPageSize) * call.kv_heads + kv_head) * 2 + part;
    return call.kv_pages + index * (kPageSize * (entry_bytes() + (call.int8_cache ? 4 : 0)));
  }
};

}  // namespace specc
