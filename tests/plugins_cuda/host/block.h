// Runs a CUDA block on one CPU thread, with a fiber for each of its threads.
//
// A warp runs as far as it can before the next one starts, so a missing barrier gives a wrong
// result every time rather than now and then.
#pragma once

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>

namespace host {

constexpr int kLanes = 32, kMaxThreads = 1024;

inline void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "the kernel broke a rule of CUDA: %s\n", rule);
  std::abort();
}

class Block {
 public:
  enum State { kReady, kAtWarpStep, kAtBarrier, kFinished };

  int thread() const { return thread_; }

  void run(int threads, bool last_warp_first, std::function<void()> body) {
    require(threads % kLanes == 0 && threads <= kMaxThreads, "whole warps, 1024 threads at most");
    body_ = body;
    for (int unfinished = threads; unfinished > 0;) {
      if (unfinished == threads) std::fill_n(states_, threads, kReady);
      for (int first = 0; first < threads; first += kLanes) {
        run_warp(last_warp_first ? threads - kLanes - first : first);
      }
      unfinished = std::count(states_, states_ + threads, kAtBarrier);
      require(unfinished == 0 || unfinished == threads, "every thread reaches a barrier");
    }
  }

  void pause(State state) {
    states_[thread_] = state;
    jump(fibers_[thread_], scheduler_);
  }

 private:
  static constexpr size_t kStackBytes = 64 << 10;

  struct Fiber {
    void* registers[5];
    const void* stack;
    size_t stack_bytes;
  };

  void run_warp(int first) {
    State* lanes = states_ + first;
    for (int waiting = kLanes; waiting > 0;) {
      for (thread_ = first; thread_ < first + kLanes; ++thread_) {
        if (!fibers_[thread_].stack) make_fiber();
        jump(scheduler_, fibers_[thread_]);
      }
      waiting = std::count(lanes, lanes + kLanes, kAtWarpStep);
      require(waiting == 0 || waiting == kLanes, "every lane takes part in a warp's step");
    }
  }

  // ucontext only starts a fiber: its switches make system calls, which would take most of the
  // time.
  [[gnu::no_sanitize_address]] void make_fiber() {
    static Block* self;
    static ucontext_t context;
    self = this;
    getcontext(&context);
    context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
    fibers_[thread_].stack = context.uc_stack.ss_sp;
    fibers_[thread_].stack_bytes = kStackBytes;
    makecontext(&context, [] { self->serve(); }, 0);
    if (__builtin_setjmp(scheduler_.registers) == 0) {
      leave_for(fibers_[thread_]);
      setcontext(&context);
    }
    arrive(nullptr);
  }

  void serve() {
    arrive(&scheduler_);
    for (pause(kReady);; pause(kFinished)) body_();
  }

  [[gnu::noinline, gnu::no_sanitize_address]] void jump(Fiber& from, Fiber& to) {
    if (__builtin_setjmp(from.registers) == 0) {
      leave_for(to);
      resume(to);
    }
    arrive(&from == &scheduler_ ? nullptr : &scheduler_);
  }

  [[gnu::noipa, gnu::no_sanitize_address]] static void resume(Fiber& fiber) {
    __builtin_longjmp(fiber.registers, 1);
  }

#ifdef __SANITIZE_ADDRESS__
  void leave_for(const Fiber& to) {
    __sanitizer_start_switch_fiber(&fake_stack_, to.stack, to.stack_bytes);
  }
  void arrive(Fiber* from) {
    __sanitizer_finish_switch_fiber(fake_stack_, from ? &from->stack : nullptr,
                                    from ? &from->stack_bytes : nullptr);
  }
  void* fake_stack_ = nullptr;
#else
  void leave_for(const Fiber&) {}
  void arrive(Fiber*) {}
#endif

  std::function<void()> body_;
  Fiber scheduler_{}, fibers_[kMaxThreads]{};
  State states_[kMaxThreads];
  int thread_ = 0;
};

inline Block block;

}  // namespace host
