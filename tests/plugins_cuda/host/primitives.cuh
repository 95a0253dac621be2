// Stands in for plugins_cuda/primitives.cuh and CUDA's keywords, so that the kernels' own source
// runs on a CPU. The fragment layouts are those of the PTX manual.
#pragma once

#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "block.h"
#include "stream.h"

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define SPECC_UNROLL
#define SPECC_UNROLL_BY_4
#define SPECC_NO_UNROLL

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

// One thread's copies that have begun. A group's end is the number of copies before it.
struct PendingCopies {
  struct Copy {
    void* to;
    uint4 value;
    size_t bytes;
  };
  std::vector<Copy> copies;
  std::vector<size_t> group_ends;
  size_t arrived = 0;

  // As unkind as a GPU may be: the destination is spoilt at once, and right only after the wait.
  template <class T>
  void start(T* to, uint4 value) {
    copies.push_back({to, value, sizeof(T)});
    std::memset(static_cast<void*>(to), 0xFF, sizeof(T));
  }

  [[gnu::no_sanitize_address]] void wait(size_t groups_left) {
    const size_t groups = group_ends.size();
    for (; groups > groups_left && arrived < group_ends[groups - groups_left - 1]; ++arrived) {
      const Copy& copy = copies[arrived];
      if (copy.bytes == sizeof(uint4)) *static_cast<uint4*>(copy.to) = copy.value;
      if (copy.bytes == sizeof(uint32_t)) *static_cast<uint32_t*>(copy.to) = copy.value.x;
    }
  }

  void clear() { copies.clear(), group_ends.clear(), arrived = 0; }
};
inline PendingCopies pending[kMaxThreads];
inline bool has_waited;
inline void* shared;

template <class Half>
struct TileProduct {
  static uint32_t pack(float first, float second) {
    return Half::narrow(first) | uint32_t{Half::narrow(second)} << 16;
  }

  static uint32_t rescale(uint32_t pair, uint32_t offset, uint32_t scale) {
    auto one = [&](int shift) {
      const uint16_t difference =
          Half::narrow(Half::widen(pair >> shift) - Half::widen(offset >> shift));
      return Half::widen(difference) * Half::widen(scale >> shift);
    };
    return pack(one(0), one(16));
  }

  // The last lane to arrive multiplies for all. Each sum takes its 16 products in order.
  [[gnu::noinline, gnu::no_sanitize("address", "alignment", "bounds")]] static void multiply(
      float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    using Row = float __attribute__((vector_size(32)));
    static float left[16][16];
    static Row right[16], sums[2][16];
    static int turn;
    const int own = block.thread() % kLanes, row = own / 4, pair = own % 4 * 2;
    Row* const totals = sums[turn ^= own == 0];
    for (int i = 0; i < 8; ++i) {
      left[row + i / 2 % 2 * 8][pair + i / 4 * 8 + i % 2] = Half::widen(a[i / 2] >> i % 2 * 16);
    }
    for (int i = 0; i < 4; ++i) {
      right[pair + i / 2 * 8 + i % 2][row] = Half::widen((i < 2 ? b0 : b1) >> i % 2 * 16);
      totals[row + i / 2 * 8][pair + i % 2] = d[i];
    }
    for (int i = 0; own == kLanes - 1 && i < 256; ++i) {
      totals[i % 16] += left[i % 16][i / 16] * right[i / 16];
    }
    block.pause(Block::kAtWarpStep);
    for (int i = 0; i < 4; ++i) d[i] = totals[row + i / 2 * 8][pair + i % 2];
  }
};

}  // namespace host

using std::max;
using std::min;
inline void __syncthreads() { host::block.pause(host::Block::kAtBarrier); }
inline int __popc(uint32_t word) { return __builtin_popcount(word); }
inline int __popcll(uint64_t word) { return __builtin_popcountll(word); }
inline int __ffs(uint32_t word) { return __builtin_ffs(word); }
inline int __clz(uint32_t word) { return __builtin_clz(word); }
inline uint32_t __float_as_uint(float value) { return host::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return host::bit_cast<float>(bits); }
inline int __float2int_rn(float value) { return std::isnan(value) ? 0 : std::lrint(value); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline int atomicAdd(int* sum, int amount) { return (*sum += amount) - amount; }
inline void atomicAdd(float* sum, float amount) { *sum += amount; }
inline void __syncwarp() { host::block.pause(host::Block::kAtWarpStep); }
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
  static constexpr int kFractionBits = 10;
  static uint16_t narrow(float value) { return host::bit_cast<uint16_t>(_Float16(value)); }
  static float widen(uint16_t bits) { return host::bit_cast<_Float16>(bits); }
};

struct Bf16 : host::TileProduct<Bf16> {
  static constexpr int kFractionBits = 7;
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

inline void start_copy(uint4* to, const uint4* from, bool wanted) {
  host::pending[threadIdx.x].start(to, wanted ? *from : uint4{});
}

inline void start_word_copy(uint32_t* to, const void* from, int bytes) {
  host::require(reinterpret_cast<uintptr_t>(from) % 4 == 0, "a copy starts at a whole word");
  const auto* halves = static_cast<const uint16_t*>(from);
  const uint32_t low = bytes >= 2 ? halves[0] : 0, high = bytes == 4 ? halves[1] : 0;
  host::pending[threadIdx.x].start(to, {low | high << 16, 0, 0, 0});
}

inline void end_copy_group() {
  host::PendingCopies& own = host::pending[threadIdx.x];
  own.group_ends.push_back(own.copies.size());
}

template <int kGroupsLeft>
void wait_for_copies() {
  host::pending[threadIdx.x].wait(kGroupsLeft);
}

inline const char* copy_on_device(void* to, const void* from, size_t bytes, void* stream) {
  host::enqueue(stream, [=] { std::memmove(to, from, bytes); });
  return nullptr;
}

inline uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline float power_of_two(float exponent) { return std::exp2(exponent); }
inline void allow_next_kernel() {}
inline void wait_for_previous_kernel() { host::has_waited = true; }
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
    host::require(blocks.y <= 65535 && blocks.z <= 65535, "a grid is at most 65,535 high and deep");
    host::enqueue(stream, [=, *this] { run([&] { kernel(arguments...); }); });
    return nullptr;
  }

  void run(const std::function<void()>& body) const {
    gridDim = blocks;
    std::vector<uint8_t> memory(shared_bytes);
    host::shared = memory.data();
    for (unsigned i = 0; i < blocks.x * blocks.y * blocks.z; ++i) {
      blockIdx = dim3(i % blocks.x, i / blocks.x % blocks.y, i / blocks.x / blocks.y);
      std::fill(memory.begin(), memory.end(), 0xFF);  // NaN
      for (int thread = 0; thread < threads; ++thread) host::pending[thread].clear();
      host::has_waited = false;
      host::block.run(threads, i % 2, body);
      host::require(host::has_waited || !overlapped, "an overlapped kernel waits for the last one");
    }
  }
};

}  // namespace specc
