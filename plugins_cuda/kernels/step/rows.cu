// Gathers, scatters and moves rows of floats, such as the target's features, and copies states.
#include "kernels/common.cuh"

namespace specc {
namespace {

constexpr int kThreads = 256;

// Returns the row that an index names, or -1 if the index is padding or out of range.
__device__ int row_at(const RowCopy& call, const int32_t* index, int row) {
  if (!index) return row;
  const int named = index[row * call.index_stride];
  return named < call.limit ? named : -1;
}

// A thread owns one column. In a grid of height 1, it therefore copies the rows in order.
__global__ void __launch_bounds__(kThreads) copy_rows(RowCopy call) {
  const size_t column = blockIdx.x * kThreads + threadIdx.x, width = call.width;
  if (column >= width) return;
  for (int row = blockIdx.y; row < call.rows; row += gridDim.y) {
    const int from = row_at(call, call.source_rows, row);
    const int to = row_at(call, call.destination_rows, row);
    if (from < 0 && call.source == call.destination) return;  // Padding ends a list of moves.
    if (from < 0 || to < 0) continue;
    call.destination[to * width + column] = call.source[from * width + column];
  }
}

}  // namespace

const char* launch(const Copy& call, void* stream) {
  return copy_on_device(call.to, call.from, call.bytes, stream);
}

const char* specc_copy_rows(const RowCopy* call, void* stream) {
  const int height = call->source == call->destination ? 1 : call->rows;
  const Launch launch{dim3(ceil_div(call->width, kThreads), height), kThreads, 0, stream};
  return launch(copy_rows, *call);
}

}  // namespace specc
