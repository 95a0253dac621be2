// Sixteen floats in as many registers as an instruction set needs, and the maths built on them.
//
// Everything under kernels/ is a template over an `Isa` with internal linkage and calls no
// library template, so the linker can never hand one path a function compiled for another.
#pragma once

#include <cstring>
#include <utility>

#include "kernels/kernels.h"

#define SPECC_INLINE inline __attribute__((always_inline))
#ifndef SPECC_UNROLL
#define SPECC_UNROLL _Pragma("GCC unroll 16")
#endif

namespace specc {
namespace {

template <class T>
SPECC_INLINE T load_as(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
SPECC_INLINE void store_as(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
SPECC_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
SPECC_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class Vector, class Scalar>
SPECC_INLINE Vector splat(Scalar value) {
  return value - Vector{};
}

template <class Element, size_t Size>
struct VectorType {
  typedef Element Type __attribute__((vector_size(Size)));
};

template <class Element, size_t Size>
using VectorOf = typename VectorType<Element, Size>::Type;

template <class Ints>
using Unsigned = VectorOf<uint32_t, sizeof(Ints)>;

template <class Vector>
using LanesOf = std::make_integer_sequence<int, sizeof(Vector) / sizeof(float)>;

template <int Distance, class Vector, int... Lane>
SPECC_INLINE Vector swapped(Vector values, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(values, values, (Lane ^ Distance)...);
}

// Swaps the lanes that lie this far apart.
template <int Distance, class Vector>
SPECC_INLINE Vector swapped(Vector values) {
  return swapped<Distance>(values, LanesOf<Vector>{});
}

template <class Vector, int... Lane>
SPECC_INLINE auto joined(Vector low, Vector high, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(low, high, Lane...);
}

// Loads four floats from each of several places, which lie `stride` apart.
template <class Floats>
SPECC_INLINE Floats load_quads(const float* from, int stride) {
  if constexpr (sizeof(Floats) == 16) {
    return load_as<Floats>(from);
  } else {
    using Part = VectorOf<float, sizeof(Floats) / 2>;
    return joined(load_quads<Part>(from, stride),
                  load_quads<Part>(from + sizeof(Part) / 16 * stride, stride), LanesOf<Floats>{});
  }
}

// Hides a value from the optimiser. GCC would otherwise precompute addresses and spill them.
template <class T>
SPECC_INLINE void forget(T& value) {
  asm volatile("" : "+r"(value));
}

enum CacheLevel { kNoLevel = 0, kSecondLevel = 2, kFirstLevel = 3 };

// The address may lie past the end of its buffer.
template <CacheLevel Level = kFirstLevel>
SPECC_INLINE void prefetch(const void* base, size_t offset, size_t bytes) {
  SPECC_UNROLL for (size_t line = 0; line < bytes; line += kCacheLine) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset + line;
    __builtin_prefetch(reinterpret_cast<void*>(address), 0, Level);
  }
}

constexpr float kMinusInfinity = -__builtin_huge_valf();

// Adding this rounds a small float to an integer, which lands in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<count>{}), for a count from 1 to Max.
template <int Max, class Body>
SPECC_INLINE void with_count(int count, const Body& body) {
  if (count == Max) return body(Count<Max>{});
  if constexpr (Max > 1) with_count<Max - 1>(count, body);
}

// Covers [first, end) with tiles of at most Max, as body(first, Count<size>{}).
template <int Max, class Body>
SPECC_INLINE void for_each_tile(int first, int end, const Body& body) {
  for (; first + Max <= end; first += Max) body(first, Count<Max>{});
  if constexpr (Max > 1) for_each_tile<Max - 1>(first, end, body);
}

template <class Isa>
struct Lanes {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int kWidth = sizeof(Floats) / sizeof(float);
  static constexpr int kParts = kLanes / kWidth;

  Floats part[kParts];

  template <class Make>
  static SPECC_INLINE Lanes build(const Make& make) {
    Lanes result;
    SPECC_UNROLL for (int i = 0; i < kParts; ++i) result.part[i] = make(i);
    return result;
  }
  static SPECC_INLINE Lanes all(float value) {
    return build([&](int) { return splat<Floats>(value); });
  }
  static SPECC_INLINE Lanes load(const float* from) {
    return build([&](int i) { return load_as<Floats>(from + i * kWidth); });
  }
  static SPECC_INLINE Lanes load(const Half* from) {
    return build([&](int i) { return Isa::load_halves(from + i * kWidth); });
  }
  static SPECC_INLINE Lanes load(const int8_t* from) {
    return build(
        [&](int i) { return __builtin_convertvector(Isa::load_bytes(from + i * kWidth), Floats); });
  }
  // Reads up to kLanes of the `count` floats that are left, and pads with `fill`.
  static SPECC_INLINE Lanes load(const float* from, int64_t count, float fill) {
    if (count >= kLanes) return load(from);
    float padded[kLanes];
    for (int i = 0; i < kLanes; ++i) padded[i] = i < count ? from[i] : fill;
    return load(padded);
  }

  SPECC_INLINE void store(float* to) const {
    SPECC_UNROLL for (int i = 0; i < kParts; ++i) store_as(to + i * kWidth, part[i]);
  }
  SPECC_INLINE void store(Half* to) const {
    SPECC_UNROLL for (int i = 0; i < kParts; ++i) Isa::store_halves(to + i * kWidth, part[i]);
  }
  SPECC_INLINE void store(float* to, int64_t count) const {
    if (count >= kLanes) return store(to);
    float all_lanes[kLanes];
    store(all_lanes);
    for (int i = 0; i < count; ++i) to[i] = all_lanes[i];
  }

  friend SPECC_INLINE Lanes operator+(const Lanes& a, const Lanes& b) {
    return build([&](int i) { return a.part[i] + b.part[i]; });
  }
  friend SPECC_INLINE Lanes operator-(const Lanes& a, const Lanes& b) {
    return build([&](int i) { return a.part[i] - b.part[i]; });
  }
  friend SPECC_INLINE Lanes operator*(const Lanes& a, const Lanes& b) {
    return build([&](int i) { return a.part[i] * b.part[i]; });
  }
  friend SPECC_INLINE Lanes operator/(const Lanes& a, const Lanes& b) {
    return build([&](int i) { return a.part[i] / b.part[i]; });
  }
  friend SPECC_INLINE Lanes fma(const Lanes& a, const Lanes& b, const Lanes& c) {
    return build([&](int i) { return Isa::fma(a.part[i], b.part[i], c.part[i]); });
  }
  friend SPECC_INLINE Lanes max(const Lanes& a, const Lanes& b) {
    return build([&](int i) { return larger(a.part[i], b.part[i]); });
  }
  friend SPECC_INLINE Lanes min(const Lanes& a, const Lanes& b) {
    return build([&](int i) { return smaller(a.part[i], b.part[i]); });
  }

  // Folds the upper half of the lanes on to the lower until one is left.
  template <class Combine>
  SPECC_INLINE float reduce(const Combine& combine) const {
    float lane[kLanes];
    store(lane);
    SPECC_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
      SPECC_UNROLL for (int i = 0; i < half; ++i) lane[i] = combine(lane[i], lane[i + half]);
    }
    return lane[0];
  }
  SPECC_INLINE float sum() const {
    return reduce([](float a, float b) { return a + b; });
  }
  SPECC_INLINE float largest() const {
    return reduce([](float a, float b) { return larger(a, b); });
  }

  // e^x as 2^n * e^r. Below -kLimit it is exactly 0, which keeps slow subnormals out of sums.
  SPECC_INLINE Lanes exp() const {
    constexpr float kLimit = 64, kLog2E = 1.44269504f;
    constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
    constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    return build([&](int i) {
      const Floats x = smaller(splat<Floats>(kLimit), part[i]);
      const Floats rounded = Isa::fma(x, splat<Floats>(kLog2E), splat<Floats>(kRounder + 127));
      const Floats n = rounded - (kRounder + 127);
      Floats r = Isa::fma(n, splat<Floats>(-kLn2High), x);
      r = Isa::fma(n, splat<Floats>(-kLn2Low), r);
      Floats series = splat<Floats>(1.f / 720);
      SPECC_UNROLL for (float term : kTaylor) series = Isa::fma(series, r, splat<Floats>(term));
      const Floats power_of_two = (Floats)(((Ints)rounded & 0xff) << 23);
      return x < -kLimit ? Floats{} : series * power_of_two;
    });
  }
};

// sums[r][0..16 * Columns) += a[r][i] * b[i][0..16 * Columns), for i = 0, 1, ... in that order.
// a_at(r, i) returns an element of a, and b_at(i, column) the address of 16 elements of b.
template <class Isa, int Rows, int Columns = 1, bool FromZero = false, class A, class B>
SPECC_INLINE void multiply_add(float* sums, int64_t sums_stride, int64_t depth, const A& a_at,
                               const B& b_at) {
  using L = Lanes<Isa>;
  L tile[Rows][Columns];
  SPECC_UNROLL for (int r = 0; r < Rows; ++r) {
    SPECC_UNROLL for (int c = 0; c < Columns; ++c) {
      tile[r][c] = FromZero ? L::all(0) : L::load(sums + r * sums_stride + c * kLanes);
    }
  }
  for (int64_t i = 0; i < depth; ++i) {
    // The shorter side of the tile stays in registers. The longer one would push out the sums.
    if constexpr (Rows >= Columns) {
      L columns[Columns];
      SPECC_UNROLL for (int c = 0; c < Columns; ++c) columns[c] = L::load(b_at(i, c));
      SPECC_UNROLL for (int r = 0; r < Rows; ++r) {
        const L factor = L::all(a_at(r, i));
        SPECC_UNROLL for (int c = 0; c < Columns; ++c) tile[r][c] =
            fma(factor, columns[c], tile[r][c]);
      }
    } else {
      SPECC_UNROLL for (int c = 0; c < Columns; ++c) {
        const L column = L::load(b_at(i, c));
        SPECC_UNROLL for (int r = 0; r < Rows; ++r) tile[r][c] =
            fma(L::all(a_at(r, i)), column, tile[r][c]);
      }
    }
  }
  SPECC_UNROLL for (int r = 0; r < Rows; ++r) {
    SPECC_UNROLL for (int c = 0; c < Columns; ++c) {
      tile[r][c].store(sums + r * sums_stride + c * kLanes);
    }
  }
}

template <class Isa>
float largest_of(const float* values, int64_t count) {
  using L = Lanes<Isa>;
  L peak = L::all(kMinusInfinity);
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {  // Only one in four waits for the last peak.
    const auto run = [&](int n) { return L::load(values + i + n * kLanes); };
    peak = max(max(max(run(0), run(1)), max(run(2), run(3))), peak);
  }
  for (; i < count; i += kLanes) {
    peak = max(L::load(values + i, count - i, kMinusInfinity), peak);
  }
  return peak.largest();
}

}  // namespace
}  // namespace specc
