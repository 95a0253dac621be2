// The one adapter that makes each operator of operators/table.cpp a TensorRT plugin.
#pragma once

#include <NvInferRuntime.h>

#include "operators/table.h"

namespace specc::tensorrt {

// The ONNX parser matches these to a node's plugin_version and plugin_namespace.
constexpr const char *kVersion = "1", *kNamespace = "specc";

// Returns a field for each attribute. The fields point into `attributes`.
std::vector<nvinfer1::PluginField> fields_of(const Attributes& attributes);

// Logs an error, if there is one, and returns TensorRT's status for it.
int32_t report(const char* error);

class Plugin final : public nvinfer1::IPluginV3,
                     public nvinfer1::IPluginV3OneCore,
                     public nvinfer1::IPluginV3OneBuild,
                     public nvinfer1::IPluginV3OneRuntime {
  using DataType = nvinfer1::DataType;
  using DimsExprs = nvinfer1::DimsExprs;
  using DynamicTensor = nvinfer1::DynamicPluginTensorDesc;
  using Described = nvinfer1::PluginTensorDesc;

 public:
  Plugin(const Operator& op, const Attributes& attributes);
  Plugin(const Plugin&) = delete;

  IPluginCapability* getCapabilityInterface(nvinfer1::PluginCapabilityType type) noexcept override;
  IPluginV3* clone() noexcept override;

  const char* getPluginName() const noexcept override { return operator_.name; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }

  int32_t getNbOutputs() const noexcept override { return sources_.size(); }
  int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                             int32_t input_count) const noexcept override;
  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t,
                          DimsExprs* outputs, int32_t output_count,
                          nvinfer1::IExprBuilder& builder) noexcept override;
  bool supportsFormatCombination(int32_t index, const DynamicTensor* tensors, int32_t input_count,
                                 int32_t output_count) noexcept override;
  int32_t configurePlugin(const DynamicTensor* inputs, int32_t input_count, const DynamicTensor*,
                          int32_t output_count) noexcept override;
  size_t getWorkspaceSize(const DynamicTensor* inputs, int32_t input_count, const DynamicTensor*,
                          int32_t) const noexcept override;

  int32_t onShapeChange(const Described* inputs, int32_t input_count, const Described*,
                        int32_t output_count) noexcept override;
  int32_t enqueue(const Described* described, const Described*, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override;
  IPluginV3* attachToContext(nvinfer1::IPluginResourceContext*) noexcept override;
  const nvinfer1::PluginFieldCollection* getFieldsToSerialize() noexcept override;

 private:
  const char* check_counts(int32_t inputs, int32_t outputs) const;
  const char* check(const std::vector<Tensor>& inputs, size_t& workspace_bytes) const;

  const Operator& operator_;
  const Attributes attributes_;
  const std::vector<Input> inputs_ = operator_.listed(attributes_);
  const std::vector<nvinfer1::PluginField> fields_ = fields_of(attributes_);
  const nvinfer1::PluginFieldCollection collection_{static_cast<int32_t>(fields_.size()),
                                                    fields_.data()};
  // For each output, the input whose type it has: the first in the half type, and then the states.
  std::vector<int> sources_;
};

}  // namespace specc::tensorrt
