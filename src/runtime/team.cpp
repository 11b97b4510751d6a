#include "runtime/team.h"

#include <omp.h>

#include <algorithm>
#include <exception>
#include <thread>

namespace graphopt::runtime {
namespace {

constexpr uint64_t kOneJob = 1 << 16;
constexpr uint64_t kDismissal = UINT64_MAX;

thread_local Team* led = nullptr;

// With more threads than cores, the one that is waited for needs this one's core.
template <typename Condition>
void wait_until(const Condition& holds) {
  constexpr int kSpins = 2000;  // some tens of microseconds
  for (int spins = 0; !holds(); spins = std::min(spins + 1, kSpins)) {
    if (spins == kSpins) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

}  // namespace

Team* Team::current() { return led; }

void Team::lead(const std::function<void()>& action) {
  Team team;
  std::exception_ptr failure;
#pragma omp parallel
  if (omp_get_thread_num() > 0) {
    team.serve(omp_get_thread_num());
  } else {
    team.size_ = std::min(omp_get_num_threads(), static_cast<int>(kOneJob - 1));
    led = &team;
    try {
      action();
    } catch (...) {
      failure = std::current_exception();
    }
    led = nullptr;
    team.job_.store(kDismissal, std::memory_order_release);
  }
  if (failure) std::rethrow_exception(failure);
}

void Team::run(int64_t threads, const void* body, Call* call) {
  const auto workers = static_cast<int>(std::min<int64_t>(threads, size_));
  unfinished_.store(workers - 1, std::memory_order_relaxed);
  body_ = body;
  call_ = call;
  const uint64_t count = job_.load(std::memory_order_relaxed) / kOneJob;
  job_.store(((count + 1) * kOneJob) + workers, std::memory_order_release);
  call(body, 0, workers);
  wait_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
}

// A worker may miss a job that has no part for it, but the leader waits for one that has.
void Team::serve(int worker) {
  for (uint64_t job = 0;;) {
    const uint64_t last = job;
    wait_until([&] { return (job = job_.load(std::memory_order_acquire)) != last; });
    if (job == kDismissal) return;
    if (const auto workers = static_cast<int>(job % kOneJob); worker < workers) {
      call_(body_, worker, workers);
      unfinished_.fetch_sub(1, std::memory_order_release);
    }
  }
}

}  // namespace graphopt::runtime
