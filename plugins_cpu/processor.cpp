#include "processor.h"

#include "system.h"

namespace specc {
namespace {

#ifdef SPECC_EMULATE_VNNI
[[maybe_unused]] constexpr bool kEmulated = true;
#else
[[maybe_unused]] constexpr bool kEmulated = false;
#endif

#if defined(__x86_64__)
const Kernels* with_amx() {
  static Kernels kernels = kAvx512VnniKernels;
  kernels.int4_s64.multiply = kAmxKernels.int4_s64;
  kernels.int8_g64.multiply = kAmxKernels.int8_g64;
  kernels.int8_g256.multiply = kAmxKernels.int8_g256;
  return &kernels;
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
  [[maybe_unused]] const Features has = processor_features();
#if defined(__x86_64__)
  const bool emulated = kEmulated && has.avx2;
  if (has.avx512_vnni || emulated) sets.push_back({"avx512-vnni", &kAvx512VnniKernels});
  // It is not the default, since it has run only under emulation.
  if (has.amx || emulated) sets.push_back({"amx", with_amx()});
  if (has.avx_vnni || emulated) sets.push_back({"avx-vnni", &kAvxVnniKernels});
  if (has.avx512 || emulated) sets.push_back({"avx512", &kAvx512Kernels});
  if (has.avx2) sets.push_back({"avx2", &kAvx2Kernels});
#elif defined(__aarch64__)
  if (has.neon_i8mm) sets.push_back({"neon-i8mm", &kNeonI8mmKernels});
  if (has.neon_dot) sets.push_back({"neon-dot", &kNeonDotKernels});
#endif
  sets.push_back({"portable", &kPortableKernels});
  return sets;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> supported = detect();
  return supported;
}

const Kernels* find_kernels(const std::string& name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (set.name == name && (name != "amx" || kEmulated || request_amx())) return set.kernels;
  }
  return nullptr;
}

}  // namespace specc
