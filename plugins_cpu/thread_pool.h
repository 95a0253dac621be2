// One thread pool serves the whole process. ONNX Runtime would give each session its own, and the
// target's spinning threads would then take the cores from the drafter's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specc {

constexpr int kMaxThreads = 256;

using TaskFunction = void (*)(const void* context, int64_t task, int thread);

// Memory that a later job's tasks will read: `count` streams of `bytes`, end to end, each in the
// tasks' order. It is only ever prefetched, so it need not still be there.
struct Streams {
  uintptr_t address = 0;
  size_t count = 0, bytes = 0;
};

void run_tasks(int threads, int64_t tasks, TaskFunction function, const void* context,
               const Streams& next);

// Calls body(task, thread) for every task in [0, tasks), on the caller and up to threads - 1
// workers. Each thread takes a run of consecutive tasks, then half of what another has
// left. Once idle, a worker prefetches its part of `next`, which keeps the memory busy between
// jobs. `body` must not throw. Calls from several threads take turns.
template <class Body>
void parallel_for(int threads, int64_t tasks, const Body& body, const Streams& next = {}) {
  run_tasks(
      threads, tasks,
      [](const void* context, int64_t task, int thread) {
        (*static_cast<const Body*>(context))(task, thread);
      },
      &body, next);
}

}  // namespace specc
