// The loops of a matmul. A weight format supplies the arithmetic:
//
//   kBlockBytes                  the size of a block of one panel's weights
//   kSpan, kSpanHalves           the inputs that share a scale, and the size of a panel's scales
//   there Group                        Group::kBlocks blocks of one row's encoded inputs
//   encode(inputs, blocks, group, stride)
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
// A row is encoded this many inputs at a time, so that reads from another core's cache overlap.
constexpr int kEncodedInputs = 2 * kWideSpan;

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
  constexpr int kRun = kEncodedInputs;
  const float* input = op.input + (op.input_rows ? op.input_rows[row] : row) * op.inputs;
  const float centre = op.norm_bias ? mean_of<Isa>(input, op.inputs) : 0;
  const float gain = op.norm_weight ? inverse_rms<Isa>(input, op.inputs, centre, op.epsilon) : 1;
  const int64_t inputs = op.inputs;
  const float *weight = op.norm_weight, *bias = op.norm_bias, *scales = op.input_scales;
  const auto scaled = [=](int64_t i, int64_t left) {
    L x = L::load(input + i, left, 0);
    if (weight) x = (x - L::all(centre)) * L::all(gain) * L::load(weight + i, left, 0);
    if (bias) x = x + L::load(bias + i, left, 0);
    return scales ? x * L::load(scales + i, left, 0) : x;
  };
  auto* group = static_cast<typename Format::Group*>(prepared) + row;
  for (int64_t first = 0; first < op.inputs; first += kRun) {
    const int count = smaller<int64_t>(kRun, op.weights.blocks * kBlock - first);
    alignas(64) float values[kRun];
    const int whole = smaller<int64_t>(kRun, inputs - first) / kLanes * kLanes;
    int offset = 0;
    for (; offset < whole; offset += kLanes) scaled(first + offset, kLanes).store(values + offset);
    // Blocks are encoded four at a time.
    for (; offset < count + count % (4 * kBlock); offset += kLanes) {
      const int64_t i = smaller(first + offset, inputs);
      scaled(i, inputs - i).store(values + offset);
    }
    Format::encode(values, count / kBlock, group, op.rows);
    group += kRun / kBlock / Format::Group::kBlocks * op.rows;
  }
}

// Another core probably touched these lines last, and they would stall `finish_panel`.
SPECC_INLINE void prefetch_outputs(const Linear& op, int64_t row, int64_t panel,
                                   int64_t panel_stride) {
  for (int64_t column = panel * kLanes; column < op.outputs; column += panel_stride * kLanes) {
    __builtin_prefetch(op.output + row * op.outputs + column, 1);
    if (op.residual) __builtin_prefetch(op.residual + row * op.outputs + column);
  }
}

// Applies the bias, the activation and the residual to one panel's sums of some rows.
template <class Isa, bool Whole>
void finish_panel(const Linear& op, int64_t first, int rows, int64_t column, const float* sums) {
  using L = Lanes<Isa>;
  const int64_t width = op.outputs, left = Whole ? kLanes : width - column;
  const Activation activation = op.activation;
  const bool gated = op.gated;
  const float* bias = op.bias ? op.bias + column : nullptr;
  const float* residual = op.residual ? op.residual + first * width + column : nullptr;
  float* output = op.output + first * width + column;
  for (int r = 0; r < rows; ++r, sums += kTaskOutputs) {
    const auto half = [&](int index) {
      const L sum = L::load(sums + index * kTaskOutputs / 2);
      return bias ? sum + L::load(bias + index * width, left, 0) : sum;
    };
    L y = half(0);
    if (activation != Activation::kNone) y = activate(activation, y);
    if (gated)
      y = activation == Activation::kClampedSilu ? clamped_swiglu(y, half(1)) : y * half(1);
    if (residual) y = y + L::load(residual + r * width, left, 0);
    y.store(output + r * width, left);
  }
}

// Prefetches a task's next weights while the present ones are multiplied, a cache line from each
// stream in turn. An even pace keeps the memory busy, whereas a burst would stall the arithmetic.
struct WeightPrefetcher {
  const uint8_t* next;
  size_t stream_stride, step;
  bool bypasses_cache;

  // Call it once for every kPanelsPerTask lines that are read. The L2 cache can wait for more lines
  // at once, but a tile of one panel has too little work to hide its latency.
  template <int Panels>
  SPECC_INLINE void keep_pace() {
    forget(next);
    if (bypasses_cache) {
      fetch<kNoLevel>();
    } else {
      fetch<Panels == 1 ? kFirstLevel : kSecondLevel>();
    }
    next += step;
  }

  template <CacheLevel Level>
  SPECC_INLINE void fetch() const {
    SPECC_UNROLL for (int stream = 0; stream < kPanelsPerTask; ++stream) {
      prefetch<Level>(next, stream * stream_stride, kCacheLine);
    }
  }
};

// A part of a matmul: some rows times some of a task's panels, over a run of blocks.
template <class Group>
struct Tile {
  const uint8_t* values;  // The first panel's first block, and its first scales.
  const Half* scales;
  size_t stride, scale_stride;  // The distances between panels.
  const Group* inputs;          // The first row's first group.
  int64_t input_stride;         // The distance between a row's groups.
  int blocks;
  float* sums;
};

// Adds one task's matmul to the sums of these rows. Each run of weights stays in the L1 cache until
// every tile has used it.
template <class Format, int MostRows, int Panels>
__attribute__((flatten, noinline)) void sweep(const Linear& op,
                                              const typename Format::Group* inputs, int64_t task,
                                              int rows, float* sums) {
  constexpr int kGroupBlocks = Format::Group::kBlocks;
  constexpr int kRun = Format::kTilePanels > 1 ? 4096 / Format::kBlockBytes : kGroupBlocks;
  constexpr int kAhead = 1024 + (Panels < kPanelsPerTask ? kRun * Format::kBlockBytes : 0);
  const size_t blocks = op.weights.blocks, tasks = op.weights.panels / kPanelsPerTask;
  const auto halves_in = [](size_t count) {
    return spans_in(count, larger(Format::kSpan, kBlock)) * Format::kSpanHalves;
  };
  const size_t panel_bytes = blocks * Format::kBlockBytes, panel_halves = halves_in(blocks);
  const size_t stride = tasks * panel_bytes, scale_stride = tasks * panel_halves;
  const auto* values = static_cast<const uint8_t*>(op.weights.values) + task * panel_bytes;
  const Half* scales = op.weights.scales + task * panel_halves;
  // It uses as few tiles as it can, all of about one size.
  const int tiles = (rows + MostRows - 1) / MostRows, size = rows / tiles,
            larger_tiles = rows % tiles;
  WeightPrefetcher ahead{nullptr, stride, (kCacheLine + tiles - 1u) / tiles,
                         op.weights.bypasses_cache};
  for (size_t block = 0; block < blocks; block += kRun) {
    const int run = smaller<size_t>(kRun, blocks - block);
    ahead.next = values + kAhead;
    for (int panel = 0; panel < kPanelsPerTask; panel += Panels) {
      Tile<typename Format::Group> tile{values + panel * stride,
                                        scales + panel * scale_stride,
                                        stride,
                                        scale_stride,
                                        inputs,
                                        op.rows,
                                        run,
                                        sums + panel * kLanes};
      for (int t = 0; t < tiles; ++t) {
        const int count = size + (t < larger_tiles);
        with_count<MostRows>(count, [&](auto constant) {
          Format::template tile<constant.value, Panels>(tile, ahead);
        });
        tile.inputs += count, tile.sums += count * kTaskOutputs;
      }
    }
    values += kRun * Format::kBlockBytes, scales += halves_in(kRun);
    inputs += kRun / kGroupBlocks * op.rows;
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
    for (int p = 0; p < kPanelsPerTask / (op.gated ? 2 : 1); ++p) {
      const int64_t column = (task + p * panel_stride) * kLanes;
      if (column + kLanes <= op.outputs) {
        finish_panel<Isa, true>(op, first, rows, column, sums + p * kLanes);
      } else if (column < op.outputs) {
        finish_panel<Isa, false>(op, first, rows, column, sums + p * kLanes);
      }
    }
  }
}

template <class Isa, class Format>
constexpr WeightKernels weight_kernels() {
  return {Format::Group::kBlocks, sizeof(typename Format::Group),
          Format::kBlockBytes,    Format::kSpan,
          Format::kSpanHalves,    prepare_row<Isa, Format>,
          multiply<Isa, Format>,  Format::unpack};
}

}  // namespace
}  // namespace specc
