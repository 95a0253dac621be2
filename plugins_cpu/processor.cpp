#include "processor.h"

namespace specc {

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> supported = [] {
    std::vector<InstructionSet> sets;
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef SPECC_EMULATE_AVX512
    const bool vnni = avx2;
#else
    const bool vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
    if (vnni) sets.push_back({"avx512-vnni", &kAvx512VnniKernels});
    if (avx2) sets.push_back({"avx2", &kAvx2Kernels});
#endif
    sets.push_back({"portable", &kPortableKernels});
    return sets;
  }();
  return supported;
}

const Kernels* find_kernels(const std::string& name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (set.name == name) return set.kernels;
  }
  return nullptr;
}

}  // namespace specc
