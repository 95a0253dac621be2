#include "operands.h"

#include <algorithm>
#include <climits>

namespace specc {

bool Input::accepts(Type type, Type half) const {
  if (kind == Kind::kFloat) return type == Type::kFloat;
  if (kind == Kind::kIndex) return type == Type::kInt32;
  if (kind == Kind::kWeights && type == Type::kInt32) return true;
  if (kind == Kind::kCache && type == Type::kInt8) return true;
  return type == half && (half == Type::kFp16 || half == Type::kBf16);
}

std::vector<Input> Operator::listed(const Attributes& attributes) const {
  // A node of format 7 or older states no outputs, and has no optional input.
  const int omitted = attributes.outputs ? attributes.omitted : ~0;
  std::vector<Input> own;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool is_omitted = inputs[i].role == Input::kOptional && omitted >> i & 1;
    if (!is_omitted && !(inputs[i].is_late && omitted >= 0)) own.push_back(inputs[i]);
  }
  return own;
}

Operands::Operands(const Operator& op, const Node& node)
    : node_(node), listed_(op.listed(node.attributes)) {
  const int count = listed_.size();
  require(node.input_count == count, "it must have " + std::to_string(count) + " inputs");
  if (!error_.empty()) return;
  for (int i = count - 1; i >= 0; --i) {
    if (listed_[i].kind == Kind::kHalf) half_ = node.inputs[i].type;
  }
  for (int i = 0; i < count; ++i) {
    const Tensor& tensor = node.inputs[i];
    const std::string name = listed_[i].name;
    require(listed_[i].accepts(tensor.type, half_), name + " has the wrong type");
    require(reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0, name + " is not aligned");
    require(tensor.rank >= 1 && tensor.rank <= 5 &&
                std::all_of(tensor.shape, tensor.shape + tensor.rank,
                            [](int64_t size) { return size >= 0 && size <= INT_MAX; }),
            name + " has the wrong shape");
  }
}

void Operands::require(bool condition, const std::string& rule) {
  if (!condition && error_.empty()) error_ = rule;
}

const Tensor* Operands::find(const std::string& name) const {
  for (size_t i = 0; i < listed_.size(); ++i) {
    if (listed_[i].name == name) return &node_.inputs[i];
  }
  return nullptr;
}

int Operands::size(const std::string& name, int axis) const {
  const Tensor* tensor = find(name);
  if (!tensor || axis >= tensor->rank || axis < -tensor->rank) return 0;
  return tensor->shape[axis < 0 ? tensor->rank + axis : axis];
}

Operands::Pointer Operands::get(const std::string& name, const std::vector<int64_t>& shape) {
  const Tensor* tensor = find(name);
  if (tensor &&
      !std::equal(shape.begin(), shape.end(), tensor->shape, tensor->shape + tensor->rank)) {
    std::string sizes;
    for (const int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
    require(false, name + " must be [" + sizes + "]");
  }
  return {tensor ? tensor->data : nullptr};
}

Operands::Pointer Operands::output(int64_t width) {
  require(width > 0 && output_width(node_.attributes) == width,
          "outputs must be " + std::to_string(width) + ", and positive");
  return {node_.output};
}

}  // namespace specc
