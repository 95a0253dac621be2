#include "processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace specc {
namespace {

#ifdef SPECC_EMULATE_VNNI
[[maybe_unused]] constexpr bool kEmulated = true;
#else
[[maybe_unused]] constexpr bool kEmulated = false;
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    unsigned eax, ebx, ecx, edx;
    const bool vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI;
    if ((avx512 && __builtin_cpu_supports("avx512vnni")) || kEmulated)
      sets.push_back({"avx512-vnni", &kAvx512VnniKernels});
    if (vnni || kEmulated) sets.push_back({"avx-vnni", &kAvxVnniKernels});
    if (avx512 || kEmulated) sets.push_back({"avx512", &kAvx512Kernels});
    sets.push_back({"avx2", &kAvx2Kernels});
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) sets.push_back({"neon-i8mm", &kNeonI8mmKernels});
    sets.push_back({"neon-dot", &kNeonDotKernels});
  }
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
    if (set.name == name) return set.kernels;
  }
  return nullptr;
}

}  // namespace specc
