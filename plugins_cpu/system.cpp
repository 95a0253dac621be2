#include "system.h"

#include <cstddef>
#include <cstdint>

#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#endif

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__) && defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace specc {
namespace {

#ifdef __APPLE__
[[maybe_unused]] bool has(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}
#endif

#ifdef __x86_64__
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  Leaf(int leaf, int part) { __get_cpuid_count(leaf, part, &eax, &ebx, &ecx, &edx); }
};

bool all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// __builtin_cpu_supports needs a run-time library that Clang lacks on some systems.
Features x86_features() {
  constexpr unsigned kSavesYmm = 0x06, kSavesZmm = 0xE6;
  if (!all(Leaf(1, 0).ecx, bit_OSXSAVE | bit_FMA | bit_F16C)) return {};
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
#ifdef __APPLE__  // it starts to save those registers once a thread uses them
  if (has("hw.optional.avx512f")) saved |= kSavesZmm;
#endif
  const Leaf extended(7, 0);
  Features found;
  found.avx2 = all(saved, kSavesYmm) && extended.ebx & bit_AVX2;
  found.avx_vnni = found.avx2 && extended.eax >= 1 && Leaf(7, 1).eax & bit_AVXVNNI;
  found.avx512 = found.avx2 && all(saved, kSavesZmm) &&
                 all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  found.avx512_vnni = found.avx512 && extended.ecx & bit_AVX512VNNI;
  return found;
}
#endif

}  // namespace

Features processor_features() {
  Features found;
#if defined(__x86_64__)
  found = x86_features();
#elif defined(__aarch64__) && defined(__linux__)
  found.neon_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  found.neon_i8mm = found.neon_dot && getauxval(AT_HWCAP2) & HWCAP2_I8MM;
#elif defined(__aarch64__) && defined(__APPLE__)
  found.neon_dot = true;  // every Mac has it
  found.neon_i8mm = has("hw.optional.arm.FEAT_I8MM");
#elif defined(__aarch64__) && defined(_WIN32)
  found.neon_dot = IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
#endif
  return found;
}

void after_fork([[maybe_unused]] void (*in_child)()) {
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, in_child);
#endif
}

}  // namespace specc
