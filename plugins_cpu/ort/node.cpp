#include "ort/node.h"

#include <memory>

#include "require.h"

namespace specc::ort {

Api api;

void check(Status* status) {
  if (!status) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::runtime_error(message);
}

template <class T, class Get>
static T attribute(Get get, const KernelInfo* info, const char* name, std::optional<T> if_absent) {
  T value;
  Status* status = get(info, name, &value);
  if (status && if_absent) {
    api.ReleaseStatus(status);
    return *if_absent;
  }
  check(status);
  return value;
}

int64_t Attributes::integer(const char* name, std::optional<int64_t> if_absent) const {
  return attribute(api.KernelInfoGetAttribute_int64, info_, name, if_absent);
}

float Attributes::real(const char* name, std::optional<float> if_absent) const {
  return attribute(api.KernelInfoGetAttribute_float, info_, name, if_absent);
}

std::string Attributes::text(const char* name) const {
  char value[64];
  size_t size = sizeof value;
  check(api.KernelInfoGetAttribute_string(info_, name, value, &size));
  return value;
}

Tensor Call::input(size_t index, Shape shape) const {
  const Port& port = inputs_[index];
  size_t count;
  const Value* value = nullptr;
  check(api.KernelContext_GetInputCount(context_, &count));
  if (index < count) check(api.KernelContext_GetInput(context_, index, &value));
  require(value || port.presence == kOptional, port.name, " is missing");
  Tensor tensor;
  if (!value) return tensor;

  TypeAndShape* info;
  check(api.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<TypeAndShape, void (*)(TypeAndShape*)> owner(
      info, api.ReleaseTensorTypeAndShapeInfo);
  size_t rank;
  check(api.GetDimensionsCount(info, &rank));
  require(rank == shape.size(), port.name, " has ", rank, " dimensions, not ", shape.size());
  check(api.GetDimensions(info, tensor.shape.data(), rank));
  for (size_t axis = 0; axis < rank; ++axis) {
    const int64_t expected = shape.begin()[axis];
    require(expected == kAnySize || tensor.shape[axis] == expected, port.name, " has size ",
            tensor.shape[axis], " on axis ", axis, ", not ", expected);
  }
  check(api.GetTensorElementType(info, &tensor.type));
  require(port.type == kAny || tensor.type == port.type, port.name, " has the wrong element type");
  check(api.GetTensorMutableData(value, &tensor.data));
  tensor.present = true;
  return tensor;
}

void* Call::output(size_t index, Shape shape) const {
  Value* value = nullptr;
  void* data;
  check(api.KernelContext_GetOutput(context_, index, shape.begin(), shape.size(), &value));
  require(value, "output ", index, " is missing");
  check(api.GetTensorMutableData(value, &data));
  return data;
}

}  // namespace specc::ort
