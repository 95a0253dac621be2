// Compiles only if ort/abi.h agrees with ONNX Runtime's own header.
#include "ort/abi.h"

#include <onnxruntime_c_api.h>

using namespace specc::ort;

#define SAME_POSITION(position, name, ...) \
  static_assert(offsetof(OrtApi, name) == position * sizeof(AnyFunction));
SPECC_ORT_FUNCTIONS(SAME_POSITION)

#define SAME_FIELD(name) static_assert(offsetof(OrtCustomOp, name) == offsetof(CustomOp, name))
SAME_FIELD(GetName);
SAME_FIELD(GetExecutionProviderType);
SAME_FIELD(GetInputType);
SAME_FIELD(GetInputTypeCount);
SAME_FIELD(GetOutputType);
SAME_FIELD(GetOutputTypeCount);
SAME_FIELD(KernelDestroy);
SAME_FIELD(GetInputCharacteristic);
SAME_FIELD(GetOutputCharacteristic);
SAME_FIELD(GetInputMemoryType);
SAME_FIELD(CreateKernelV2);
SAME_FIELD(KernelComputeV2);
SAME_FIELD(GetEndVersion);

static_assert(+kFloat == +ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
static_assert(+kUint8 == +ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
static_assert(+kUint16 == +ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16);
static_assert(+kInt8 == +ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
static_assert(+kInt32 == +ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
static_assert(+kFloat16 == +ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
static_assert(+kOptional == +INPUT_OUTPUT_OPTIONAL);
static_assert(kInvalidArgument == ORT_INVALID_ARGUMENT);
