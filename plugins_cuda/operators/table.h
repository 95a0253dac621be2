// The table of operators. TensorRT's plugins and the torch back end both work from it.
#pragma once

#include <vector>

#include "api.h"

namespace specc {

// A node's half type is fp16 or bf16, and is that of its first kHalf input.
enum class Kind { kHalf, kFloat, kIndex, kWeights, kCache };

struct Input {
  const char* name;
  Kind kind;
  enum { kNeeded, kOptional, kState } role = kNeeded;  // The operator updates a state in place.
  bool is_late = false;  // The first nodes with `omitted` lack it, and have no bit for it.

  bool accepts(Type type, Type half) const;
};

class Operands;

struct Operator {
  const char* name;
  // It checks the operands, and then measures the workspace or launches the kernels.
  const char* (*run)(Operands& operands, size_t* workspace_bytes, void* stream);
  std::vector<Input> inputs;

  // Returns the inputs that a node with these attributes lists, in order.
  std::vector<Input> listed(const Attributes& attributes) const;
};

const std::vector<Operator>& operators();

// Returns the width of a node's first output. Older graphs' attention nodes do not state it.
inline int output_width(const Attributes& attributes) {
  return attributes.outputs ? attributes.outputs : attributes.heads * attributes.head_size;
}

}  // namespace specc
