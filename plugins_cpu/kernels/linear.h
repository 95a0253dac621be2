// The loops of a matmul. A weight format supplies the arithmetic:
//
//   kBlockBytes                  the size of a block of one panel's weights
//   Group                        kGroup encoded inputs of one row
//   encode(inputs, group)
//   kTileRows, kTilePanels       how many sums fit in registers
//   tile<Rows, Panels>(tile, ahead)  adds to them
//   unpack(weights, output, count, to)
//
// Each output is summed in input order, whichever rows and threads share the call.
#pragma once

#include "kernels/activations.h"

namespace specc {
namespace {

// The running sums of this many rows stay in the L1 cache while the weights stream past.
constexpr int kRowsPerSweep = 64;
constexpr int kTaskOutputs = kPanelsPerTask * kLanes;

template <class Isa>
float mean_of(const float* row, int64_t size) {
  using L = Lanes<Isa>;
  L sums = L::all(0);
  for (int64_t i = 0; i < size; i += kLanes) sums = sums + L::load(row + i, size - i, 0);
  return sums.sum() / size;
}

template <class Isa>
float inverse_rms(const float* row, int64_t size, float centre, float epsilon) {
  using L = Lanes<Isa>;
  L squares = L::all(0);
  for (int64_t i = 0; i < size; i += kLanes) {
    const L x = L::load(row + i, size - i, centre) - L::all(centre);
    squares = fma(x, x, squares);
  }
  return 1 / __builtin_sqrtf(squares.sum() / size + epsilon);
}

template <class Isa, class Format>
void prepare_row(const Linear& op, int64_t row, void* prepared) {
  using L = Lanes<Isa>;
  // It takes several groups at a time, so that reads from another core's cache overlap.
  constexpr int kRun = 8 * kGroup;
  const float* input = op.input + (op.input_rows ? op.input_rows[row] : row) * op.inputs;
  const float centre = op.norm_bias ? mean_of<Isa>(input, op.inputs) : 0;
  const float gain = op.norm_weight ? inverse_rms<Isa>(input, op.inputs, centre, op.epsilon) : 1;
  auto* group = static_cast<typename Format::Group*>(prepared) + row;
  for (int64_t first = 0; first < op.inputs; first += kRun) {
    const int count = smaller<int64_t>(kRun, op.weights.blocks * kBlock - first);
    alignas(64) float values[kRun];
    for (int offset = 0; offset < count; offset += kLanes) {
      const int64_t i = smaller(first + offset, op.inputs), left = op.inputs - i;
      L x = L::load(input + i, left, 0);
      if (op.norm_weight)
        x = (x - L::all(centre)) * L::all(gain) * L::load(op.norm_weight + i, left, 0);
      if (op.norm_bias) x = x + L::load(op.norm_bias + i, left, 0);
      if (op.input_scales) x = x * L::load(op.input_scales + i, left, 0);
      x.store(values + offset);
    }
    for (int offset = 0; offset < count; offset += kGroup, group += op.rows) {
      Format::encode(values + offset, *group);
    }
  }
}

// Another core probably touched these lines last, and they would stall `finish_row`.
SPECC_INLINE void prefetch_outputs(const Linear& op, int64_t row, int64_t panel,
                                   int64_t panel_stride) {
  for (int64_t column = panel * kLanes; column < op.outputs; column += panel_stride * kLanes) {
    __builtin_prefetch(op.output + row * op.outputs + column, 1);
    if (op.residual) __builtin_prefetch(op.residual + row * op.outputs + column);
  }
}

template <class Isa>
void finish_row(const Linear& op, int64_t row, int64_t panel, int64_t panel_stride,
                const float* sums) {
  using L = Lanes<Isa>;
  const int panels = op.gated ? kPanelsPerTask / 2 : kPanelsPerTask;
  for (int p = 0; p < panels; ++p) {
    const int64_t column = (panel + p * panel_stride) * kLanes;
    if (column >= op.outputs) break;
    const int64_t at = row * op.outputs + column, left = op.outputs - column;
    const auto half = [&](int index) {
      const L sum = L::load(sums + (p + index * panels) * kLanes);
      return op.bias ? sum + L::load(op.bias + index * op.outputs + column, left, 0) : sum;
    };
    L y = activate(op.activation, half(0));
    if (op.gated) y = y * half(1);
    if (op.residual) y = y + L::load(op.residual + at, left, 0);
    y.store(op.output + at, left);
  }
}

// Prefetches a task's next weights while the present ones are multiplied, a cache line from each
// stream in turn. An even pace keeps the memory busy, whereas a burst would stall the arithmetic.
struct WeightPrefetcher {
  const char* next;
  size_t stream_stride, step;

  // Call it once for every kPanelsPerTask lines that are read. The L2 cache can wait for more lines
  // at once, but a tile of one panel has too little work to hide its latency.
  template <int Panels>
  SPECC_INLINE void keep_pace() {
    forget(next);
    SPECC_UNROLL for (int stream = 0; stream < kPanelsPerTask; ++stream) {
      prefetch<Panels == 1 ? kFirstLevel : kSecondLevel>(next, stream * stream_stride, kCacheLine);
    }
    next += step;
  }
};

// A part of a matmul: some rows times some of a task's panels, over a run of groups.
template <class Group>
struct Tile {
  const PackedMatrix& weights;
  size_t block, block_stride;  // The first panel's first block, and the distance between panels.
  const Group* inputs;         // The first row's first group.
  int64_t input_stride;        // The distance between a row's groups.
  int groups;
  float* sums;
};

// Adds one task's matmul to the sums of these rows. Each run of weights stays in the L1 cache until
// every tile has used it.
template <class Format, int MostRows, int Panels>
__attribute__((flatten, noinline)) void sweep(const Linear& op,
                                              const typename Format::Group* inputs, int64_t task,
                                              int rows, float* sums) {
  constexpr int kGroupBytes = kBlocksPerGroup * Format::kBlockBytes;
  constexpr int kRun = Format::kTilePanels > 1 ? 4096 / kGroupBytes : 1;
  constexpr int kAhead = 1024 + (Panels < kPanelsPerTask ? kRun * kGroupBytes : 0);
  const size_t first = task * op.weights.blocks, groups = op.weights.blocks / kBlocksPerGroup;
  const size_t stride = op.weights.panels / kPanelsPerTask * op.weights.blocks;
  // It uses as few tiles as it can, all of about one size.
  const int tiles = (rows + MostRows - 1) / MostRows, size = rows / tiles,
            larger_tiles = rows % tiles;
  WeightPrefetcher ahead{nullptr, stride * Format::kBlockBytes, (kCacheLine + tiles - 1u) / tiles};
  for (size_t group = 0; group < groups; group += kRun) {
    const size_t block = first + group * kBlocksPerGroup;
    const int run = smaller<size_t>(kRun, groups - group);
    ahead.next = static_cast<const char*>(op.weights.values) + block * Format::kBlockBytes + kAhead;
    for (int panel = 0; panel < kPanelsPerTask; panel += Panels) {
      Tile<typename Format::Group> tile{
          op.weights, block + panel * stride, stride, inputs + group * op.rows, op.rows,
          run,        sums + panel * kLanes};
      for (int t = 0; t < tiles; ++t) {
        const int count = size + (t < larger_tiles);
        with_count<MostRows>(count, [&](auto constant) {
          Format::template tile<constant.value, Panels>(tile, ahead);
        });
        tile.inputs += count, tile.sums += count * kTaskOutputs;
      }
    }
  }
}

// A task's panels lie a quarter of the matrix apart. Consecutive tasks then continue the same four
// memory streams, and a gate's panel meets the one that it gates.
template <class Isa, class Format>
void multiply(const Linear& op, const void* prepared, int64_t task) {
  // Up to this many rows can take all the streams at once, which reads faster.
  constexpr int kFewRows = Format::kTileRows * Format::kTilePanels / kPanelsPerTask;
  const int64_t panel_stride = op.weights.panels / kPanelsPerTask;
  alignas(64) float sums[kRowsPerSweep * kTaskOutputs];
  for (int64_t first = 0; first < op.rows; first += kRowsPerSweep) {
    const auto* inputs = static_cast<const typename Format::Group*>(prepared) + first;
    const int rows = smaller<int64_t>(kRowsPerSweep, op.rows - first);
    std::memset(sums, 0, rows * kTaskOutputs * sizeof(float));
    for (int r = 0; r < rows; ++r) prefetch_outputs(op, first + r, task, panel_stride);
    if (rows > kFewRows) {
      sweep<Format, Format::kTileRows, Format::kTilePanels>(op, inputs, task, rows, sums);
    } else if constexpr (kFewRows > 0) {
      sweep<Format, kFewRows, kPanelsPerTask>(op, inputs, task, rows, sums);
    }
    for (int r = 0; r < rows; ++r) {
      finish_row<Isa>(op, first + r, task, panel_stride, sums + r * kTaskOutputs);
    }
  }
}

template <class Isa, class Format>
constexpr WeightKernels weight_kernels() {
  return {sizeof(typename Format::Group), Format::kBlockBytes, prepare_row<Isa, Format>,
          multiply<Isa, Format>, Format::unpack};
}

}  // namespace
}  // namespace specc
