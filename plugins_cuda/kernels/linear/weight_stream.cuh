// A warp's weights, on their way from global memory. Each lane has its own places in a ring in
// shared memory, so the ring needs no barrier.
#pragma once

#include "weights.cuh"

namespace specc {

constexpr int kMatmulWarps = 8, kMatmulThreads = kMatmulWarps * kWarp;

template <int kRows, int kStages>
struct WeightRing {
  uint4 bits[kStages][kRows][kMatmulThreads];
  uint32_t scales[kStages][kRows][kMatmulThreads];
};

// A panel is the 16 rows of one tensor-core operand. Lane 4 r + c reads its rows r and r + 8, and
// the c-th piece of each step. With a gate, those are the same row of the gate and of the matrix.
template <class Half, Format kFormat, int kPanels, int kStages>
class WeightStream {
 public:
  using Own = Piece<Half, kFormat>;
  using Ring = WeightRing<2 * kPanels, kStages>;
  static constexpr int kBits = Own::kBits, kStepInputs = 4 * Own::kInputs;

  __device__ WeightStream(const Linear& call, Ring& ring, int expert, int first_panel, int end_step)
      : call_(call), ring_(ring), end_input_(min(end_step * kStepInputs, call.inputs)) {
    SPECC_UNROLL
    for (int row = 0; row < 2 * kPanels; ++row) {
      const int output = output_of(call, first_panel + row / 2, row % 2);
      rows_[row] = expert * call.outputs + min(output, call.outputs - 1);
    }
  }

  static __device__ int output_of(const Linear& call, int panel, int side) {
    return lane_index() / 4 + (call.gate.values ? 8 * panel : 16 * panel + 8 * side);
  }

  static __device__ int first_input(int step) {
    return step * kStepInputs + lane_index() % 4 * Own::kInputs;
  }

  // Past the end, the weights are zeros.
  __device__ void start_loading(int step) const {
    const bool wanted = first_input(step) < end_input_;
    SPECC_UNROLL
    for (int row = 0; row < 2 * kPanels; ++row) {
      const bool is_gate = row % 2 == 0 && call_.gate.values;
      const size_t index = wanted ? weight_index(row, step) : 0;
      const char* values = (is_gate ? call_.gate.values : call_.matrix.values) + index * kBits / 8;
      start_copy(&ring_.bits[step % kStages][row][threadIdx.x],
                 reinterpret_cast<const uint4*>(values), wanted);
      if constexpr (kBits < 16) {  // A copy starts at a whole word, and here ends with the scale.
        const uint16_t* scales = is_gate ? call_.gate.scales : call_.matrix.scales;
        start_word_copy(&ring_.scales[step % kStages][row][threadIdx.x],
                        scales + index / kBlock / 2 * 2, wanted ? 2 + index / kBlock % 2 * 2 : 0);
      }
    }
    end_copy_group();
  }

  // Waits for a step's pieces, and starts loading another step in place of the one before.
  __device__ void take(int step, Own (&pieces)[2 * kPanels]) const {
    start_loading(step + kStages - 1);
    wait_for_copies<kStages - 1>();
    SPECC_UNROLL
    for (int row = 0; row < 2 * kPanels; ++row) {
      pieces[row].bits = ring_.bits[step % kStages][row][threadIdx.x];
      if constexpr (kBits < 16) {
        const uint32_t word = ring_.scales[step % kStages][row][threadIdx.x];
        const bool is_high = weight_index(row, step) / kBlock % 2;
        pieces[row].scale = (is_high ? word >> 16 : word) * 0x10001;
      }
    }
  }

 private:
  __device__ size_t weight_index(int row, int step) const {
    return static_cast<size_t>(rows_[row]) * call_.inputs + first_input(step);
  }

  const Linear& call_;
  Ring& ring_;
  const int end_input_;
  int rows_[2 * kPanels];
};

}  // namespace specc
