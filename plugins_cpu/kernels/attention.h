// Tree attention over the paged cache.
//
// A query's scores are lined up by position in the text before the softmax, and its values are
// summed in that order. So the result does not depend on where the prefix ends, on which slots the
// tail occupies, or on the other queries.
#pragma once

#include "kernels/activations.h"
#include "kernels/kv_cache.h"

namespace specc {
namespace {

// Prefetches the next few pages while the present ones are read, a cache line from each in turn.
// The hardware cannot predict scattered pages, and a core reads several streams faster than one.
struct Lookahead {
  static constexpr int kPages = 4;
  const void* pages[kPages];
  size_t requested = 0;

  // Call it once for each Bytes that are read.
  template <int Bytes>
  SPECC_INLINE void keep_pace() {
    const size_t turn = requested / Bytes;
    prefetch(pages[turn % kPages], turn / kPages * Bytes, Bytes);
    requested += Bytes;
  }
};

template <class Isa, class Element>
class QueryGroup {
 public:
  QueryGroup(const Attention& op, const AttentionTask& task, float* scratch)
      : op_(op),
        task_(task),
        cache_{op, task.kv_head},
        size_(op.head_size),
        stride_(score_stride(task.extent)),
        first_(outside_window(task.shared - most_lookahead()) / kLanes * kLanes),
        queries_(scratch),
        sums_(queries_ + task.count * size_),
        scores_(sums_ + task.count * size_) {}

  void attend() {
    std::memset(sums_, 0, task_.count * size_ * sizeof(float));
    for (int q = 0; q < task_.count; ++q) {
      const Query query = task_.queries[q];
      float rotated[kMaxHeadSize];
      rotate(op_, query.row, head_of(op_, query.row, query.head), rotated);
      for (int64_t i = 0; i < size_; ++i) queries_[i * task_.count + q] = rotated[i];
    }
    score_keys();
    float totals[kQueriesPerTask];
    scale_scores(Cache::kKeys, task_.extent);
    for (int q = 0; q < task_.count; ++q) totals[q] = softmax_numerators(q);
    scale_scores(Cache::kValues, task_.shared);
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
  using Cache = HeadCache<Element>;
  static constexpr int kRunBytes = kLanes * sizeof(Element);

  // Each row of weights needs an address of its own, and more of those would spill.
  static constexpr int kValueTileRows = Isa::kFloatTileRows < 6 ? Isa::kFloatTileRows : 6;

  // With few queries, a tile takes more columns, so that no sum waits for the one before it.
  static constexpr int columns_for(int queries) {
    return queries * 4 <= Isa::kWideTileSums ? 4 : queries * 2 <= Isa::kWideTileSums ? 2 : 1;
  }

  const Element* key(uint32_t entry) const {
    const uint32_t page_size = op_.page_size;
    return cache_.key(task_.pages[entry / page_size], entry % page_size);
  }
  const Element* value(uint32_t entry) const {
    const uint32_t page_size = op_.page_size;
    return cache_.value(task_.pages[entry / page_size], entry % page_size);
  }

  const float* scale(typename Cache::Part part, uint32_t entry) const {
    const uint32_t page_size = op_.page_size;
    return cache_.scale(part, task_.pages[entry / page_size], entry % page_size);
  }

  // An entry's scale multiplies its score, which is less work than multiplying its integers.
  void scale_scores(typename Cache::Part part, int64_t end) {
    if constexpr (Cache::kScaled) {
      for (int64_t first = first_; first < end; first += kLanes) {
        const L scales = L::load(scale(part, first), end - first, 1);
        for (int q = 0; q < task_.count; ++q) {
          float* scores = scores_ + q * stride_ + first;
          (L::load(scores) * scales).store(scores);
        }
      }
    }
  }

  int64_t lookahead(int q) const { return op_.lookahead ? op_.lookahead[task_.queries[q].row] : 0; }

  int64_t most_lookahead() const {
    int64_t most = 0;
    for (int q = 0; op_.lookahead && q < task_.count; ++q) most = larger(most, lookahead(q));
    return most;
  }

  // Returns how many of the `seen` positions lie before a query's sliding window.
  int64_t outside_window(int64_t seen) const {
    return op_.window > 0 ? larger<int64_t>(seen - op_.window, 0) : 0;
  }

  // Calls visit(entry, position) for what query q sees beyond the shared entries, in order.
  template <class Visit>
  int64_t for_each_own_entry(int q, const Visit& visit) const {
    const int32_t* mask = op_.tree_mask + task_.queries[q].row * op_.mask_words;
    int64_t position = task_.shared;
    const int64_t first = task_.shared - task_.prefix, end = task_.extent - task_.prefix;
    for (int64_t word = first / 32; word * 32 < end; ++word) {
      uint32_t bits = mask[word] & (word == first / 32 ? ~0u << first % 32 : ~0u);
      for (; bits; bits &= bits - 1)
        visit(task_.prefix + word * 32 + __builtin_ctz(bits), position++);
    }
    return position;
  }

  // Calls visit(first, end, lookahead) for the entries of each page in [first_, end).
  template <bool Keys, class Visit>
  SPECC_INLINE void for_each_page(int64_t end, const Visit& visit) const {
    const int64_t size = op_.page_size, span = Lookahead::kPages * size;
    for (int64_t start = first_ / size * size; start < end; start += span) {
      Lookahead ahead;
      for (int p = 0; p < Lookahead::kPages; ++p) {
        const int64_t next = start + span + p * size;
        // The first values follow the last keys.
        ahead.pages[p] =
            next < end ? (Keys ? key(next) : value(next))
                       : value(smaller(Keys ? first_ + p * size : end, end - 1) / size * size);
      }
      for (int64_t page = start; page < smaller(start + span, end); page += size) {
        visit(larger(page, first_), smaller(page + size, end), ahead);
      }
    }
  }

  void score_keys() {
    for_each_page<true>(task_.extent, [&](int64_t first, int64_t end, Lookahead& ahead) {
      const Element* keys = key(first);
      if constexpr (Cache::kScaled) {
        prefetch(scale(Cache::kKeys, first), 0, 2 * kCacheLine);
        prefetch(scale(Cache::kValues, first), 0, 2 * kCacheLine);
      }
      for_each_tile<Isa::kFloatTileRows>(0, task_.count, [&](int q, auto rows) {
        constexpr int kRows = rows.value, kMostRuns = columns_for(kRows) > 1 ? 2 : 1;
        for_each_tile<kMostRuns>(0, (end - first + kLanes - 1) / kLanes, [&](int run, auto runs) {
          constexpr int kRuns = runs.value;
          multiply_add<Isa, kRows, kRuns, true>(
              scores_ + q * stride_ + first + run * kLanes, stride_, size_,
              [queries = queries_ + q, count = task_.count](int r, int64_t i) {
                return queries[i * count + r];
              },
              [&](int64_t i, int column) {
                if (q == 0 && column == 0) ahead.keep_pace<kRuns * kRunBytes>();
                return keys + ((run + column) * size_ + i) * kLanes;
              });
        });
      });
    });
  }

  // Replaces query q's scores by unnormalised weights in position order, and returns their sum.
  float softmax_numerators(int q) {
    float* scores = scores_ + q * stride_;
    const int64_t seen = for_each_own_entry(
        q, [&](int64_t entry, int64_t position) { scores[position] = scores[entry]; });
    if (op_.softcap > 0) {
      softcap_all<Isa>(scores + first_, seen - first_, op_.softcap / op_.scale, scores + first_);
    }
    L::all(kMinusInfinity).store(scores + seen);
    const int64_t oldest = outside_window(seen - lookahead(q));
    for (int64_t i = first_; i < oldest; ++i) scores[i] = kMinusInfinity;
    const int64_t padded = (seen + kLanes - 1) / kLanes * kLanes;
    const L peak = L::all(largest_of<Isa>(scores + first_, padded - first_)),
            scale = L::all(op_.scale);
    L total = L::all(0);
    for (int64_t i = first_; i < padded; i += kLanes) {
      const L weight = ((L::load(scores + i) - peak) * scale).exp();
      weight.store(scores + i);
      total = total + weight;
    }
    if (!op_.sinks) return total.sum();
    return total.sum() + (L::all(op_.sinks[task_.queries[q].head]) - peak * scale).exp().largest();
  }

  template <int Rows, bool Prefetches = false>
  SPECC_INLINE void add_values(int q, int64_t position, const Element* values, int64_t count,
                               Lookahead* ahead = nullptr) {
    for_each_tile<columns_for(Rows)>(0, size_ / kLanes, [&](int first, auto columns) {
      constexpr int kColumns = columns.value;
      multiply_add<Isa, Rows, kColumns>(
          sums_ + q * size_ + first * kLanes, size_, count,
          [weights = scores_ + q * stride_ + position, stride = stride_](int r, int64_t i) {
            return weights[r * stride + i];
          },
          [&](int64_t i, int column) {
            if (Prefetches && column == 0) ahead->keep_pace<kColumns * kRunBytes>();
            return values + i * size_ + (first + column) * kLanes;
          });
    });
  }

  void add_shared_values() {
    for_each_page<false>(task_.shared, [&](int64_t first, int64_t end, Lookahead& ahead) {
      if (first >= end) return;
      const Element* values = value(first);
      for_each_tile<kValueTileRows>(0, task_.count, [&](int q, auto rows) {
        if (q == 0) return add_values<rows.value, true>(q, first, values, end - first, &ahead);
        add_values<rows.value>(q, first, values, end - first);
      });
    });
  }

  void add_own_values(int q) {
    for_each_own_entry(q, [&](int64_t entry, int64_t position) {
      if (Cache::kScaled) scores_[q * stride_ + position] *= *scale(Cache::kValues, entry);
      add_values<1>(q, position, value(entry), 1);
    });
  }

  const Attention& op_;
  const AttentionTask& task_;
  const Cache cache_;
  const int64_t size_, stride_;
  const int64_t first_;   // No query sees an entry before this one.
  float* const queries_;  // [head_size, count], so that one address serves a whole tile.
  float *const sums_, *const scores_;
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
