// Stands in for plugins_cuda/primitives.cuh and CUDA's keywords, so that the kernels' own source
// runs on a CPU. The fragment layouts are those of the PTX manual.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <vector>

#include "block.h"

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define SPECC_UNROLL

struct dim3 {
  unsigned x, y, z;
  dim3(int x = 1, int y = 1, int z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

inline dim3 gridDim, blockIdx;
#define threadIdx dim3(host::block.thread())

namespace host {

template <class To, class From>
To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

inline int lane() { return block.thread() % kLanes; }

// Every lane's value. Two buffers take turns, since lane 0 runs ahead into the next exchange.
template <class T>
const std::array<T, kLanes>& exchange(const T& value) {
  static std::array<T, kLanes> buffers[2];
  static int turn;
  if (lane() == 0) turn ^= 1;
  auto& buffer = buffers[turn];
  buffer[lane()] = value;
  block.pause(Block::kAtWarpStep);
  return buffer;
}

struct Copy {
  uint4* to;
  uint4 value;
};
struct PendingCopies {
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> groups;
};
inline PendingCopies pending[kMaxThreads];
inline void* shared;

template <class Half>
struct TileProduct {
  static uint32_t pack(float first, float second) {
    return Half::narrow(first) | uint32_t{Half::narrow(second)} << 16;
  }

  static void multiply(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    struct Fragments {
      float a[8], b[4];
    } own;
    for (int i = 0; i < 8; ++i) own.a[i] = Half::widen(a[i / 2] >> i % 2 * 16);
    for (int i = 0; i < 4; ++i) own.b[i] = Half::widen((i < 2 ? b0 : b1) >> i % 2 * 16);
    const Fragments* lanes = exchange(own).data();
    for (int i = 0; i < 4; ++i) {
      const Fragments *row = lanes + lane() / 4 * 4, *column = lanes + (lane() % 4 * 2 + i % 2) * 4;
      float sum = d[i];
      for (int k = 0; k < 16; ++k) {
        sum += row[k % 8 / 2].a[k / 8 * 4 + i / 2 * 2 + k % 2] *
               column[k % 8 / 2].b[k / 8 * 2 + k % 2];
      }
      d[i] = sum;
    }
  }
};

}  // namespace host

using std::max;
using std::min;
inline void __syncthreads() { host::block.pause(host::Block::kAtBarrier); }
inline int __popc(uint32_t word) { return __builtin_popcount(word); }
inline int __ffs(uint32_t word) { return __builtin_ffs(word); }
inline int __clz(uint32_t word) { return __builtin_clz(word); }
inline uint32_t __float_as_uint(float value) { return host::bit_cast<uint32_t>(value); }
inline float __fdividef(float a, float b) { return a / b; }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return host::exchange(value)[host::lane() ^ distance];
}

// The tests set it, to get several splits or none.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] int specc_multiprocessors = 4;
}

namespace specc {

struct Fp16 : host::TileProduct<Fp16> {
  static uint16_t narrow(float value) { return host::bit_cast<uint16_t>(_Float16(value)); }
  static float widen(uint16_t bits) { return host::bit_cast<_Float16>(bits); }
};

struct Bf16 : host::TileProduct<Bf16> {
  static uint16_t narrow(float value) {
    const uint32_t bits = __float_as_uint(value);
    return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  static float widen(uint16_t bits) { return host::bit_cast<float>(uint32_t{bits} << 16); }
};

template <class T>
T& shared_memory() {
  return *static_cast<T*>(host::shared);
}

inline void load_matrices(uint32_t (&m)[4], const uint4* row) {
  const auto& rows = host::exchange(host::bit_cast<std::array<uint32_t, 4>>(*row));
  for (int i = 0; i < 4; ++i) m[i] = rows[8 * i + host::lane() / 4][host::lane() % 4];
}

inline void load_matrices_transposed(uint32_t (&m)[4], const uint4* row) {
  const auto& rows = host::exchange(host::bit_cast<std::array<uint16_t, 8>>(*row));
  const int first = host::lane() % 4 * 2, column = host::lane() / 4;
  for (int i = 0; i < 4; ++i) {
    m[i] = rows[8 * i + first][column] | uint32_t{rows[8 * i + first + 1][column]} << 16;
  }
}

// As unkind as a GPU may be: the destination is spoilt at once, and right only after the wait.
inline void start_copy(uint4* to, const uint4* from, bool wanted) {
  host::pending[threadIdx.x].open.push_back({to, wanted ? *from : uint4{}});
  *to = {~0u, ~0u, ~0u, ~0u};
}

inline void end_copy_group() {
  auto& [open, groups] = host::pending[threadIdx.x];
  groups.emplace_back().swap(open);
}

template <int kGroupsLeft>
void wait_for_copies() {
  for (auto& groups = host::pending[threadIdx.x].groups; groups.size() > kGroupsLeft;
       groups.pop_front()) {
    for (const auto& [to, value] : groups.front()) *to = value;
  }
}

inline float power_of_two(float exponent) { return std::exp2(exponent); }
inline void allow_next_kernel() {}
inline void wait_for_previous_kernel() {}
inline int multiprocessors() { return specc_multiprocessors; }

struct Launch {
  dim3 blocks;
  int threads;
  size_t shared_bytes;
  void* stream;
  bool overlapped = false;

  template <class... Arguments>
  const char* operator()(void (*kernel)(Arguments...), Arguments... arguments) const {
    host::require(shared_bytes <= 99 << 10, "sm_86 gives a block 99 KiB of shared memory");
    host::require(blocks.x * blocks.y * blocks.z > 0, "a grid has blocks");
    gridDim = blocks;
    for (unsigned i = 0; i < blocks.x * blocks.y * blocks.z; ++i) {
      blockIdx = dim3(i % blocks.x, i / blocks.x % blocks.y, i / blocks.x / blocks.y);
      std::vector<uint8_t> memory(shared_bytes, 0xFF);  // NaN
      host::shared = memory.data();
      for (int thread = 0; thread < threads; ++thread) host::pending[thread].groups.clear();
      host::block.run(threads, i % 2, [&] { kernel(arguments...); });
    }
    return nullptr;
  }
};

}  // namespace specc
