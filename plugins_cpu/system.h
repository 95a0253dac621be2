// Everything that differs between operating systems.
#pragma once

#ifdef _WIN32
#define SPECC_EXPORT extern "C" __declspec(dllexport)
#else
#define SPECC_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace specc {

// What both the processor and the system support.
struct Features {
  bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false;
  bool neon_dot = false, neon_i8mm = false;
};

Features processor_features();

void after_fork(void (*in_child)());

}  // namespace specc
