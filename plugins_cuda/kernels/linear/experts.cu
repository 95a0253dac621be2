// A mixture of experts: route the rows, run two grouped matmuls, and add up each row's results.
#include <algorithm>

#include "kernels/arithmetic.cuh"
#include "tiles.h"

namespace specc {
namespace {

constexpr int kRouteWarps = 16, kRouteThreads = kRouteWarps * kWarp, kAddThreads = 128;

struct Buffers {
  int *experts, *sorted;  // Each choice's expert, and the choices in the order of their experts.
  float* shares;
  ExpertTask* tasks;
  uint16_t *inner, *results;
  size_t bytes;
};

// Each expert's last task may be short.
int most_tasks(const Experts& call, int task_rows) {
  const int choices = call.inner.rows * call.chosen;
  return std::min(choices / task_rows + call.count, choices);
}

Buffers buffers_of(const Experts& call) {
  const size_t choices = static_cast<size_t>(call.inner.rows) * call.chosen;
  Workspace space(call.workspace);
  return {space.take<int>(choices),
          space.take<int>(choices),
          space.take<float>(choices),
          space.take<ExpertTask>(choices),
          space.take<uint16_t>(choices * call.inner.outputs),
          space.take<uint16_t>(choices * call.inner.inputs),
          space.bytes()};
}

struct RouteMemory {
  int counts[kMaxExperts], starts[kMaxExperts], first_tasks[kMaxExperts + 1];
};

// One warp ranks a row's experts. The lowest id wins a tie.
template <class Half>
__device__ void choose(const Experts& call, const Buffers& buffers, int row, int* counts) {
  const uint16_t* logits = call.router_logits + static_cast<size_t>(row) * call.count;
  const int first = row * call.chosen;
  auto score_of = [&](int expert) {
    const float logit = Half::widen(logits[expert]);
    return call.choice_bias ? sigmoid(logit) + Half::widen(call.choice_bias[expert]) : logit;
  };
  Rank bound = ~Rank{0};
  float peak = 0, total = 0;
  for (int rank = 0; rank < call.chosen; ++rank) {
    Rank best = 0;
    for (int expert = lane_index(); expert < call.count; expert += kWarp) {
      const Rank own = rank_of(score_of(expert), expert);
      best = own <= bound ? max(best, own) : best;
    }
    best = reduce_lanes<kWarp>(best, Larger{});
    bound = best - 1;
    const int expert = index_of(best);
    const float logit = Half::widen(logits[expert]);
    peak = rank == 0 ? logit : peak;
    const float weight = call.choice_bias ? sigmoid(logit) : exponential(logit - peak);
    total += weight;
    if (lane_index() == rank % kWarp) {
      buffers.experts[first + rank] = expert, buffers.shares[first + rank] = weight;
      atomicAdd(&counts[expert], 1);
    }
  }
  if (call.normalize) {
    total += call.share_epsilon;
  } else if (call.choice_bias) {
    total = 1;
  } else {
    total = 0;
    for (int expert = lane_index(); expert < call.count; expert += kWarp) {
      total += exponential(Half::widen(logits[expert]) - peak);
    }
    total = reduce_lanes<kWarp>(total, Sum{});
  }
  for (int rank = lane_index(); rank < call.chosen; rank += kWarp) {
    buffers.shares[first + rank] = __fdividef(buffers.shares[first + rank], total);
  }
}

// One block sorts all choices by expert. The order within an expert varies, and changes no result.
template <class Half>
__global__ void __launch_bounds__(kRouteThreads)
    route(Experts call, Buffers buffers, int task_rows, int task_count) {
  auto& [counts, starts, first_tasks] = shared_memory<RouteMemory>();
  for (int expert = threadIdx.x; expert < call.count; expert += kRouteThreads) counts[expert] = 0;
  take_turn();
  __syncthreads();
  for (int row = warp_index(); row < call.inner.rows; row += kRouteWarps) {
    choose<Half>(call, buffers, row, counts);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    int start = 0, task = 0;
    for (int expert = 0; expert < call.count; ++expert) {
      starts[expert] = start, first_tasks[expert] = task;
      start += counts[expert], task += counts[expert] ? ceil_div(counts[expert], task_rows) : 0;
    }
    first_tasks[call.count] = task;
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < call.count; expert += kRouteThreads) {
    for (int done = 0, task = first_tasks[expert]; done < counts[expert]; done += task_rows) {
      buffers.tasks[task++] = {expert, starts[expert] + done,
                               min(counts[expert] - done, task_rows)};
    }
  }
  for (int task = first_tasks[call.count] + threadIdx.x; task < task_count; task += kRouteThreads) {
    buffers.tasks[task] = {};
  }
  __syncthreads();
  for (int choice = threadIdx.x; choice < call.inner.rows * call.chosen; choice += kRouteThreads) {
    buffers.sorted[atomicAdd(&starts[buffers.experts[choice]], 1)] = choice;
  }
}

// A row adds its experts' results in the order of its own ranking.
template <class Half>
__global__ void __launch_bounds__(kAddThreads) add_experts(Experts call, Buffers buffers) {
  take_turn();
  const size_t row = blockIdx.x, width = call.inner.inputs;
  const size_t first = (blockIdx.y * kAddThreads + threadIdx.x) * kChunk;
  if (first >= width) return;
  Floats<Half> sums;
  if (call.inner.residual) sums = Floats<Half>(chunk_at(call.inner.residual + row * width + first));
  for (size_t choice = row * call.chosen; choice < (row + 1) * call.chosen; ++choice) {
    const Floats<Half> result(chunk_at(buffers.results + choice * width + first));
    SPECC_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      sums.at[i] = fmaf(result.at[i], buffers.shares[choice], sums.at[i]);
    }
  }
  *reinterpret_cast<uint4*>(call.inner.output + row * width + first) = sums.packed();
}

}  // namespace

size_t workspace_bytes(const Experts& call) { return buffers_of(call).bytes; }

const char* launch(const Experts& call, void* stream) {
  const Buffers buffers = buffers_of(call);
  const int choices = call.inner.rows * call.chosen;
  // Rows spread unevenly, so a tile has room for twice an expert's average.
  const int tile = likely_tile(std::min(2 * choices / call.count, call.inner.rows),
                               2 * call.chosen * call.inner.outputs);
  const int task_rows = kTiles[tile].rows, task_count = most_tasks(call, task_rows);

  Linear inner = call.inner, down{};
  inner.residual = nullptr, inner.output = buffers.inner;
  inner.routing = {buffers.tasks, buffers.sorted, task_count, call.chosen};
  down.input = buffers.inner, down.output = buffers.results, down.matrix = call.down;
  down.routing = {buffers.tasks, buffers.sorted, task_count, 1};
  down.type = inner.type, down.inputs = inner.outputs, down.outputs = inner.inputs;

  const Launch routing{dim3(1), kRouteThreads, sizeof(RouteMemory), stream, true};
  const dim3 rows(inner.rows, ceil_div(inner.inputs, kAddThreads * kChunk));
  const Launch adding{rows, kAddThreads, 0, stream, true};
  return with_half(inner.type, [&](auto half) {
    const char* error = routing(route<decltype(half)>, call, buffers, task_rows, task_count);
    if (!error) error = launch(inner, tile, stream);
    if (!error) error = launch(down, tile, stream);
    return error ? error : adding(add_experts<decltype(half)>, call, buffers);
  });
}

}  // namespace specc
