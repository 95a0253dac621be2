#include "thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "kernels/kernels.h"
#include "system.h"

namespace specc {
namespace {

using Clock = std::chrono::steady_clock;

// This is longer than the gap between two engine calls of a step, so only an idle model sleeps.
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

// Prefetches a worker's share of the next job's weights, a cache line from each stream in turn.
class IdlePrefetcher {
 public:
  IdlePrefetcher() = default;
  IdlePrefetcher(const Streams& streams, int thread, int threads)
      : streams_(streams),
        next_(streams.bytes * thread / threads),
        end_(next_ + std::min(streams.bytes / threads, kMostBytes / streams.count)) {}

  bool advance() {
    if (next_ >= end_) return false;
    for (size_t stream = 0; stream < streams_.count; ++stream) {
      const uintptr_t address = streams_.address + stream * streams_.bytes + next_;
      __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);
    }
    next_ += kCacheLine;
    return true;
  }

 private:
  static constexpr size_t kMostBytes = 768 << 10;  // This is about the size of an L2 cache.
  Streams streams_;
  size_t next_ = 0, end_ = 0;
};

// Tasks that nobody has started. Both ends change in one atomic operation.
struct alignas(8) Range {
  uint32_t first = 0, end = 0;
};

class Pool {
 public:
  void run(int threads, int64_t tasks, TaskFunction function, const void* context,
           const Streams& next) {
    const std::lock_guard turn(callers_);
    for (; workers_ + 1 < threads; ++workers_) {
      std::thread(&Pool::serve, this, workers_ + 1).detach();
    }
    function_ = function;
    context_ = context;
    threads_ = threads;
    next_ = next;
    for (int thread = 0; thread < threads; ++thread) {
      const uint32_t first = tasks * thread / threads, end = tasks * (thread + 1) / threads;
      shares_[thread].tasks.store({first, end}, std::memory_order_relaxed);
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
    std::atomic<Range> tasks{Range{}};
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
    std::atomic<Range>& own = shares_[thread].tasks;
    do {
      for (Range left = own; left.first < left.end;) {
        if (!own.compare_exchange_weak(left, {left.first + 1, left.end})) continue;
        function_(context_, left.first, thread);
        left = own;
      }
    } while (steal(thread));
  }

  // Takes the far half of another thread's tasks, so that both go on reading consecutive memory.
  bool steal(int thread) {
    for (int i = 1; i < threads_; ++i) {
      std::atomic<Range>& other = shares_[(thread + i) % threads_].tasks;
      for (Range left = other; left.first < left.end;) {
        const uint32_t middle = left.first + (left.end - left.first) / 2;
        if (!other.compare_exchange_weak(left, {left.first, middle})) continue;
        shares_[thread].tasks = {middle, left.end};
        return true;
      }
    }
    return false;
  }

  [[noreturn]] void serve(int thread) {
    Share& share = shares_[thread];
    IdlePrefetcher ahead;
    for (uint64_t job = 0;;) {
      const auto invited = [&] { return share.invited_to != job; };
      while (!invited() && ahead.advance()) continue;
      if (!spin_until(invited, kSpinTime)) {
        std::unique_lock lock(share.sleep_mutex);
        share.asleep = true;
        share.wake.wait(lock, invited);
        share.asleep = false;
      }
      job = share.invited_to;
      ++helping_;
      if (open_job_ == job) {
        if (next_.count) ahead = {next_, thread, threads_};
        work(thread);
      }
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
  Streams next_;
  Share shares_[kMaxThreads];
};

// The pool is never destroyed, since its workers outlive main. A forked child starts a new one.
Pool& pool() {
  static Pool* instance = [] {
    after_fork([] { instance = new Pool; });
    return new Pool;
  }();
  return *instance;
}

}  // namespace

void run_tasks(int threads, int64_t tasks, TaskFunction function, const void* context,
               const Streams& next) {
  if (threads > 1 && tasks > 1) {
    pool().run(static_cast<int>(std::min<int64_t>(threads, tasks)), tasks, function, context, next);
  } else {
    for (int64_t task = 0; task < tasks; ++task) function(context, task, 0);
  }
}

}  // namespace specc
