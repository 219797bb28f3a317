// Runs the tasks of one operation on a fixed set of threads.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "kernels/kernel_set.h"

namespace tokenmill {

// Each thread starts on its own contiguous share of the tasks, which keeps its reads sequential,
// and then takes from the others. Nobody waits for a thread that has not joined in, so one that is
// asleep or has lost its core costs only its share of the speed.
class ThreadPool {
 public:
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  int num_threads() const { return int(shares_.size()); }

  // Calls function(task, thread) for every task; the caller is thread 0. It must not throw.
  template <class Function>
  void run(Index num_tasks, const Function& function) {
    run_erased(num_tasks, &function, [](const void* erased, Index task, int thread) {
      (*static_cast<const Function*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* function, Index task, int thread);

  struct alignas(128) Share {
    std::atomic<Index> next;
    Index end;
  };

  void run_erased(Index num_tasks, const void* function, Call call);
  void take_tasks(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* function_ = nullptr;
  Call call_ = nullptr;
  // Odd while a round of tasks is open to workers.
  alignas(128) std::atomic<uint32_t> round_{0};
  std::atomic<int> num_joined_{0};
  std::atomic<bool> is_stopping_{false};
};

}  // namespace tokenmill
