// Tree attention over the paged cache.
//
// A query's scores are lined up by position in the text before the softmax, and its values are
// summed in that order. So the result does not depend on where the prefix ends, on which slots the
// tail occupies, or on the other queries.
#pragma once

#include "kernels/lanes.h"

namespace specc {
namespace {

// One KV head of the cache. Within a page, values are [entry, head_size], and keys are transposed
// in runs of kLanes entries, [run, head_size, kLanes], so that one register scores many keys.
template <class Element>
struct HeadCache {
  const Attention& op;
  int64_t kv_head;

  Element* keys_of_page(int64_t page) const {
    return static_cast<Element*>(op.kv_pages) +
           (page * op.kv_heads + kv_head) * 2 * op.page_size * op.head_size;
  }
  Element* key(int64_t page, int64_t entry) const {
    return keys_of_page(page) + (entry - entry % kLanes) * op.head_size + entry % kLanes;
  }
  Element* value(int64_t page, int64_t entry) const {
    return keys_of_page(page) + (op.page_size + entry) * op.head_size;
  }
  Element* key(int32_t slot) const { return key(slot / op.page_size, slot % op.page_size); }
  Element* value(int32_t slot) const { return value(slot / op.page_size, slot % op.page_size); }
};

SPECC_INLINE const float* head_of(const Attention& op, int64_t row, int64_t head) {
  return op.qkv + (row * (op.heads + 2 * op.kv_heads) + head) * op.head_size;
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

template <class Isa, class Element>
void update_cache(const Attention& op, int64_t kv_head) {
  const HeadCache<Element> cache{op, kv_head};
  for (int64_t m = 0; m < op.move_count; ++m) {
    const int32_t from = op.moves[2 * m], to = op.moves[2 * m + 1];
    const Element* old_key = cache.key(from);
    Element* new_key = cache.key(to);
    for (int64_t i = 0; i < op.head_size; ++i) new_key[i * kLanes] = old_key[i * kLanes];
    std::memmove(cache.value(to), cache.value(from), op.head_size * sizeof(Element));
  }
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.slots[row] < 0) continue;
    float rotated[kMaxHeadSize];
    rotate(op, row, head_of(op, row, op.heads + kv_head), rotated);
    const float* new_value = head_of(op, row, op.heads + op.kv_heads + kv_head);
    Element *key = cache.key(op.slots[row]), *value = cache.value(op.slots[row]);
    for (int64_t i = 0; i < op.head_size; i += kLanes) {
      Element narrow[kLanes];
      Lanes<Isa>::load(rotated + i).store(narrow);
      for (int lane = 0; lane < kLanes; ++lane) key[(i + lane) * kLanes] = narrow[lane];
      Lanes<Isa>::load(new_value + i).store(value + i);
    }
  }
}

template <class Isa, class Element>
class QueryGroup {
 public:
  QueryGroup(const Attention& op, const AttentionTask& task, float* scratch)
      : op_(op),
        task_(task),
        cache_{op, task.kv_head},
        size_(op.head_size),
        stride_(score_stride(task.extent)),
        first_(outside_window(task.shared) / kLanes * kLanes),
        queries_(scratch),
        sums_(queries_ + task.count * size_),
        scores_(sums_ + task.count * size_) {}

  void attend() {
    std::memset(sums_, 0, task_.count * (size_ + stride_) * sizeof(float));
    for (int q = 0; q < task_.count; ++q) {
      const Query query = task_.queries[q];
      rotate(op_, query.row, head_of(op_, query.row, query.head), queries_ + q * size_);
    }
    score_keys();
    float totals[kQueriesPerTask];
    for (int q = 0; q < task_.count; ++q) totals[q] = softmax_numerators(q);
    add_shared_values();
    for (int q = 0; q < task_.count; ++q) {
      add_own_values(q);
      const Query query = task_.queries[q];
      float* output = op_.output + (query.row * op_.heads + query.head) * size_;
      for (int64_t i = 0; i < size_; ++i) output[i] = sums_[q * size_ + i] / totals[q];
    }
  }

 private:
  using L = Lanes<Isa>;
  // Pages are scattered, so the hardware cannot guess what is read next.
  static constexpr int kEntriesAhead = 2 * kLanes;

  const Element* key(uint32_t entry) const {
    const uint32_t page_size = op_.page_size;
    return cache_.key(task_.pages[entry / page_size], entry % page_size);
  }
  const Element* value(uint32_t entry) const {
    const uint32_t page_size = op_.page_size;
    return cache_.value(task_.pages[entry / page_size], entry % page_size);
  }

  // How many of the positions that its mask shows a query are too old for it.
  int64_t outside_window(int64_t seen) const {
    return op_.window > 0 ? larger<int64_t>(seen - op_.window, 0) : 0;
  }

  // Calls visit(entry, position) for what query q sees beyond the shared entries, in order.
  template <class Visit>
  int64_t for_each_own_entry(int q, const Visit& visit) const {
    const int32_t* mask = op_.tree_mask + task_.queries[q].row * op_.mask_words;
    int64_t position = task_.shared;
    for (int64_t bit = task_.shared - task_.prefix; bit < task_.extent - task_.prefix; ++bit) {
      if (mask[bit / 32] >> bit % 32 & 1) visit(task_.prefix + bit, position++);
    }
    return position;
  }

  void score_keys() {
    for (int64_t entry = first_; entry < task_.extent; entry += kLanes) {
      const int64_t ahead = entry + kEntriesAhead;
      const Element* next = ahead < task_.extent ? key(ahead) : value(0);
      const Element* keys = key(entry);
      for_each_tile<Isa::kFloatTileRows>(0, task_.count, [&](int q, auto tile) {
        multiply_add<Isa, tile.value>(scores_ + q * stride_ + entry, stride_, queries_ + q * size_,
                                      size_, keys, kLanes, size_, q == 0 ? next : nullptr);
      });
    }
  }

  // Replaces query q's scores by unnormalised weights in position order, and returns their sum.
  float softmax_numerators(int q) {
    float* scores = scores_ + q * stride_;
    const int64_t seen = for_each_own_entry(
        q, [&](int64_t entry, int64_t position) { scores[position] = scores[entry]; });
    L::all(kMinusInfinity).store(scores + seen);
    for (int64_t i = first_; i < outside_window(seen); ++i) scores[i] = kMinusInfinity;
    const int64_t padded = (seen + kLanes - 1) / kLanes * kLanes;
    const L peak = L::all(largest_of<Isa>(scores + first_, padded - first_)),
            scale = L::all(op_.scale);
    L total = L::all(0);
    for (int64_t i = first_; i < padded; i += kLanes) {
      const L weight = ((L::load(scores + i) - peak) * scale).exp();
      weight.store(scores + i);
      total = total + weight;
    }
    return total.sum();
  }

  template <int Rows>
  SPECC_INLINE void add_values(int q, int64_t position, const Element* values, int64_t count,
                               const Element* next = nullptr) {
    for (int64_t i = 0; i < size_; i += kLanes) {
      multiply_add<Isa, Rows>(sums_ + q * size_ + i, size_, scores_ + q * stride_ + position,
                              stride_, values + i, size_, count, next ? next + i : nullptr);
    }
  }

  void add_shared_values() {
    for (int64_t entry = first_; entry < task_.shared; entry += kLanes) {
      const int64_t ahead = entry + kEntriesAhead;
      const Element* next = ahead < task_.extent ? value(ahead) : nullptr;
      const Element* values = value(entry);
      const int64_t count = smaller<int64_t>(kLanes, task_.shared - entry);
      for_each_tile<Isa::kFloatTileRows>(0, task_.count, [&](int q, auto tile) {
        add_values<tile.value>(q, entry, values, count, q == 0 ? next : nullptr);
      });
    }
  }

  void add_own_values(int q) {
    for_each_own_entry(
        q, [&](int64_t entry, int64_t position) { add_values<1>(q, position, value(entry), 1); });
  }

  const Attention& op_;
  const AttentionTask& task_;
  const HeadCache<Element> cache_;
  const int64_t size_, stride_;
  const int64_t first_;  // no query sees an entry before it
  float *const queries_, *const sums_, *const scores_;
};

template <class Isa, class Element>
void attend(const Attention& op, const AttentionTask& task, float* scratch) {
  QueryGroup<Isa, Element>(op, task, scratch).attend();
}

template <class Isa, class Element>
constexpr CacheKernels cache_kernels() {
  return {update_cache<Isa, Element>, attend<Isa, Element>};
}

}  // namespace
}  // namespace specc
