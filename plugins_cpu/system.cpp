#include "system.h"

#include <cstddef>
#include <cstdint>

#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#include <signal.h>
#include <unistd.h>
#endif

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__) && defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__linux__) && defined(__x86_64__)
#include <sys/syscall.h>
#define SPECC_MAY_HAVE_AMX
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

// The requests of arch_prctl, which older headers lack, and the number of the tiles' state.
[[maybe_unused]] constexpr long kSupportedStates = 0x1021, kRequestState = 0x1023, kTileData = 18;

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
#ifdef __APPLE__  // macOS starts to save those registers only once a thread uses them.
  if (has("hw.optional.avx512f")) saved |= kSavesZmm;
#endif
  const Leaf extended(7, 0);
  Features found;
  found.avx2 = all(saved, kSavesYmm) && extended.ebx & bit_AVX2;
  found.avx_vnni = found.avx2 && extended.eax >= 1 && Leaf(7, 1).eax & bit_AVXVNNI;
  found.avx512 = found.avx2 && all(saved, kSavesZmm) &&
                 all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  found.avx512_vnni = found.avx512 && extended.ecx & bit_AVX512VNNI;
#ifdef SPECC_MAY_HAVE_AMX
  constexpr unsigned kAmxTilesAndBytes = 3 << 24;
  uint64_t states = 0;
  found.amx = found.avx512_vnni && all(extended.edx, kAmxTilesAndBytes) &&
              syscall(SYS_arch_prctl, kSupportedStates, &states) == 0 && states >> kTileData & 1;
#endif
  // It is measured only on AMD's Zen 5, whose family is 0xF + 0xB.
  found.streams_faster =
      Leaf(0, 0).ebx == signature_AMD_ebx && (Leaf(1, 0).eax >> 20 & 0xFF) == 0xB;
  return found;
}
#endif

std::atomic<Mapping*> mappings{nullptr};

#ifndef _WIN32  // Windows lets nobody shorten a mapped file.
struct sigaction earlier_action;

void on_bus_error(int number, siginfo_t* info, void* context) {
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  for (const Mapping* mapping = mappings; mapping; mapping = mapping->next) {
    if (address < mapping->begin || address >= mapping->end) continue;
    static std::atomic<bool> reported{false};
    while (reported.exchange(true)) pause();  // All the pool's threads can fault at once.
    const std::string& line = mapping->last_words;
    [[maybe_unused]] const auto written = write(STDERR_FILENO, line.data(), line.size());
    _exit(1);
  }
  if (earlier_action.sa_flags & SA_SIGINFO)
    return earlier_action.sa_sigaction(number, info, context);
  sigaction(number, &earlier_action, nullptr);
  raise(number);
}

int catch_bus_errors() {
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  return sigaction(SIGBUS, &action, &earlier_action);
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
  found.neon_dot = true;  // Every Arm Mac has it.
  found.neon_i8mm = has("hw.optional.arm.FEAT_I8MM");
#elif defined(__aarch64__) && defined(_WIN32)
  found.neon_dot = IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
#endif
  return found;
}

bool request_amx() {
#ifdef SPECC_MAY_HAVE_AMX
  return syscall(SYS_arch_prctl, kRequestState, kTileData) == 0;
#else
  return false;
#endif
}

void after_fork([[maybe_unused]] void (*in_child)()) {
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, in_child);
#endif
}

Mapping* watch_mapping(const void* begin, size_t size, const char* last_words) {
#ifndef _WIN32
  [[maybe_unused]] static const int once = catch_bus_errors();
#endif
  Mapping* mapping = mappings;
  while (mapping && mapping->taken.exchange(true)) mapping = mapping->next;
  if (!mapping) {
    mapping = new Mapping;
    mapping->next = mappings;
    while (!mappings.compare_exchange_weak(mapping->next, mapping)) continue;
  }
  mapping->last_words = last_words;
  mapping->begin = reinterpret_cast<uintptr_t>(begin);
  mapping->end = mapping->begin + size;
  return mapping;
}

void forget_mapping(Mapping* mapping) {
  mapping->end = 0;
  mapping->taken = false;
}

}  // namespace specc
