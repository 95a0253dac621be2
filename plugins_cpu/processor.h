// Which kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace specc {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Fastest first; never empty.
const std::vector<InstructionSet>& instruction_sets();

// Null unless this processor runs the named instruction set.
const Kernels* find_kernels(const std::string& name);

}  // namespace specc
