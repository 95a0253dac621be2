#include "plugin.h"

#include <algorithm>
#include <new>

#include "kernels/calls.h"

namespace specc::tensorrt {
namespace {

using namespace nvinfer1;

Type type_of(DataType type) {
  switch (type) {
    case DataType::kHALF:
      return Type::kFp16;
    case DataType::kBF16:
      return Type::kBf16;
    case DataType::kFLOAT:
      return Type::kFloat;
    case DataType::kINT32:
      return Type::kInt32;
    case DataType::kINT8:
      return Type::kInt8;
    default:
      return static_cast<Type>(-1);  // No input accepts it.
  }
}

Tensor tensor_of(DataType type, const Dims& dims, const void* data = nullptr) {
  Tensor tensor{const_cast<void*>(data), type_of(type), dims.nbDims, {}};
  std::copy_n(dims.d, std::clamp(dims.nbDims, 0, 5), tensor.shape);
  return tensor;
}

std::vector<Tensor> largest(const DynamicPluginTensorDesc* inputs, int32_t count) {
  std::vector<Tensor> tensors;
  for (int i = 0; i < count; ++i) tensors.push_back(tensor_of(inputs[i].desc.type, inputs[i].max));
  return tensors;
}

size_t bytes_of(const Tensor& state) {
  size_t bytes = state.type == Type::kFloat ? 4 : state.type == Type::kInt8 ? 1 : 2;
  for (int axis = 0; axis < state.rank; ++axis) bytes *= state.shape[axis];
  return bytes;
}

}  // namespace

std::vector<PluginField> fields_of(const Attributes& own) {
  auto integer = [](const char* name, const int32_t& value) {
    return PluginField{name, &value, PluginFieldType::kINT32, 1};
  };
  auto real = [](const char* name, const float& value) {
    return PluginField{name, &value, PluginFieldType::kFLOAT32, 1};
  };
  return {integer("omitted", own.omitted),
          integer("outputs", own.outputs),
          integer("activation", own.activation),
          integer("heads", own.heads),
          integer("kv_heads", own.kv_heads),
          integer("head_size", own.head_size),
          integer("window", own.window),
          integer("bidirectional", own.bidirectional),
          integer("chosen", own.chosen),
          integer("normalize", own.normalize),
          integer("fp4", own.fp4),
          integer("key_heads", own.key_heads),
          integer("value_heads", own.value_heads),
          integer("key_size", own.key_size),
          integer("value_size", own.value_size),
          real("scale", own.scale),
          real("softcap", own.softcap),
          real("epsilon", own.epsilon),
          real("share_epsilon", own.share_epsilon)};
}

Plugin::Plugin(const Operator& op, const Attributes& attributes)
    : operator_(op), attributes_(attributes) {
  auto is_half = [](const Input& input) { return input.kind == Kind::kHalf; };
  sources_.push_back(std::find_if(inputs_.begin(), inputs_.end(), is_half) - inputs_.begin());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_[i].role == Input::kState) sources_.push_back(i);
  }
}

IPluginCapability* Plugin::getCapabilityInterface(PluginCapabilityType type) noexcept {
  if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
  if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
  return static_cast<IPluginV3OneCore*>(this);
}

IPluginV3* Plugin::clone() noexcept { return new (std::nothrow) Plugin(operator_, attributes_); }

IPluginV3* Plugin::attachToContext(IPluginResourceContext*) noexcept { return clone(); }

const PluginFieldCollection* Plugin::getFieldsToSerialize() noexcept { return &collection_; }

int32_t Plugin::getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                                   int32_t input_count) const noexcept {
  if (const char* error = check_counts(input_count, output_count)) return report(error);
  for (int i = 0; i < output_count; ++i) outputs[i] = inputs[sources_[i]];
  return 0;
}

int32_t Plugin::getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*,
                                int32_t, DimsExprs* outputs, int32_t output_count,
                                IExprBuilder& builder) noexcept {
  if (const char* error = check_counts(input_count, output_count)) return report(error);
  if (inputs[0].nbDims < 1) return report("the first input must have rows");
  outputs[0] = {2, {inputs[0].d[0], builder.constant(output_width(attributes_))}};
  for (int i = 1; i < output_count; ++i) outputs[i] = inputs[sources_[i]];
  return 0;
}

bool Plugin::supportsFormatCombination(int32_t index, const DynamicTensor* tensors,
                                       int32_t input_count, int32_t output_count) noexcept {
  if (check_counts(input_count, output_count)) return false;
  const Described& own = tensors[index].desc;
  if (own.format != TensorFormat::kLINEAR) return false;
  if (index >= input_count) return own.type == tensors[sources_[index - input_count]].desc.type;
  // Only the tensors up to `index` are settled, so one before the first half is its own measure.
  const DataType half = tensors[std::min(sources_[0], index)].desc.type;
  return inputs_[index].accepts(type_of(own.type), type_of(half));
}

// No plan may be built unless the largest call is sound, since that call sizes the workspace.
int32_t Plugin::configurePlugin(const DynamicTensor* inputs, int32_t input_count,
                                const DynamicTensor*, int32_t output_count) noexcept {
  if (const char* error = check_counts(input_count, output_count)) return report(error);
  size_t bytes = 0;
  return report(check(largest(inputs, input_count), bytes));
}

size_t Plugin::getWorkspaceSize(const DynamicTensor* inputs, int32_t input_count,
                                const DynamicTensor*, int32_t) const noexcept {
  size_t bytes = 0;
  report(check(largest(inputs, input_count), bytes));
  return bytes;
}

int32_t Plugin::onShapeChange(const Described* inputs, int32_t input_count, const Described*,
                              int32_t output_count) noexcept {
  if (const char* error = check_counts(input_count, output_count)) return report(error);
  std::vector<Tensor> tensors;
  for (int i = 0; i < input_count; ++i)
    tensors.push_back(tensor_of(inputs[i].type, inputs[i].dims));
  size_t bytes = 0;
  return report(check(tensors, bytes));
}

// A state is not declared as an aliased output, since TensorRT may then keep a copy of it. The
// engine binds both to one address instead. A caller that does not, such as trtexec, pays a copy.
int32_t Plugin::enqueue(const Described* described, const Described*, const void* const* inputs,
                        void* const* outputs, void* workspace, cudaStream_t stream) noexcept {
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    tensors.push_back(tensor_of(described[i].type, described[i].dims, inputs[i]));
  }
  for (size_t i = 1; i < sources_.size(); ++i) {
    Tensor& state = tensors[sources_[i]];
    if (state.data == outputs[i]) continue;
    if (report(launch(Copy{outputs[i], state.data, bytes_of(state)}, stream))) return -1;
    state.data = outputs[i];
  }
  const int32_t count = tensors.size();
  const Node node{operator_.name, attributes_, tensors.data(), count, outputs[0], workspace};
  return report(specc_run_node(&node, stream));
}

const char* Plugin::check_counts(int32_t inputs, int32_t outputs) const {
  const bool fits = inputs == static_cast<int32_t>(inputs_.size()) && outputs == getNbOutputs();
  return fits ? nullptr : "a node has the wrong number of inputs or outputs";
}

const char* Plugin::check(const std::vector<Tensor>& inputs, size_t& workspace_bytes) const {
  const int32_t count = inputs.size();
  const Node node{operator_.name, attributes_, inputs.data(), count, nullptr, nullptr};
  return specc_check_node(&node, &workspace_bytes);
}

}  // namespace specc::tensorrt
