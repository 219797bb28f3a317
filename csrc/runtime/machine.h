// What every operation runs on.
#pragma once

#include <span>
#include <stdexcept>

#include "kernels/kernel_set.h"
#include "runtime/thread_pool.h"

namespace tokenmill {

struct Machine {
  const KernelSet& kernels;
  ThreadPool pool;
};

// Rows of floats, each padded with zeros to `stride`, a whole number of blocks.
struct Rows {
  float* data;
  Index count;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Calls function(row) for every row, in tasks large enough to repay a thread's joining in.
template <class Function>
void for_each_row(Machine& machine, Index num_rows, const Function& function) {
  constexpr Index kRowsPerTask = 4;
  machine.pool.run((num_rows + kRowsPerTask - 1) / kRowsPerTask, [&](Index task, int) {
    for (Index row = task * kRowsPerTask; row < num_rows && row < (task + 1) * kRowsPerTask;
         ++row) {
      function(row);
    }
  });
}

}  // namespace tokenmill
