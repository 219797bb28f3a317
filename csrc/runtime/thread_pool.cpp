#include "runtime/thread_pool.h"

#include <chrono>

namespace tokenmill {
namespace {

// Long enough to span the gap between two steps, so that only an idle pool sleeps.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr int kPausesPerYield = 256;

void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins for some microseconds and then offers the core to others. Returns whether the wait is over.
template <class Predicate>
bool spin_briefly(Predicate is_over) {
  for (int i = 0; i < kPausesPerYield; ++i) {
    if (is_over()) return true;
    pause();
  }
  std::this_thread::yield();
  return false;
}

template <class T, class Predicate>
T await_value(const std::atomic<T>& atomic, Predicate is_wanted) {
  T value{};
  const auto is_over = [&] { return is_wanted(value = atomic.load()); };
  if (spin_briefly(is_over)) return value;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!spin_briefly(is_over)) {
    if (std::chrono::steady_clock::now() > deadline) atomic.wait(value);
  }
  return value;
}

}  // namespace

ThreadPool::ThreadPool(int num_threads) : shares_(size_t(num_threads)) {
  try {
    for (int thread = 1; thread < num_threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  is_stopping_ = true;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run_erased(Index num_tasks, const void* function, Call call) {
  if (num_tasks <= 1 || workers_.empty()) {
    for (Index task = 0; task < num_tasks; ++task) call(function, task, 0);
    return;
  }
  function_ = function;
  call_ = call;
  for (int thread = 0; thread < num_threads(); ++thread) {
    Share& share = shares_[size_t(thread)];
    share.next.store(num_tasks * thread / num_threads(), std::memory_order_relaxed);
    share.end = num_tasks * (thread + 1) / num_threads();
  }
  ++round_;
  round_.notify_all();
  take_tasks(0);
  ++round_;
  await_value(num_joined_, [](int count) { return count == 0; });
}

void ThreadPool::take_tasks(int thread) {
  for (int turn = 0; turn < num_threads(); ++turn) {
    Share& share = shares_[size_t((thread + turn) % num_threads())];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const Index task = share.next.fetch_add(1, std::memory_order_relaxed);
      if (task < share.end) call_(function_, task, thread);
    }
  }
}

void ThreadPool::serve(int thread) {
  for (uint32_t served = 0;;) {
    served = await_value(round_, [&](uint32_t round) { return round % 2 && round != served; });
    if (is_stopping_) return;
    // Join first, then look again: either this sees the round closed or the caller waits for it.
    ++num_joined_;
    if (round_ == served) take_tasks(thread);
    if (--num_joined_ == 0) num_joined_.notify_one();
  }
}

}  // namespace tokenmill
