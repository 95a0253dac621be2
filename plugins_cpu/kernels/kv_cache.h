// The paged KV cache: where a key or a value lies, and how a call writes it.
#pragma once

#include "kernels/lanes.h"

namespace specc {
namespace {

// One KV head of the cache. A page holds its keys and then its values. Values are
// [entry, head_size], and keys are transposed in runs of kLanes entries, [run, head_size, kLanes],
// so that one register scores many keys. In int8, each half ends with a float scale for each entry.
template <class Element>
struct HeadCache {
  static constexpr bool kScaled = sizeof(Element) == 1;
  enum Part { kKeys, kValues };

  const Attention& op;
  int64_t kv_head;

  Element* start(Part part, int64_t page) const {
    const int64_t width = op.head_size + (kScaled ? kKvScaleBytes : 0);
    return static_cast<Element*>(op.kv_pages) +
           ((page * op.kv_heads + kv_head) * 2 + part) * op.page_size * width;
  }
  Element* key(int64_t page, int64_t entry) const {
    return start(kKeys, page) + (entry - entry % kLanes) * op.head_size + entry % kLanes;
  }
  Element* value(int64_t page, int64_t entry) const {
    return start(kValues, page) + entry * op.head_size;
  }
  float* scale(Part part, int64_t page, int64_t entry) const {
    return reinterpret_cast<float*>(start(part, page) + op.page_size * op.head_size) + entry;
  }
  Element* key(int32_t slot) const { return key(slot / op.page_size, slot % op.page_size); }
  Element* value(int32_t slot) const { return value(slot / op.page_size, slot % op.page_size); }
  float* scale(Part part, int32_t slot) const {
    return scale(part, slot / op.page_size, slot % op.page_size);
  }
};

SPECC_INLINE const float* head_of(const Attention& op, int64_t row, int64_t head) {
  return op.qkv + (row * (op.heads + (op.shared ? 0 : 2 * op.kv_heads)) + head) * op.head_size;
}

SPECC_INLINE void rotate(const Attention& op, int64_t row, const float* __restrict from,
                         float* __restrict to) {
  const int64_t half = op.rotary_size / 2;
  const float *cos = op.rotary + row * op.rotary_size, *sin = cos + half;
  for (int64_t i = 0; i < half; ++i) {
    to[i] = from[i] * cos[i] - from[i + half] * sin[i];
    to[i + half] = from[i + half] * cos[i] + from[i] * sin[i];
  }
  for (int64_t i = op.rotary_size; i < op.head_size; ++i) to[i] = from[i];
}

// Rounds one head's key or value to the cache's type, and returns its scale.
template <class Isa, class Element>
float narrow(const float* from, int64_t size, Element* to) {
  using L = Lanes<Isa>;
  if constexpr (HeadCache<Element>::kScaled) {
    L sizes = L::all(0), zeros = L::all(0);  // `zeros` keeps a NaN, which `max` may drop.
    for (int64_t i = 0; i < size; i += kLanes) {
      const L x = L::load(from + i);
      sizes = max(sizes, max(x, L::all(0) - x));
      zeros = zeros + (x - x);
    }
    const float scale = sizes.largest() / 127 + zeros.sum();
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    for (int64_t i = 0; i < size; ++i) {
      const float rounded = from[i] * inverse + kRounder;
      to[i] = static_cast<Element>(load_as<int32_t>(&rounded));
    }
    return scale;
  } else {
    for (int64_t i = 0; i < size; i += kLanes) L::load(from + i).store(to + i);
    return 1;
  }
}

template <class Isa, class Element>
void update_cache(const Attention& op, int64_t kv_head) {
  using Cache = HeadCache<Element>;
  const Cache cache{op, kv_head};
  for (int64_t m = 0; m < op.move_count; ++m) {
    const int32_t from = op.moves[2 * m], to = op.moves[2 * m + 1];
    const Element* old_key = cache.key(from);
    Element* new_key = cache.key(to);
    for (int64_t i = 0; i < op.head_size; ++i) new_key[i * kLanes] = old_key[i * kLanes];
    std::memmove(cache.value(to), cache.value(from), op.head_size * sizeof(Element));
    if constexpr (Cache::kScaled) {
      *cache.scale(Cache::kKeys, to) = *cache.scale(Cache::kKeys, from);
      *cache.scale(Cache::kValues, to) = *cache.scale(Cache::kValues, from);
    }
  }
  for (int64_t row = 0; row < op.rows; ++row) {
    const int32_t slot = op.slots[row];
    if (slot < 0) continue;
    float rotated[kMaxHeadSize];
    Element narrowed[kMaxHeadSize];
    rotate(op, row, head_of(op, row, op.heads + kv_head), rotated);
    const float* value = head_of(op, row, op.heads + op.kv_heads + kv_head);
    [[maybe_unused]] const float key_scale = narrow<Isa>(rotated, op.head_size, narrowed);
    [[maybe_unused]] const float value_scale = narrow<Isa>(value, op.head_size, cache.value(slot));
    Element* key = cache.key(slot);
    for (int64_t i = 0, size = op.head_size; i < size; ++i) key[i * kLanes] = narrowed[i];
    if constexpr (Cache::kScaled) {
      *cache.scale(Cache::kKeys, slot) = key_scale;
      *cache.scale(Cache::kValues, slot) = value_scale;
    }
  }
}

}  // namespace
}  // namespace specc
