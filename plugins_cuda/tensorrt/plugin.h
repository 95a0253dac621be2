// TreeAttention as a TensorRT plugin: it checks types and shapes, and calls the kernel.
#pragma once

#include <NvInferRuntime.h>

#include <array>

#include "kernels/api.h"

namespace specc::tensorrt {

// The ONNX parser matches these to the node's op_type, plugin_version and plugin_namespace.
constexpr const char *kName = "TreeAttention", *kVersion = "1", *kNamespace = "specc";

struct Attributes {
  int32_t heads = 0, kv_heads = 0, head_size = 0, window = 0;
  float scale = 0;

  // The fields point into this object.
  std::array<nvinfer1::PluginField, 5> fields() const;
};

// Logs an error, if there is one, and returns TensorRT's status for it.
int32_t report(const char* error);

class Plugin final : public nvinfer1::IPluginV3,
                     public nvinfer1::IPluginV3OneCore,
                     public nvinfer1::IPluginV3OneBuild,
                     public nvinfer1::IPluginV3OneRuntime {
  using DataType = nvinfer1::DataType;
  using DimsExprs = nvinfer1::DimsExprs;
  using DynamicTensor = nvinfer1::DynamicPluginTensorDesc;
  using Tensor = nvinfer1::PluginTensorDesc;

 public:
  explicit Plugin(const Attributes& attributes) : attributes_(attributes) {}
  Plugin(const Plugin&) = delete;

  IPluginCapability* getCapabilityInterface(nvinfer1::PluginCapabilityType type) noexcept override;
  IPluginV3* clone() noexcept override;

  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }

  int32_t getNbOutputs() const noexcept override;
  int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                             int32_t input_count) const noexcept override;
  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t,
                          DimsExprs* outputs, int32_t output_count,
                          nvinfer1::IExprBuilder& builder) noexcept override;
  bool supportsFormatCombination(int32_t index, const DynamicTensor* tensors, int32_t input_count,
                                 int32_t output_count) noexcept override;
  int32_t configurePlugin(const DynamicTensor*, int32_t input_count, const DynamicTensor*,
                          int32_t output_count) noexcept override;
  size_t getWorkspaceSize(const DynamicTensor*, int32_t, const DynamicTensor*,
                          int32_t) const noexcept override;

  int32_t onShapeChange(const Tensor* inputs, int32_t input_count, const Tensor*,
                        int32_t output_count) noexcept override;
  int32_t enqueue(const Tensor* tensors, const Tensor*, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override;
  IPluginV3* attachToContext(nvinfer1::IPluginResourceContext*) noexcept override;
  const nvinfer1::PluginFieldCollection* getFieldsToSerialize() noexcept override;

 private:
  TreeAttention sizes(const Tensor* inputs) const;
  const char* check_shapes(const Tensor* inputs) const;

  const Attributes attributes_;
  const std::array<nvinfer1::PluginField, 5> fields_ = attributes_.fields();
  const nvinfer1::PluginFieldCollection collection_{5, fields_.data()};
};

}  // namespace specc::tensorrt
