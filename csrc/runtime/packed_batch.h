// Whole sequences, one after another. tokenmill/backends/base.py documents the fields.
#pragma once

#include <vector>

#include "runtime/step.h"

namespace tokenmill {

struct PackedBatch {
  Ids row_starts{};
  Ids positions{};
  Ids token_ids{};
  Ids token_types{};
  Ids segment_starts{};
  Ids num_unpooled{};
  std::vector<std::span<const float>> rows{};
};

enum class Pooling { first, last, max, mean, mean_sqrt_len, weighted_mean };

// Whether the starts divide that many rows into runs, none of them empty.
inline bool is_partition(Ids starts, Index num_rows) {
  return !starts.empty() && starts.front() == 0 && starts.back() == num_rows &&
         std::ranges::adjacent_find(starts, std::greater_equal{}) == starts.end();
}

}  // namespace tokenmill
