// Reads a node's inputs by name, and keeps the first thing that is wrong with them.
#pragma once

#include <string>

#include "table.h"

namespace specc {

class Operands {
 public:
  struct Pointer {
    void* data;
    template <class T>
    operator T*() const {
      return static_cast<T*>(data);
    }
  };

  Operands(const Operator& op, const Node& node);

  const Node& node() const { return node_; }
  Type half() const { return half_; }
  const std::string& error() const { return error_; }
  void require(bool condition, const std::string& rule);

  // Returns null for an input that the node leaves out.
  const Tensor* find(const std::string& name) const;
  // A negative axis counts from the end. It returns 0 if there is no such input or axis.
  int size(const std::string& name, int axis) const;
  // Requires this shape, and returns the input's address, or null if it is left out.
  Pointer get(const std::string& name, const std::vector<int64_t>& shape);
  Pointer output(int64_t width);

 private:
  const Node& node_;
  const std::vector<Input> listed_;
  Type half_ = Type::kFp16;
  std::string error_;
};

}  // namespace specc
