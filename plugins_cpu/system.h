// Everything that differs between operating systems.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

#ifdef _WIN32
#define SPECC_EXPORT extern "C" __declspec(dllexport)
#else
#define SPECC_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace specc {

// The features that both the processor and the operating system support.
struct Features {
  bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false, amx = false;
  bool neon_dot = false, neon_i8mm = false;
  bool streams_faster = false;  // Whether non-temporal prefetches raise its bandwidth.
};

Features processor_features();

// Linux lets a process use AMX only once it has asked. It may refuse.
bool request_amx();

void after_fork(void (*in_child)());

// A mapped file. Reading a page that the file has lost raises SIGBUS, and the process then prints
// `last_words` and exits with 1. A signal handler walks these, so they are reused and never freed.
struct Mapping {
  std::atomic<bool> taken{true};
  std::atomic<uintptr_t> begin{0}, end{0};
  std::string last_words;
  Mapping* next = nullptr;
};

Mapping* watch_mapping(const void* begin, size_t size, const char* last_words);
void forget_mapping(Mapping* mapping);

}  // namespace specc
