#include "thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace specc {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gap between two engine calls of one step, so only an idle model sleeps.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Spins briefly, yielding now and then in case the awaited thread needs this very core.
template <class Ready>
bool spin_until(const Ready& ready, Clock::duration limit) {
  const auto start = Clock::now();
  do {
    for (int i = 0; i < 1024; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    std::this_thread::yield();
  } while (Clock::now() - start < limit);
  return false;
}

class Pool {
 public:
  void run(int threads, int64_t tasks, TaskFunction function, const void* context) {
    const std::lock_guard turn(callers_);
    for (; workers_ + 1 < threads; ++workers_) {
      std::thread(&Pool::serve, this, workers_ + 1).detach();
    }
    function_ = function;
    context_ = context;
    threads_ = threads;
    for (int thread = 0; thread < threads; ++thread) {
      shares_[thread].next.store(tasks * thread / threads, std::memory_order_relaxed);
      shares_[thread].end = tasks * (thread + 1) / threads;
    }
    open_job_ = ++jobs_;
    for (int thread = 1; thread < threads; ++thread) invite(shares_[thread]);
    work(0);
    // A worker that has not arrived yet is not waited for: it will find the job closed.
    open_job_ = 0;
    spin_until([&] { return helping_ == 0; }, Clock::duration::max());
  }

 private:
  struct alignas(128) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
    std::atomic<uint64_t> invited_to{0};
    std::atomic<bool> asleep{false};
    std::mutex sleep_mutex;
    std::condition_variable wake;
  };

  void invite(Share& share) {
    share.invited_to = jobs_;
    if (share.asleep) {
      const std::lock_guard lock(share.sleep_mutex);
      share.wake.notify_one();
    }
  }

  void work(int thread) {
    for (int i = 0; i < threads_; ++i) {
      Share& share = shares_[(thread + i) % threads_];
      for (int64_t task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
        function_(context_, task, thread);
      }
    }
  }

  [[noreturn]] void serve(int thread) {
    Share& share = shares_[thread];
    for (uint64_t job = 0;;) {
      const auto invited = [&] { return share.invited_to != job; };
      if (!spin_until(invited, kSpinTime)) {
        std::unique_lock lock(share.sleep_mutex);
        share.asleep = true;
        share.wake.wait(lock, invited);
        share.asleep = false;
      }
      job = share.invited_to;
      ++helping_;
      if (open_job_ == job) work(thread);
      --helping_;
    }
  }

  std::mutex callers_;
  int workers_ = 0;
  uint64_t jobs_ = 0;

  alignas(128) std::atomic<uint64_t> open_job_{0};
  std::atomic<int> helping_{0};
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  int threads_ = 0;
  Share shares_[kMaxThreads];
};

// Never destroyed, since its workers outlive main. A forked child has none, so it starts afresh.
Pool& pool() {
  static Pool* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new Pool; });
    return new Pool;
  }();
  return *instance;
}

}  // namespace

void run_tasks(int threads, int64_t tasks, TaskFunction function, const void* context) {
  if (threads > 1 && tasks > 1) {
    pool().run(static_cast<int>(std::min<int64_t>(threads, tasks)), tasks, function, context);
  } else {
    for (int64_t task = 0; task < tasks; ++task) function(context, task, 0);
  }
}

}  // namespace specc
