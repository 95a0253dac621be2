// One pool for the whole process. ONNX Runtime gives each session its own, and then the target's
// spinning threads would take the cores from the drafter's.
#pragma once

#include <cstdint>

namespace specc {

constexpr int kMaxThreads = 256;

using TaskFunction = void (*)(const void* context, int64_t task, int thread);

void run_tasks(int threads, int64_t tasks, TaskFunction function, const void* context);

// Calls body(task, thread) for every task in [0, tasks), on the caller and up to threads - 1
// workers. Each thread takes a run of consecutive tasks, then helps the others with theirs.
// `body` must not throw. Calls from several threads take turns.
template <class Body>
void parallel_for(int threads, int64_t tasks, const Body& body) {
  run_tasks(
      threads, tasks,
      [](const void* context, int64_t task, int thread) {
        (*static_cast<const Body*>(context))(task, thread);
      },
      &body);
}

}  // namespace specc
