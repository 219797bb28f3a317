// The speed limit of decoding: how fast these threads can read memory.
#pragma once

#include <string>

#include "kernels/kernel_set.h"

namespace tokenmill {

// The median of several passes over a buffer of `num_bytes`, in bytes per second.
double measure_read_bandwidth(const std::string& kernel_set, int num_threads, Index num_bytes);

}  // namespace tokenmill
