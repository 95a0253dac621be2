// The few parts of ONNX Runtime's C interface that the operators use; its wheel ships no headers.
// The interface is an append-only table of functions, so a position in it never changes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specc::ort {

constexpr uint32_t kApiVersion = 17;
constexpr int kInvalidArgument = 2;

struct Status;
struct Value;
struct TypeAndShape;
struct KernelInfo;
struct KernelContext;
struct Domain;
struct SessionOptions;
struct CustomOp;

enum Type : int {
  kAny = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt32 = 6,
  kFloat16 = 10
};
enum Presence : int { kRequired = 0, kOptional = 1 };

// X(position, name, result, parameters...)
// clang-format off
#define SPECC_ORT_FUNCTIONS(X) \
  X(0, CreateStatus, Status*, int, const char*) \
  X(2, GetErrorMessage, const char*, const Status*) \
  X(26, CreateCustomOpDomain, Status*, const char*, Domain**) \
  X(27, CustomOpDomain_Add, Status*, Domain*, const CustomOp*) \
  X(28, AddCustomOpDomain, Status*, SessionOptions*, Domain*) \
  X(51, GetTensorMutableData, Status*, const Value*, void**) \
  X(60, GetTensorElementType, Status*, const TypeAndShape*, Type*) \
  X(61, GetDimensionsCount, Status*, const TypeAndShape*, size_t*) \
  X(62, GetDimensions, Status*, const TypeAndShape*, int64_t*, size_t) \
  X(65, GetTensorTypeAndShape, Status*, const Value*, TypeAndShape**) \
  X(85, KernelInfoGetAttribute_float, Status*, const KernelInfo*, const char*, float*) \
  X(86, KernelInfoGetAttribute_int64, Status*, const KernelInfo*, const char*, int64_t*) \
  X(87, KernelInfoGetAttribute_string, Status*, const KernelInfo*, const char*, char*, size_t*) \
  X(88, KernelContext_GetInputCount, Status*, const KernelContext*, size_t*) \
  X(90, KernelContext_GetInput, Status*, const KernelContext*, size_t, const Value**) \
  X(91, KernelContext_GetOutput, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**) \
  X(93, ReleaseStatus, void, Status*) \
  X(99, ReleaseTensorTypeAndShapeInfo, void, TypeAndShape*) \
  X(238, GetSessionConfigEntry, Status*, const SessionOptions*, const char*, char*, size_t*)
// clang-format on

using AnyFunction = void (*)();

struct ApiBase {
  const AnyFunction* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct Api {
#define SPECC_DECLARE(position, name, Result, ...) Result (*name)(__VA_ARGS__);
  SPECC_ORT_FUNCTIONS(SPECC_DECLARE)
#undef SPECC_DECLARE

  static Api from_table(const AnyFunction* table) {
#define SPECC_LOOK_UP(position, name, ...) reinterpret_cast<decltype(Api::name)>(table[position]),
    return {SPECC_ORT_FUNCTIONS(SPECC_LOOK_UP)};
#undef SPECC_LOOK_UP
  }
};

struct CustomOp {
  uint32_t version;
  AnyFunction CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  Type (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  Type (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  AnyFunction KernelCompute;
  void (*KernelDestroy)(void*);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  AnyFunction GetVariadicInputMinArity;
  AnyFunction GetVariadicInputHomogeneity;
  AnyFunction GetVariadicOutputMinArity;
  AnyFunction GetVariadicOutputHomogeneity;
  Status* (*CreateKernelV2)(const CustomOp*, const void* api, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  AnyFunction InferOutputShapeFn;
  AnyFunction GetStartVersion;
  AnyFunction GetEndVersion;
};

}  // namespace specc::ort
