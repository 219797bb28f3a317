#include "runtime/bandwidth.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "kernels/dispatch.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace tokenmill {

double measure_read_bandwidth(const std::string& kernel_set, int num_threads, Index num_bytes) {
  constexpr Index kTaskBytes = 1 << 20;
  const KernelSet& kernels = find_kernel_set(kernel_set);
  ThreadPool pool(std::max(num_threads, 1));
  const Index num_tasks = std::max(num_bytes / kTaskBytes, Index{1});
  const Region region(num_tasks * kTaskBytes);
  const auto piece = [&](Index task) { return region.data() + task * kTaskBytes; };
  // Untouched pages would all be the system's one page of zeros.
  pool.run(num_tasks, [&](Index task, int) { std::fill_n(piece(task), kTaskBytes, std::byte{1}); });

  std::array<double, 15> seconds;
  for (double& pass : seconds) {
    const auto start = std::chrono::steady_clock::now();
    pool.run(num_tasks, [&](Index task, int) { kernels.read_memory(piece(task), kTaskBytes); });
    pass = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  // The fastest pass: this is a ceiling, and a busy neighbour can only slow a pass down.
  return double(region.num_bytes()) / std::ranges::min(seconds);
}

}  // namespace tokenmill
