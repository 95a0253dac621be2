// The matrix product's loops. A weight format supplies the arithmetic of one block:
//
//   Block                        kBlock encoded inputs of one row
//   encode(inputs, block)
//   accumulate(weights, panel, panel_stride, index, blocks, rows, sums)
//   unpack(weights, output, count, to)
//
// Each output is summed block by block in input order, whichever rows and threads share the call.
#pragma once

#include "kernels/activations.h"

namespace specc {
namespace {

// Rows whose running sums stay in the first-level cache while the weights stream past.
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
  const float* input = op.input + row * op.inputs;
  const float centre = op.norm_bias ? mean_of<Isa>(input, op.inputs) : 0;
  const float gain = op.norm_weight ? inverse_rms<Isa>(input, op.inputs, centre, op.epsilon) : 1;
  for (int64_t block = 0; block < op.weights.blocks; ++block) {
    float values[kBlock];
    for (int offset = 0; offset < kBlock; offset += kLanes) {
      const int64_t i = smaller(block * kBlock + offset, op.inputs), left = op.inputs - i;
      L x = L::load(input + i, left, 0);
      if (op.norm_weight)
        x = (x - L::all(centre)) * L::all(gain) * L::load(op.norm_weight + i, left, 0);
      if (op.norm_bias) x = x + L::load(op.norm_bias + i, left, 0);
      if (op.input_scales) x = x * L::load(op.input_scales + i, left, 0);
      x.store(values + offset);
    }
    Format::encode(values, static_cast<typename Format::Block*>(prepared)[block * op.rows + row]);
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

// Requests the share of a coming block that is due while panels [first, first + Panels) compute.
// Taking a line from each stream in turn reads a third faster than finishing one stream first.
template <int BlockBytes, int Panels>
SPECC_INLINE void prefetch_next_block(const void* block, size_t stream_stride, int first) {
  constexpr int kShare = BlockBytes / kPanelsPerTask, kAhead = BlockBytes < 512 ? 512 : BlockBytes;
  SPECC_UNROLL for (int line = 0; line < Panels * kShare; line += kCacheLine) {
    SPECC_UNROLL for (int stream = 0; stream < kPanelsPerTask; ++stream) {
      prefetch(block, stream * stream_stride + kAhead + first * kShare + line, kCacheLine);
    }
  }
}

// A task's panels lie a quarter of the matrix apart. Consecutive tasks then continue the same four
// memory streams, and a gate's panel meets the one that it gates.
template <class Isa, class Format>
void multiply(const Linear& op, const void* prepared, int64_t task) {
  const auto* blocks = static_cast<const typename Format::Block*>(prepared);
  const int64_t panel_stride = op.weights.panels / kPanelsPerTask;
  alignas(64) float sums[kRowsPerSweep * kTaskOutputs];
  for (int64_t first = 0; first < op.rows; first += kRowsPerSweep) {
    const int rows = smaller<int64_t>(kRowsPerSweep, op.rows - first);
    std::memset(sums, 0, rows * kTaskOutputs * sizeof(float));
    for (int64_t index = 0; index < op.weights.blocks; ++index) {
      if (index < rows) prefetch_outputs(op, first + index, task, panel_stride);
      Format::accumulate(op.weights, task, panel_stride, index, blocks + index * op.rows + first,
                         rows, sums);
    }
    for (int r = 0; r < rows; ++r) {
      finish_row<Isa>(op, first + r, task, panel_stride, sums + r * kTaskOutputs);
    }
  }
}

template <class Isa, class Format>
constexpr WeightKernels weight_kernels() {
  return {sizeof(typename Format::Block), prepare_row<Isa, Format>, multiply<Isa, Format>,
          Format::unpack};
}

}  // namespace
}  // namespace specc
