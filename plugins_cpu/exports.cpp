// The functions that the runtime calls directly, rather than through ONNX Runtime.
#include <atomic>

#include "processor.h"
#include "system.h"
#include "thread_pool.h"
#include "weights_hook.h"

using namespace specc;

// Returns the name of this processor's index-th instruction set, or null. The default is first.
SPECC_EXPORT const char* specc_instruction_set(size_t index) {
  return index < instruction_sets().size() ? instruction_sets()[index].name.c_str() : nullptr;
}

SPECC_EXPORT const Kernels* specc_kernels(const char* instruction_set) {
  return find_kernels(instruction_set);
}

SPECC_EXPORT void specc_set_weights_hook(WeightsHook hook) { weights_hook = hook; }

SPECC_EXPORT Mapping* specc_watch_mapping(const void* begin, size_t size, const char* last_words) {
  return watch_mapping(begin, size, last_words);
}

SPECC_EXPORT void specc_forget_mapping(Mapping* mapping) { forget_mapping(mapping); }

// Reads the first `size` columns of logits [rows, stride]. `best` is [3, rows, k]: the tokens as
// int32, then their logits, and then their probabilities.
SPECC_EXPORT bool specc_top_k(const Kernels* kernels, int threads, const float* logits,
                              int64_t rows, int64_t size, int64_t stride, int k, float* best) {
  if (k < 1 || k > size || size > stride) return false;
  parallel_for(threads, rows, [&](int64_t row, int) {
    const float* own = logits + row * stride;
    auto* tokens = reinterpret_cast<int32_t*>(best) + row * k;
    kernels->top_k(own, size, k, tokens, best + (2 * rows + row) * k);
    for (int rank = 0; rank < k; ++rank) best[(rows + row) * k + rank] = own[tokens[rank]];
  });
  return true;
}

SPECC_EXPORT void specc_read_memory(const Kernels* kernels, int threads, const uint8_t* data,
                                    size_t bytes, int streams) {
  const size_t share = bytes / threads / 4096 * 4096;
  parallel_for(threads, threads,
               [&](int64_t i, int) { kernels->read_memory(data + i * share, share, streams); });
}

SPECC_EXPORT int64_t specc_spin_multiplies(const Kernels* kernels, int threads, int64_t tasks) {
  std::atomic<int64_t> products{0};
  parallel_for(threads, tasks,
               [&](int64_t, int) { products += kernels->spin_multiplies(100'000); });
  return products;
}
