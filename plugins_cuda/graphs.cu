// CUDA graphs, for the TensorRT engine: pycuda has no interface to them.
#include <cuda_runtime.h>

#include "api.h"

namespace {

const char* message(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

SPECC_EXPORT const char* specc_begin_capture(cudaStream_t stream) {
  return message(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
}

SPECC_EXPORT const char* specc_end_capture(cudaStream_t stream, cudaGraphExec_t* graph) {
  cudaGraph_t captured = nullptr;
  cudaError_t status = cudaStreamEndCapture(stream, &captured);
  if (status == cudaSuccess) {
    status = cudaGraphInstantiate(graph, captured, 0);
    cudaGraphDestroy(captured);
  }
  cudaGetLastError();  // This clears the error, since plain launches follow a failed capture.
  return message(status);
}

SPECC_EXPORT const char* specc_launch_graph(cudaGraphExec_t graph, cudaStream_t stream) {
  return message(cudaGraphLaunch(graph, stream));
}

SPECC_EXPORT const char* specc_destroy_graph(cudaGraphExec_t graph) {
  return message(cudaGraphExecDestroy(graph));
}
