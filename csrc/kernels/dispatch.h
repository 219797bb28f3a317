// Which kernel sets this build holds and this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernel_set.h"

namespace tokenmill {

// Fastest first.
std::vector<std::string> usable_kernel_sets();

// Throws std::invalid_argument for a name that is not usable.
const KernelSet& find_kernel_set(const std::string& name);

}  // namespace tokenmill
