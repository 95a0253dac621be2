#pragma once

#include "launch.h"
#include "ort/node.h"
#include "require.h"

namespace specc::ort {

class TreeAttentionOperator {
 public:
  static constexpr const char* kName = "TreeAttention";
  static constexpr Port kInputs[] = {{"qkv", kFloat},
                                     {"rotary", kFloat},
                                     {"kv_pages", kAny},
                                     {"slots", kInt32},
                                     {"tree_mask", kInt32},
                                     {"row_starts", kInt32},
                                     {"prefix_lens", kInt32},
                                     {"page_table", kInt32},
                                     {"moves", kInt32},
                                     {"sinks", kFloat, kOptional},
                                     {"lookahead", kInt32, kOptional}};
  static constexpr Type kOutputs[] = {kFloat, kAny};

  TreeAttentionOperator(const Attributes& attributes, const Settings& settings, bool shared = false)
      : settings_(settings),
        shared_(shared),
        bidirectional_(attributes.integer("bidirectional", 0)),
        heads_(attributes.integer("heads")),
        kv_heads_(attributes.integer("kv_heads")),
        head_size_(attributes.integer("head_size")),
        window_(attributes.integer("window", 0)),
        scale_(attributes.real("scale")),
        softcap_(attributes.real("softcap", 0)) {
    require(kv_heads_ > 0 && heads_ > 0 && heads_ <= INT16_MAX && heads_ % kv_heads_ == 0,
            "heads must be a multiple of kv_heads");
    require(head_size_ > 0 && head_size_ <= kMaxHeadSize && head_size_ % kLanes == 0,
            "head_size must be a multiple of ", kLanes, ", up to ", kMaxHeadSize);
    require(scale_ > 0, "scale must be positive");
    require(window_ >= 0, "window cannot be negative");
  }

  void compute(const Call& call) const {
    const Tensor qkv =
        call.input(0, {kAnySize, (heads_ + (shared_ ? 0 : 2 * kv_heads_)) * head_size_});
    const int64_t rows = qkv.shape[0];
    const Tensor rotary = call.input(1, {rows, kAnySize});
    const Tensor cache = call.input(2, {kAnySize, kv_heads_, 2, kAnySize, kAnySize});
    const Tensor mask = call.input(4, {rows, kAnySize});
    const Tensor prefix_lens = call.input(6, {kAnySize});
    const int64_t count = prefix_lens.shape[0], pages = cache.shape[0], page_size = cache.shape[3];
    const Tensor page_table = call.input(7, {count, kAnySize});
    const Tensor moves = call.input(8, {kAnySize, 2});
    require(rotary.shape[1] % 2 == 0 && rotary.shape[1] <= head_size_,
            "rotary must have an even width of at most head_size");
    require(cache.type == kFloat || cache.type == kFloat16 || cache.type == kInt8,
            "kv_pages must be float, float16 or int8");
    const int64_t width = head_size_ + (cache.type == kInt8 ? kKvScaleBytes : 0);
    require(cache.shape[4] == width, "kv_pages has size ", cache.shape[4], " on axis 4, not ",
            width);
    require(page_size > 0 && page_size % kLanes == 0, "page size must be a multiple of ", kLanes);
    require(shared_ || call.output(1, {pages, kv_heads_, 2, page_size, width}) == cache.data,
            "kv_pages is updated in place: bind its input and output to one buffer");

    Attention op;
    op.qkv = qkv.as<float>();
    op.rotary = rotary.as<float>();
    op.kv_pages = cache.data;
    op.slots = call.input(3, {rows}).as<int32_t>();
    op.tree_mask = mask.as<int32_t>();
    op.moves = moves.as<int32_t>();
    op.output = static_cast<float*>(call.output(0, {rows, heads_ * head_size_}));
    op.rows = rows;
    op.heads = heads_;
    op.kv_heads = kv_heads_;
    op.head_size = head_size_;
    op.rotary_size = rotary.shape[1];
    op.page_size = page_size;
    op.mask_words = mask.shape[1];
    op.move_count = moves.shape[0];
    op.window = window_;
    op.scale = scale_;
    op.softcap = softcap_;
    op.shared = shared_;
    op.sinks = call.input(9, {heads_}).as<float>();
    const Sequences sequences{call.input(5, {count + 1}).as<int32_t>(),
                              prefix_lens.as<int32_t>(),
                              page_table.as<int32_t>(),
                              count,
                              page_table.shape[1],
                              pages};
    std::vector<int32_t> masks;
    if (bidirectional_) op.tree_mask = (masks = last_rows_masks(op, sequences)).data();
    op.lookahead = call.input(10, {rows, 1}).as<int32_t>();
    if (op.lookahead) op.tree_mask = (masks = masks_with_lookahead(op)).data();
    const Kernels& kernels = *settings_.kernels;
    const CacheKernels& chosen = cache.type == kFloat  ? kernels.fp32_cache
                                 : cache.type == kInt8 ? kernels.int8_cache
                                                       : kernels.fp16_cache;
    launch_attention(chosen, op, sequences, settings_.threads);
  }

 private:
  Settings settings_;
  bool shared_, bidirectional_;
  int64_t heads_, kv_heads_, head_size_, window_;
  float scale_, softcap_;
};

// Attends with queries alone to a cache that another layer writes. That layer also makes the moves.
class SharedAttentionOperator : public TreeAttentionOperator {
 public:
  static constexpr const char* kName = "SharedAttention";
  static constexpr Type kOutputs[] = {kFloat};

  SharedAttentionOperator(const Attributes& attributes, const Settings& settings)
      : TreeAttentionOperator(attributes, settings, /*shared=*/true) {}
};

}  // namespace specc::ort
