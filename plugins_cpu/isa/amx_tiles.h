// AMX's instructions, for eight tiles of 16 rows and 64 bytes. GCC 12's intrinsics do not say which
// memory they read, so it drops the stores before them.
#pragma once

#ifdef SPECC_EMULATE_VNNI
#include "isa/vnni_emulation.h"
#endif

#include "kernels/lanes.h"

namespace specc {
namespace {

constexpr int kAmxTiles = 8, kAmxRowBytes = 64;

#ifndef SPECC_EMULATE_VNNI

SPECC_INLINE void configure_tiles() {
  struct alignas(64) Configuration {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};

    constexpr Configuration() {
      for (int i = 0; i < kAmxTiles; ++i) row_bytes[i] = kAmxRowBytes, rows[i] = kAmxRows;
    }
  };
  static constexpr Configuration kConfiguration;
  asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
}

SPECC_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Index>
SPECC_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Index));
}

template <int Index>
SPECC_INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Index) : "memory");
}

template <int Index>
SPECC_INLINE void store_tile(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(to), "r"(int64_t{kAmxRowBytes}), "i"(Index)
               : "memory");
}

// The inputs are signed, and the weights unsigned.
template <int Sums, int Inputs, int Weights>
SPECC_INLINE void add_tile_products() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}

#else  // The same in plain loops, for tests.

thread_local uint8_t tiles[kAmxTiles][kAmxRows][kAmxRowBytes];

inline void configure_tiles() {}
inline void release_tiles() { std::memset(tiles, 0xFF, sizeof tiles); }

template <int Index>
void zero_tile() {
  std::memset(tiles[Index], 0, sizeof tiles[Index]);
}

template <int Index>
void load_tile(const void* from, int64_t stride) {
  for (int row = 0; row < kAmxRows; ++row) {
    std::memcpy(tiles[Index][row], static_cast<const char*>(from) + row * stride, kAmxRowBytes);
  }
}

template <int Index>
void store_tile(void* to) {
  std::memcpy(to, tiles[Index], sizeof tiles[Index]);
}

template <int Sums, int Inputs, int Weights>
void add_tile_products() {
  auto& own = tiles;
  for (int row = 0; row < kAmxRows; ++row) {
    for (int column = 0; column < kAmxRowBytes; column += 4) {
      int32_t sum = load_as<int32_t>(own[Sums][row] + column);
      for (int i = 0; i < kAmxRowBytes; ++i) {
        sum += static_cast<int8_t>(own[Inputs][row][i]) * own[Weights][i / 4][column + i % 4];
      }
      store_as(own[Sums][row] + column, sum);
    }
  }
}

#endif

}  // namespace
}  // namespace specc
