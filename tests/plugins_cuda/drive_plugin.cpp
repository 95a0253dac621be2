// Drives the plugin as TensorRT does, after getting it from the real library's registry.
// Each function returns null, or the check that failed.
#include <NvInferRuntime.h>

#include <deque>
#include <memory>
#include <vector>

#include "kernels/api.h"

#define CHECK(condition) \
  if (!(condition)) return #condition

using namespace nvinfer1;

namespace {

IPluginCreatorV3One* creator;

struct Constant final : IDimensionExpr, apiv::VDimensionExpr {
  int64_t value;
  explicit Constant(int64_t value) : value(value) { mImpl = this; }
  bool isConstant() const override { return true; }
  int64_t getConstantValue() const override { return value; }
  bool isSizeTensor() const override { return false; }
};

// TensorRT makes its own only inside a build.
struct Constants final : IExprBuilder, apiv::VExprBuilder {
  using Expression = const IDimensionExpr;
  std::deque<Constant> made;
  Constants() { mImpl = this; }
  Expression* constant(int64_t value) override { return &made.emplace_back(value); }
  Expression* operation(DimensionOperation, Expression&, Expression&) override { return nullptr; }
  Expression* declareSizeTensor(int32_t, Expression&, Expression&) override { return nullptr; }
};

template <class Part>
Part& part(IPluginV3& plugin, PluginCapabilityType type) {
  return *static_cast<Part*>(plugin.getCapabilityInterface(type));
}
auto& build(IPluginV3& plugin) {
  return part<IPluginV3OneBuild>(plugin, PluginCapabilityType::kBUILD);
}
auto& runtime(IPluginV3& plugin) {
  return part<IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME);
}

std::unique_ptr<IPluginV3> create(const specc::TreeAttention& call, int field_count = 5) {
  const PluginField fields[] = {{"scale", &call.scale, PluginFieldType::kFLOAT32, 1},
                                {"window", &call.window, PluginFieldType::kINT32, 1},
                                {"head_size", &call.head_size, PluginFieldType::kINT32, 1},
                                {"kv_heads", &call.kv_heads, PluginFieldType::kINT32, 1},
                                {"heads", &call.heads, PluginFieldType::kINT32, 1}};
  const PluginFieldCollection collection{field_count, fields};
  return std::unique_ptr<IPluginV3>(creator->createPlugin("", &collection, TensorRTPhase::kBUILD));
}

// The way from a network, through a plan, to an execution context.
std::unique_ptr<IPluginV3> create_for_context(const specc::TreeAttention& call) {
  const std::unique_ptr<IPluginV3> cloned(create(call)->clone());
  const std::unique_ptr<IPluginV3> loaded(
      creator->createPlugin("", runtime(*cloned).getFieldsToSerialize(), TensorRTPhase::kRUNTIME));
  return std::unique_ptr<IPluginV3>(runtime(*loaded).attachToContext(nullptr));
}

// The nine inputs, then the two outputs.
std::vector<PluginTensorDesc> tensors_of(const specc::TreeAttention& c) {
  const DataType half = c.type == specc::HalfType::kFp16 ? DataType::kHALF : DataType::kBF16;
  const DataType index = DataType::kINT32;
  const Dims cache{5, {c.pages, c.kv_heads, 2, 32, c.head_size}};
  std::vector<PluginTensorDesc> tensors;
  for (const auto& [dims, type] : std::vector<std::pair<Dims, DataType>>{
           {{2, {c.rows, (c.heads + 2 * c.kv_heads) * c.head_size}}, half},
           {{2, {c.rows, c.rotary_size}}, DataType::kFLOAT},
           {cache, half},
           {{1, {c.rows}}, index},
           {{2, {c.rows, c.mask_words}}, index},
           {{1, {c.sequences + 1}}, index},
           {{1, {c.sequences}}, index},
           {{2, {c.sequences, c.table_width}}, index},
           {{2, {c.move_count, 2}}, index},
           {{2, {c.rows, c.heads * c.head_size}}, half},
           {cache, half}}) {
    tensors.push_back({dims, type, TensorFormat::kLINEAR, 1});
  }
  return tensors;
}

}  // namespace

SPECC_EXPORT const char* load(const char* library) {
  CHECK(getPluginRegistry()->loadLibrary(library));
  creator = static_cast<IPluginCreatorV3One*>(
      getPluginRegistry()->getCreator("TreeAttention", "1", "specc"));
  CHECK(creator && creator->getFieldNames()->nbFields == 5);
  return nullptr;
}

SPECC_EXPORT const char* check_attributes(const specc::TreeAttention* call) {
  CHECK(create(*call));
  CHECK(!create(*call, 4));
  const auto plugin = create_for_context(*call);
  const PluginField* saved = runtime(*plugin).getFieldsToSerialize()->fields;
  auto integer = [&](int i) { return *static_cast<const int32_t*>(saved[i].data); };
  CHECK(integer(0) == call->heads && integer(1) == call->kv_heads && integer(2) == call->head_size);
  CHECK(*static_cast<const float*>(saved[3].data) == call->scale && integer(4) == call->window);
  return nullptr;
}

SPECC_EXPORT const char* check_formats(const specc::TreeAttention* call) {
  const auto plugin = create(*call);
  std::vector<DynamicPluginTensorDesc> tensors;
  std::vector<DataType> types;
  for (const auto& tensor : tensors_of(*call)) {
    tensors.push_back({tensor, {}, {}, {}});
    types.push_back(tensor.type);
  }
  DataType results[2];
  CHECK(build(*plugin).getOutputDataTypes(results, 2, types.data(), 9) == 0);
  CHECK(results[0] == types[9] && results[1] == types[10]);
  for (int i = 0; i < 11; ++i) {
    auto retyped = tensors, repacked = tensors;
    retyped[i].desc.type = types[i] == DataType::kFLOAT ? DataType::kHALF : DataType::kFLOAT;
    repacked[i].desc.format = TensorFormat::kCHW2;
    CHECK(build(*plugin).supportsFormatCombination(i, tensors.data(), 9, 2));
    CHECK(!build(*plugin).supportsFormatCombination(i, retyped.data(), 9, 2));
    CHECK(!build(*plugin).supportsFormatCombination(i, repacked.data(), 9, 2));
  }
  return nullptr;
}

SPECC_EXPORT const char* check_shapes(const specc::TreeAttention* call) {
  const auto plugin = create(*call);
  const auto tensors = tensors_of(*call);
  Constants constants;
  DimsExprs shapes[11]{};
  for (int i = 0; i < 9; ++i) {
    shapes[i].nbDims = tensors[i].dims.nbDims;
    for (int axis = 0; axis < shapes[i].nbDims; ++axis)
      shapes[i].d[axis] = constants.constant(tensors[i].dims.d[axis]);
  }
  CHECK(build(*plugin).getOutputShapes(shapes, 9, nullptr, 0, shapes + 9, 2, constants) == 0);
  for (int i = 9; i < 11; ++i) {
    CHECK(shapes[i].nbDims == tensors[i].dims.nbDims);
    for (int axis = 0; axis < shapes[i].nbDims; ++axis)
      CHECK(shapes[i].d[axis]->getConstantValue() == tensors[i].dims.d[axis]);
  }

  CHECK(runtime(*plugin).onShapeChange(tensors.data(), 9, &tensors[9], 2) == 0);
  CHECK(runtime(*plugin).onShapeChange(tensors.data(), 8, &tensors[9], 2) != 0);
  for (int i = 0; i < 9; ++i) {
    auto wrong = tensors;
    ++wrong[i].dims.d[i == 2 || i == 8];  // the first axis of these two is free
    CHECK(runtime(*plugin).onShapeChange(wrong.data(), 9, &wrong[9], 2) != 0);
  }
  return nullptr;
}

// Reads the cache from `past`, which is either call->kv_pages or an array to leave as it is.
SPECC_EXPORT const char* enqueue(const specc::TreeAttention* call, const void* past) {
  const auto plugin = create_for_context(*call);
  const auto tensors = tensors_of(*call);
  const void* inputs[] = {call->qkv,         call->rotary,     past,
                          call->slots,       call->tree_mask,  call->row_starts,
                          call->prefix_lens, call->page_table, call->moves};
  void* outputs[] = {call->output, call->kv_pages};
  CHECK(runtime(*plugin).enqueue(&tensors[0], &tensors[9], inputs, outputs, call->workspace,
                                 nullptr) == 0);
  return nullptr;
}
