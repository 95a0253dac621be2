// Finds the kernels that this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace specc {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Lists the supported instruction sets, the default first. There is always at least one.
const std::vector<InstructionSet>& instruction_sets();

// Returns null unless this processor runs the named instruction set.
const Kernels* find_kernels(const std::string& name);

}  // namespace specc
