#include "plugin.h"

#include <algorithm>
#include <new>

namespace specc::tensorrt {
namespace {

using namespace nvinfer1;

enum Input {
  kQkv,
  kRotary,
  kKvPages,
  kSlots,
  kTreeMask,
  kRowStarts,
  kPrefixLens,
  kPageTable,
  kMoves,
  kInputs
};
enum Output { kAttended, kKvPagesOut, kOutputs };

const char* check_counts(int32_t inputs, int32_t outputs) {
  return inputs == kInputs && outputs == kOutputs ? nullptr : "it has 9 inputs and 2 outputs";
}

bool has_shape(const PluginTensorDesc& tensor, std::initializer_list<int64_t> shape) {
  const Dims& dims = tensor.dims;
  return std::equal(shape.begin(), shape.end(), dims.d, dims.d + std::max(dims.nbDims, 0));
}

}  // namespace

std::array<PluginField, 5> Attributes::fields() const {
  return {PluginField{"heads", &heads, PluginFieldType::kINT32, 1},
          PluginField{"kv_heads", &kv_heads, PluginFieldType::kINT32, 1},
          PluginField{"head_size", &head_size, PluginFieldType::kINT32, 1},
          PluginField{"scale", &scale, PluginFieldType::kFLOAT32, 1},
          PluginField{"window", &window, PluginFieldType::kINT32, 1}};
}

IPluginCapability* Plugin::getCapabilityInterface(PluginCapabilityType type) noexcept {
  if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
  if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
  return static_cast<IPluginV3OneCore*>(this);
}

IPluginV3* Plugin::clone() noexcept { return new (std::nothrow) Plugin(attributes_); }

IPluginV3* Plugin::attachToContext(IPluginResourceContext*) noexcept { return clone(); }

const PluginFieldCollection* Plugin::getFieldsToSerialize() noexcept { return &collection_; }

int32_t Plugin::getNbOutputs() const noexcept { return kOutputs; }

int32_t Plugin::getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                                   int32_t input_count) const noexcept {
  if (const char* error = check_counts(input_count, output_count)) return report(error);
  outputs[kAttended] = inputs[kQkv];
  outputs[kKvPagesOut] = inputs[kKvPages];
  return 0;
}

int32_t Plugin::getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*,
                                int32_t, DimsExprs* outputs, int32_t output_count,
                                IExprBuilder& builder) noexcept {
  if (const char* error = check_counts(input_count, output_count)) return report(error);
  if (inputs[kQkv].nbDims != 2) return report("qkv must be a matrix");
  outputs[kAttended] = inputs[kQkv];
  outputs[kAttended].d[1] = builder.constant(int64_t{attributes_.heads} * attributes_.head_size);
  outputs[kKvPagesOut] = inputs[kKvPages];
  return 0;
}

bool Plugin::supportsFormatCombination(int32_t index, const DynamicTensor* tensors,
                                       int32_t input_count, int32_t output_count) noexcept {
  if (check_counts(input_count, output_count)) return false;
  const DataType half = tensors[kQkv].desc.type;
  const DataType wanted = index == kRotary                     ? DataType::kFLOAT
                          : index >= kSlots && index < kInputs ? DataType::kINT32
                                                               : half;
  const Tensor& tensor = tensors[index].desc;
  return (half == DataType::kHALF || half == DataType::kBF16) && tensor.type == wanted &&
         tensor.format == TensorFormat::kLINEAR;
}

int32_t Plugin::configurePlugin(const DynamicTensor*, int32_t input_count, const DynamicTensor*,
                                int32_t output_count) noexcept {
  return report(check_counts(input_count, output_count));
}

size_t Plugin::getWorkspaceSize(const DynamicTensor*, int32_t, const DynamicTensor*,
                                int32_t) const noexcept {
  return specc_workspace_bytes();
}

int32_t Plugin::onShapeChange(const Tensor* inputs, int32_t input_count, const Tensor*,
                              int32_t output_count) noexcept {
  if (const char* error = check_counts(input_count, output_count)) return report(error);
  return report(check_shapes(inputs));
}

// The cache is not declared as an aliased output, since TensorRT may then keep a copy of it. The
// engine binds both to one address instead. A caller that does not, such as trtexec, pays a copy.
int32_t Plugin::enqueue(const Tensor* tensors, const Tensor*, const void* const* inputs,
                        void* const* outputs, void* workspace, cudaStream_t stream) noexcept {
  if (const char* error = check_shapes(tensors)) return report(error);
  TreeAttention call = sizes(tensors);
  call.qkv = static_cast<const uint16_t*>(inputs[kQkv]);
  call.rotary = static_cast<const float*>(inputs[kRotary]);
  call.kv_pages = static_cast<uint16_t*>(outputs[kKvPagesOut]);
  call.slots = static_cast<const int32_t*>(inputs[kSlots]);
  call.tree_mask = static_cast<const uint32_t*>(inputs[kTreeMask]);
  call.row_starts = static_cast<const int32_t*>(inputs[kRowStarts]);
  call.prefix_lens = static_cast<const int32_t*>(inputs[kPrefixLens]);
  call.page_table = static_cast<const int32_t*>(inputs[kPageTable]);
  call.moves = static_cast<const int32_t*>(inputs[kMoves]);
  call.output = static_cast<uint16_t*>(outputs[kAttended]);
  call.workspace = workspace;

  if (call.kv_pages != inputs[kKvPages]) {
    const size_t page_bytes = sizeof(uint16_t) * call.kv_heads * 2 * kPageSize * call.head_size;
    const cudaError_t status = cudaMemcpyAsync(
        call.kv_pages, inputs[kKvPages], call.pages * page_bytes, cudaMemcpyDeviceToDevice, stream);
    if (status != cudaSuccess) return report(cudaGetErrorString(status));
  }
  return report(specc_tree_attention(&call, stream));
}

TreeAttention Plugin::sizes(const Tensor* inputs) const {
  auto size = [&](Input input, int axis) {
    return static_cast<int32_t>(inputs[input].dims.d[axis]);
  };
  TreeAttention call{};
  call.type = inputs[kQkv].type == DataType::kHALF ? HalfType::kFp16 : HalfType::kBf16;
  call.heads = attributes_.heads;
  call.kv_heads = attributes_.kv_heads;
  call.head_size = attributes_.head_size;
  call.window = attributes_.window;
  call.scale = attributes_.scale;
  call.rotary_size = size(kRotary, 1);
  call.pages = size(kKvPages, 0);
  call.rows = size(kQkv, 0);
  call.mask_words = size(kTreeMask, 1);
  call.sequences = size(kPageTable, 0);
  call.table_width = size(kPageTable, 1);
  call.move_count = size(kMoves, 0);
  return call;
}

const char* Plugin::check_shapes(const Tensor* inputs) const {
  const TreeAttention call = sizes(inputs);
  if (!has_shape(inputs[kQkv], {call.rows, (call.heads + 2 * call.kv_heads) * call.head_size})) {
    return "qkv must be [rows, (heads + 2 kv_heads) head_size]";
  }
  if (!has_shape(inputs[kKvPages], {call.pages, call.kv_heads, 2, kPageSize, call.head_size})) {
    return "kv_pages must be [pages, kv_heads, 2, 32, head_size]";
  }
  if (!has_shape(inputs[kRotary], {call.rows, call.rotary_size}) ||
      !has_shape(inputs[kSlots], {call.rows}) ||
      !has_shape(inputs[kTreeMask], {call.rows, call.mask_words})) {
    return "rotary, slots and tree_mask must have the rows of qkv";
  }
  if (!has_shape(inputs[kPageTable], {call.sequences, call.table_width}) ||
      !has_shape(inputs[kPrefixLens], {call.sequences}) ||
      !has_shape(inputs[kRowStarts], {call.sequences + 1})) {
    return "page_table and prefix_lens must have a row a sequence, and row_starts one more";
  }
  if (!has_shape(inputs[kMoves], {call.move_count, 2})) return "moves must be pairs";
  return specc_check_attention(&call);
}

}  // namespace specc::tensorrt
