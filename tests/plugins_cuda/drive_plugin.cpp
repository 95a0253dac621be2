// Runs a node through its plugin, with the calls that TensorRT makes on the way from a network to a
// plan and to a context. It returns null, or the check that failed.
#include <NvInferRuntime.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "api.h"

#define CHECK(condition) \
  if (!(condition)) return #condition

using namespace nvinfer1;

namespace {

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

PluginTensorDesc described(const specc::Tensor& tensor) {
  const DataType types[] = {DataType::kHALF, DataType::kBF16, DataType::kFLOAT, DataType::kINT32,
                            DataType::kINT8};
  Dims dims{tensor.rank, {}};
  std::copy_n(tensor.shape, tensor.rank, dims.d);
  return {dims, types[static_cast<int>(tensor.type)], TensorFormat::kLINEAR, 1};
}

}  // namespace

struct Field {
  const char* name;
  int32_t is_float, bits;
};

using GetCreators = IPluginCreatorInterface* const*(int32_t&);

// `outputs` are the tensors that the graph expects, so a state's may lie apart from its input.
SPECC_EXPORT const char* drive(GetCreators* get_creators, const specc::Node* node,
                               const Field* given, int field_count, const specc::Tensor* outputs,
                               int output_count, size_t workspace_bytes, void* stream) {
  IPluginCreatorV3One* creator = nullptr;
  int32_t creator_count = 0;
  for (auto* const* each = get_creators(creator_count); creator_count-- > 0; ++each) {
    auto* own = static_cast<IPluginCreatorV3One*>(*each);
    if (std::strcmp(own->getPluginName(), node->name) == 0) creator = own;
  }
  CHECK(creator);
  std::vector<PluginField> fields;
  for (const Field* field = given; field < given + field_count; ++field) {
    const auto type = field->is_float ? PluginFieldType::kFLOAT32 : PluginFieldType::kINT32;
    fields.emplace_back(field->name, &field->bits, type, 1);
  }
  const PluginFieldCollection collection{field_count, fields.data()};
  using Owned = std::unique_ptr<IPluginV3>;
  const Owned created(creator->createPlugin("", &collection, TensorRTPhase::kBUILD));
  CHECK(created);
  const Owned plugin(created->clone());

  const int count = node->input_count;
  Constants constants;
  std::vector<PluginTensorDesc> tensors;
  std::vector<DynamicPluginTensorDesc> ranges;
  std::vector<DataType> types;
  std::vector<DimsExprs> shapes(count + output_count);
  std::vector<void*> addresses;
  for (int i = 0; i < count + output_count; ++i) {
    const specc::Tensor& tensor = i < count ? node->inputs[i] : outputs[i - count];
    const PluginTensorDesc& own = tensors.emplace_back(described(tensor));
    ranges.push_back({own, own.dims, own.dims, own.dims});
    types.push_back(i < count ? own.type : DataType::kBOOL);
    addresses.push_back(tensor.data);
    for (int axis = 0; i < count && axis < tensor.rank; ++axis) {
      shapes[i].d[shapes[i].nbDims++] = constants.constant(tensor.shape[axis]);
    }
  }
  auto& building = build(*plugin);
  CHECK(building.getNbOutputs() == output_count);
  CHECK(building.getOutputDataTypes(&types[count], output_count, &types[0], count) == 0);
  CHECK(building.getOutputShapes(&shapes[0], count, nullptr, 0, &shapes[count], output_count,
                                 constants) == 0);
  for (int i = 0; i < count + output_count; ++i) {
    CHECK(types[i] == tensors[i].type && shapes[i].nbDims == tensors[i].dims.nbDims);
    for (int axis = 0; axis < shapes[i].nbDims; ++axis) {
      CHECK(shapes[i].d[axis]->getConstantValue() == tensors[i].dims.d[axis]);
    }
    auto retyped = ranges, repacked = ranges;
    retyped[i].desc.type = types[i] == DataType::kFLOAT ? DataType::kHALF : DataType::kFLOAT;
    repacked[i].desc.format = TensorFormat::kCHW2;
    CHECK(building.supportsFormatCombination(i, ranges.data(), count, output_count));
    CHECK(!building.supportsFormatCombination(i, retyped.data(), count, output_count));
    CHECK(!building.supportsFormatCombination(i, repacked.data(), count, output_count));
  }
  CHECK(building.configurePlugin(&ranges[0], count, &ranges[count], output_count) == 0);
  CHECK(building.getWorkspaceSize(&ranges[0], count, &ranges[count], output_count) ==
        workspace_bytes);

  const Owned loaded(
      creator->createPlugin("", runtime(*plugin).getFieldsToSerialize(), TensorRTPhase::kRUNTIME));
  const Owned attached(runtime(*loaded).attachToContext(nullptr));
  auto& running = runtime(*attached);
  CHECK(running.onShapeChange(&tensors[0], count, &tensors[count], output_count) == 0);
  CHECK(running.enqueue(&tensors[0], &tensors[count], &addresses[0], &addresses[count],
                        node->workspace, static_cast<cudaStream_t>(stream)) == 0);
  return nullptr;
}
