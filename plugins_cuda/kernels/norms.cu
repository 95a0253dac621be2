// The norms that no matmul follows, and the cap on logits.
#include "arithmetic.cuh"

namespace specc {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;

// A warp takes one span of one row. A span without a norm is copied.
template <class Half>
__global__ void __launch_bounds__(kThreads) normalise(RowNorms call) {
  take_turn();
  RowNorms::Part part = call.parts[0];
  size_t start = static_cast<size_t>(blockIdx.x) * call.width;
  int span = blockIdx.y * kWarps + warp_index();
  SPECC_UNROLL
  for (int next = 1; next < 3; ++next) {
    if (span < part.spans) break;
    span -= part.spans, start += part.spans * part.size, part = call.parts[next];
  }
  if (span >= part.spans) return;
  start += span * part.size;

  const uint16_t* input = call.input + start;
  const Moments moments =
      part.norm.weight ? moments_of<Half>(input, part.size, part.norm) : Moments{};
  for (int first = lane_index() * kChunk; first < part.size; first += kWarp * kChunk) {
    Floats<Half> values = ChunkNorm<Half>(part.norm, first)(chunk_at(input + first), moments);
    if (call.residual) {
      const Floats<Half> residual(chunk_at(call.residual + start + first));
      SPECC_UNROLL
      for (int i = 0; i < kChunk; ++i) values.at[i] += residual.at[i];
    }
    *reinterpret_cast<uint4*>(call.output + start + first) = values.packed();
  }
}

template <class Half>
__global__ void __launch_bounds__(kThreads) cap_values(Softcap call) {
  take_turn();
  const size_t index = static_cast<size_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (index < call.size) {
    call.output[index] = narrow<Half>(softcap(Half::widen(call.input[index]), call.cap));
  }
}

}  // namespace

const char* launch(const RowNorms& call, void* stream) {
  const int spans = call.parts[0].spans + call.parts[1].spans + call.parts[2].spans;
  const Launch launch{dim3(call.rows, ceil_div(spans, kWarps)), kThreads, 0, stream, true};
  return with_half(call.type, [&](auto half) { return launch(normalise<decltype(half)>, call); });
}

const char* launch(const Softcap& call, void* stream) {
  const Launch launch{dim3((call.size + kThreads - 1) / kThreads), kThreads, 0, stream, true};
  return with_half(call.type, [&](auto half) { return launch(cap_values<decltype(half)>, call); });
}

}  // namespace specc
