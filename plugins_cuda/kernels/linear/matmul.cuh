// The matmul, with its norm, activation and residual. The grid is [row tiles, output tiles].
//
// The inputs are cut into 8 slices by their number alone. Each slice is summed from zero, in order,
// and the slices are then added in order. So every tile gives the same bits.
#pragma once

#include "kernels/arithmetic.cuh"
#include "tiles.h"
#include "weight_stream.cuh"

namespace specc {

constexpr int kSlices = kMatmulWarps;
constexpr int kGroupRows = 8;  // A group is the rows of one tensor-core operand.

// Where one of a block's rows lies, and how it is normalised.
struct alignas(16) BlockRow {
  int input, output;
  Moments moments;
};

template <class Half, Format kFormat, int kTile>
class BlockMatmul {
  static constexpr int kPanels = kTiles[kTile].panels, kStages = kTiles[kTile].stages;
  static constexpr int kRows = kTiles[kTile].rows, kGroups = kRows / kGroupRows;
  static constexpr bool kSliced = kTiles[kTile].sliced;
  using Stream = WeightStream<Half, kFormat, kPanels, kStages>;
  using Own = typename Stream::Own;
  using Sums = float[kPanels][kGroups][4];

 public:
  struct Memory {
    union {
      typename Stream::Ring ring;
      float4 slices[kSliced ? kSlices : 1][kPanels][kGroups][kWarp];
    };
    uint4 inputs[2][kSliced ? 1 : Own::kChunks][kSliced ? 1 : kGroups][kWarp];
    BlockRow rows[kRows];
  };

  __device__ BlockMatmul(const Linear& call, ExpertTask task)
      : call_(call), task_(task), memory_(shared_memory<Memory>()) {}

  __device__ void run() {
    const int steps = ceil_div(call_.inputs, Stream::kStepInputs);
    const int slice_steps = ceil_div(steps, kSlices);
    const int first = kSliced ? warp_index() * slice_steps : 0;
    const int end = kSliced ? min(first + slice_steps, steps) : steps;
    const Stream weights(call_, memory_.ring, task_.expert, first_panel(), end);
    SPECC_NO_UNROLL
    for (int ahead = 0; ahead < kStages - 1; ++ahead) weights.start_loading(first + ahead);
    take_turn();
    find_rows();
    if constexpr (kSliced) {
      sum_own_slice(weights, first, end);
    } else {
      sum_all_slices(weights, steps, slice_steps);
    }
  }

 private:
  __device__ int first_panel() const {
    return (kSliced ? blockIdx.y : blockIdx.y * kMatmulWarps + warp_index()) * kPanels;
  }

  __device__ void find_rows() const {
    const Routing& routing = call_.routing;
    for (int row = warp_index(); row < task_.count; row += kMatmulWarps) {
      const int output = routing.tasks ? routing.choices[task_.first + row] : task_.first + row;
      const int input = routing.tasks ? output / routing.choices_per_input : output;
      const Moments moments = call_.norm.weight
                                  ? moments_of<Half>(input_row(input), call_.inputs, call_.norm)
                                  : Moments{};
      if (lane_index() == 0) memory_.rows[row] = {input, output, moments};
    }
    __syncthreads();
  }

  // Each warp sums one slice of the same outputs, so even a small matrix keeps the GPU busy.
  __device__ void sum_own_slice(const Stream& weights, int first, int end) const {
    Sums sums = {};
    SPECC_NO_UNROLL
    for (int step = first; step < end; ++step) {
      Own pieces[2 * kPanels];
      weights.take(step, pieces);
      SPECC_UNROLL
      for (int chunk = 0; chunk < Own::kChunks; ++chunk) {
        uint4 inputs[kGroups];
        load_inputs(inputs, 0, Stream::first_input(step) + chunk * kChunk);
        normalise(inputs, 0, Stream::first_input(step) + chunk * kChunk);
        multiply(sums, pieces, chunk, inputs);
      }
    }
    wait_for_copies<0>();
    __syncthreads();  // The sums take the ring's place.
    SPECC_UNROLL
    for (int i = 0; i < kPanels * kGroups; ++i) {
      const float* sum = sums[i / kGroups][i % kGroups];
      memory_.slices[warp_index()][i / kGroups][i % kGroups][lane_index()] = {sum[0], sum[1],
                                                                              sum[2], sum[3]};
    }
    __syncthreads();
    SPECC_NO_UNROLL
    for (int i = warp_index(); i < kPanels * kGroups; i += kMatmulWarps) {
      float4 total{};
      SPECC_UNROLL
      for (const auto& slice : memory_.slices) {
        const float4 sum = slice[i / kGroups][i % kGroups][lane_index()];
        total = {total.x + sum.x, total.y + sum.y, total.z + sum.z, total.w + sum.w};
      }
      store(total, i / kGroups, i % kGroups);
    }
  }

  // Each warp has its own outputs. It loads one group of rows, which all the warps then use.
  __device__ void sum_all_slices(const Stream& weights, int steps, int slice_steps) const {
    static_assert(kGroups == kMatmulWarps);
    uint4 next[Own::kChunks][1];
    auto load = [&](int step) {
      SPECC_UNROLL
      for (int chunk = 0; chunk < Own::kChunks; ++chunk) {
        load_inputs(next[chunk], warp_index(), Stream::first_input(step) + chunk * kChunk);
      }
    };
    load(0);
    Sums totals = {};
    SPECC_NO_UNROLL
    for (int first = 0; first < steps; first += slice_steps) {
      Sums sums = {};
      SPECC_NO_UNROLL
      for (int step = first; step < min(first + slice_steps, steps); ++step) {
        auto& shared = memory_.inputs[step % 2];
        SPECC_UNROLL
        for (int chunk = 0; chunk < Own::kChunks; ++chunk) {
          normalise(next[chunk], warp_index(), Stream::first_input(step) + chunk * kChunk);
          shared[chunk][warp_index()][lane_index()] = next[chunk][0];
        }
        load(step + 1);
        Own pieces[2 * kPanels];
        weights.take(step, pieces);
        __syncthreads();
        SPECC_UNROLL
        for (int chunk = 0; chunk < Own::kChunks; ++chunk) {
          uint4 inputs[kGroups];
          SPECC_UNROLL
          for (int g = 0; g < kGroups; ++g) inputs[g] = shared[chunk][g][lane_index()];
          multiply(sums, pieces, chunk, inputs);
        }
      }
      SPECC_UNROLL
      for (int i = 0; i < kPanels * kGroups * 4; ++i) {
        totals[i / 4 / kGroups][i / 4 % kGroups][i % 4] +=
            sums[i / 4 / kGroups][i / 4 % kGroups][i % 4];
      }
    }
    wait_for_copies<0>();
    // The totals pass through this lane's part of the ring, so that `store` is compiled only once.
    static_assert(kStages * 2 * kPanels >= kGroups);
    auto place = [&](int group) -> float4& {
      uint4& own = memory_.ring.bits[group / (2 * kPanels)][group % (2 * kPanels)][threadIdx.x];
      return reinterpret_cast<float4&>(own);
    };
    SPECC_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      SPECC_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const float* total = totals[panel][group];
        place(group) = {total[0], total[1], total[2], total[3]};
      }
      SPECC_NO_UNROLL
      for (int group = 0; group < kGroups; ++group) store(place(group), panel, group);
    }
  }

  __device__ const uint16_t* input_row(int row) const {
    return call_.input + static_cast<size_t>(row) * call_.inputs;
  }

  static __device__ int own_row(int group) { return group * kGroupRows + lane_index() / 4; }

  // Loads this lane's chunk of some groups. What lies outside the input is zeros.
  template <int kCount>
  __device__ void load_inputs(uint4 (&inputs)[kCount], int first_group, int first) const {
    SPECC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int row = own_row(first_group + i);
      const bool exists = row < task_.count && first < call_.inputs;
      inputs[i] = exists ? chunk_at(input_row(memory_.rows[row].input) + first) : uint4{};
    }
  }

  template <int kCount>
  __device__ void normalise(uint4 (&inputs)[kCount], int first_group, int first) const {
    if (!(call_.norm.weight || call_.input_scales) || first >= call_.inputs) return;
    ChunkNorm<Half> norm(call_.norm, first);
    if (call_.input_scales) norm.multiply_by(Floats<Half>(chunk_at(call_.input_scales + first)));
    SPECC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int row = own_row(first_group + i);
      if (row < task_.count) inputs[i] = norm(inputs[i], memory_.rows[row].moments).packed();
    }
  }

  __device__ void multiply(Sums& sums, const Own (&pieces)[2 * kPanels], int chunk,
                           const uint4 (&inputs)[kGroups]) const {
    SPECC_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const uint4 low = pieces[2 * panel].chunk(chunk), high = pieces[2 * panel + 1].chunk(chunk);
      const uint32_t front[] = {low.x, high.x, low.y, high.y};
      const uint32_t back[] = {low.z, high.z, low.w, high.w};
      SPECC_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        if (kSliced && group * kGroupRows >= task_.count) break;
        Half::multiply(sums[panel][group], front, inputs[group].x, inputs[group].y);
        Half::multiply(sums[panel][group], back, inputs[group].z, inputs[group].w);
      }
    }
  }

  // Lane 4 r + c holds the sums of the panel's rows r and r + 8, for the group's rows 2 c, 2 c + 1.
  __device__ void store(float4 sums, int panel, int group) const {
    const bool gated = call_.gate.values;
    SPECC_NO_UNROLL
    for (int i = 0; i < (gated ? 2 : 4); ++i) {
      const int row = group * kGroupRows + lane_index() % 4 * 2 + i % 2;
      const int output = Stream::output_of(call_, first_panel() + panel, i / 2);
      if (row >= task_.count || output >= call_.outputs) continue;
      auto biased = [&](float sum, const uint16_t* bias) {
        return bias ? sum + Half::widen(bias[task_.expert * call_.outputs + output]) : sum;
      };
      const float low = i % 2 ? sums.y : sums.x, high = i % 2 ? sums.w : sums.z;
      const float own = biased(gated || i / 2 ? high : low, call_.matrix.bias);
      float value = gated ? gated_by(call_.activation, biased(low, call_.gate.bias), own)
                          : activate(call_.activation, own);
      const size_t index = static_cast<size_t>(memory_.rows[row].output) * call_.outputs + output;
      if (call_.residual) value += Half::widen(call_.residual[index]);
      call_.output[index] = narrow<Half>(value);
    }
  }

  const Linear& call_;
  const ExpertTask task_;
  Memory& memory_;
};

template <class Half, Format kFormat, int kTile, int kRows>
__global__ void __launch_bounds__(kMatmulThreads, kRows > 16 ? 1 : 2) matmul(Linear call) {
  const int first = blockIdx.x * kRows;
  ExpertTask task{0, first, min(call.rows - first, kRows)};
  if (call.routing.tasks) {  // Until the router has finished, even the weights are not known.
    wait_for_previous_kernel();
    task = call.routing.tasks[blockIdx.x];
    if (task.count == 0) return;
  }
  BlockMatmul<Half, kFormat, kTile>(call, task).run();
}

template <class Half, Format kFormat, int kTile = 0>
const char* launch_tile(const Linear& call, int tile, void* stream) {
  if constexpr (kTile + 1 < kTileChoices) {
    if (tile > kTile) return launch_tile<Half, kFormat, kTile + 1>(call, tile, stream);
  }
  using Memory = typename BlockMatmul<Half, kFormat, kTile>::Memory;
  static_assert(sizeof(Memory) <= 99 << 10, "sm_86 has no more");
  constexpr Tile kOwn = kTiles[kTile];
  const int row_tiles =
      call.routing.tasks ? call.routing.task_count : ceil_div(call.rows, kOwn.rows);
  const int panels = ceil_div(call.outputs, call.gate.values ? 8 : 16);
  const dim3 grid(row_tiles, ceil_div(panels, kOwn.panels * (kOwn.sliced ? 1 : kMatmulWarps)));
  const Launch launch{grid, kMatmulThreads, sizeof(Memory), stream, true};
  return launch(matmul<Half, kFormat, kTile, kOwn.rows>, call);
}

template <Format kFormat>
const char* launch_matmul(const Linear& call, int tile, void* stream) {
  return with_half(call.type, [&](auto half) {
    return launch_tile<decltype(half), kFormat>(call, tile, stream);
  });
}

}  // namespace specc
