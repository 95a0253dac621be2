// Makes Gumbel noise for each token, from the same bits that NumPy's PCG64 gives the host.
#pragma once

#include "kernels/common.cuh"

namespace specc {

using Uint128 = unsigned __int128;

__device__ inline Uint128 joined(const uint64_t (&halves)[2]) {
  return Uint128{halves[1]} << 64 | halves[0];
}

// Advances the generator by many steps at once.
struct Jump {
  Uint128 factor, offset;

  __device__ Uint128 operator()(Uint128 state) const { return factor * state + offset; }

  static __device__ Jump of(int steps, Uint128 increment) {
    Jump all{1, 0}, part{Uint128{0x2360ED051FC65DA4} << 64 | 0x4385DF649FCCF645, increment};
    for (; steps; steps /= 2) {
      if (steps % 2) all = {part.factor * all.factor, part(all.offset)};
      part = {part.factor * part.factor, part(part.offset)};
    }
    return all;
  }
};

// Starts the generator as PCG64(SeedSequence(seed, spawn_key=(position,))) does. `pool` is that of
// the seed alone, which has used up the first 16 values of the hash's constant.
__device__ inline void seed_generator(const uint32_t (&pool)[4], uint32_t position, Draw& draw) {
  auto hash = [](uint32_t value, uint32_t& constant, uint32_t factor) {
    value ^= constant;
    value *= constant *= factor;
    return value ^ value >> 16;
  };
  constexpr uint32_t kMixFactor = 0x931E8875, kOutputFactor = 0x58F38DED;
  uint32_t constant = 0x43B0D7E5, mixed[4];
  SPECC_UNROLL
  for (int i = 0; i < 16; ++i) constant *= kMixFactor;
  SPECC_UNROLL
  for (int i = 0; i < 4; ++i) {
    mixed[i] = 0xCA01F9DD * pool[i] - 0x4973F715 * hash(position, constant, kMixFactor);
    mixed[i] ^= mixed[i] >> 16;
  }
  uint64_t words[4] = {};
  constant = 0x8B51F9DD;
  SPECC_UNROLL
  for (int i = 0; i < 8; ++i) {
    words[i / 2] |= uint64_t{hash(mixed[i % 4], constant, kOutputFactor)} << i % 2 * 32;
  }
  const Uint128 increment = joined({words[3], words[2]}) << 1 | 1;
  const Uint128 state = Jump::of(1, increment)(increment + joined({words[1], words[0]}));
  draw.state[0] = state, draw.state[1] = state >> 64;
  draw.increment[0] = increment, draw.increment[1] = increment >> 64;
}

// Any token's noise is one jump away from a landmark. Two tokens share each 64-bit output.
class Noise {
 public:
  static constexpr int kLandmarks = 1024, kSpacing = kMaxDrawnTokens / 2 / kLandmarks;

  // A block of kLandmarks threads must call it, and then pass a barrier.
  __device__ void prepare(const Draw& draw) {
    const Uint128 increment = joined(draw.increment);
    landmarks_[threadIdx.x] = Jump::of(threadIdx.x * kSpacing + 1, increment)(joined(draw.state));
    if (threadIdx.x < kSpacing) jumps_[threadIdx.x] = Jump::of(threadIdx.x, increment);
  }

  __device__ float gumbel(uint32_t token) const {
    const Uint128 state =
        jumps_[token / 2 % kSpacing](landmarks_[token / 2 / kSpacing % kLandmarks]);
    const uint64_t mixed = static_cast<uint64_t>(state >> 64 ^ state);
    const int turn = static_cast<int>(state >> 122);
    const uint32_t bits = (mixed >> turn | mixed << (-turn & 63)) >> token % 2 * 32;
    // A float cannot hold a number just under 1, and those give the largest noise.
    const float wait =
        bits >> 31 ? -log1pf((~bits + 0.5f) * -0x1p-32f) : -logf((bits + 0.5f) * 0x1p-32f);
    return -logf(wait);
  }

 private:
  Uint128 landmarks_[kLandmarks];
  Jump jumps_[kSpacing];
};

}  // namespace specc
