// Launches the matmul for a call's type of weights, and looks up rows of a quantised table.
#include "matmul.cuh"

namespace specc {
namespace {

constexpr int kLookupThreads = 128;

// A block takes one row. A bad id gets zeros.
template <class Half>
__global__ void __launch_bounds__(kLookupThreads) look_up(Embedding call) {
  using Own = Piece<Half, Format::kInt8>;
  const int id = call.ids[blockIdx.x];
  auto* output =
      reinterpret_cast<uint4*>(call.output + static_cast<size_t>(blockIdx.x) * call.width);
  for (int piece = threadIdx.x; piece < call.width / Own::kInputs; piece += kLookupThreads) {
    Own own{};
    if (id >= 0 && id < call.vocab_size) {
      const size_t index = static_cast<size_t>(id) * call.width + piece * Own::kInputs;
      own = {*reinterpret_cast<const uint4*>(call.table.values + index),
             call.table.scales[index / kBlock] * 0x10001u};
    }
    SPECC_UNROLL
    for (int chunk = 0; chunk < Own::kChunks; ++chunk) {
      output[piece * Own::kChunks + chunk] = own.chunk(chunk);
    }
  }
}

}  // namespace

const char* launch(const Linear& call, int tile, void* stream) {
  if (call.matrix.bits == 16) return launch_matmul<Format::kHalves>(call, tile, stream);
  if (call.matrix.bits == 8) return launch_matmul<Format::kInt8>(call, tile, stream);
  if (call.matrix.fp4) return launch_matmul<Format::kFp4>(call, tile, stream);
  return launch_matmul<Format::kInt4>(call, tile, stream);
}

const char* launch(const Linear& call, void* stream) {
  return launch(call, tile_for(call), stream);
}

const char* launch(const Embedding& call, void* stream) {
  const Launch launch{dim3(call.rows), kLookupThreads, 0, stream};
  return with_half(call.type, [&](auto half) { return launch(look_up<decltype(half)>, call); });
}

}  // namespace specc
