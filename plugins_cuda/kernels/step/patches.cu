// Applies the host's changes to the seats, in the stream's order, so that no step sees half of one.
#include "kernels/step/seats.cuh"

namespace specc {
namespace {

__global__ void __launch_bounds__(kStepThreads) patch(int32_t* memory, const int32_t* patches) {
  const Patch own = reinterpret_cast<const Patch*>(patches)[blockIdx.x];
  for (int i = threadIdx.x; i < own.count; i += kStepThreads) {
    memory[own.to + i] = patches[own.from + i];
  }
}

}  // namespace

size_t specc_step_bytes(int seats) {
  const size_t tables = (kHistories + seats) * kRecycledTokens * sizeof(Recycled);
  return sizeof(StepMemory) + seats * sizeof(Draft) + tables;
}

const char* specc_patch(int32_t* memory, const int32_t* patches, int count, void* stream) {
  return Launch{dim3(count), kStepThreads, 0, stream}(patch, memory, patches);
}

}  // namespace specc
