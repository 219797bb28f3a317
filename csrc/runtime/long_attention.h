// Attention of every row of a long sequence to every other, on the paged kernel.
//
// The keys and values pass through a 16-bit cache of its own. Writing it costs little beside a
// long sequence's scores, whose products then run on integers.
#pragma once

#include "runtime/attention.h"

namespace tokenmill {

class LongAttention {
 public:
  explicit LongAttention(Machine& machine) : runner_(machine, cache_) {}

  void add_layer(const AttentionLayer& layer) { cache_.add_layer({}, layer.cache_shape()); }

  // The rows are one sequence, and the layer `sees_ahead`.
  void run(const AttentionLayer& layer, Rows qkv, Rows angles, Rows output) {
    const auto length = int32_t(qkv.count);
    if (length > cache_.max_tokens()) grow(length);
    places_.clear();
    for (int32_t row = 0; row < length; ++row) places_.push_back({row, 0, length - 1 - row});
    const int32_t starts[] = {0, length};
    const ForwardBatch batch{.row_starts = starts, .first_positions = {starts, 1}};
    runner_.run(layer, batch, places_, qkv, angles, output);
  }

 private:
  void grow(Index num_tokens) {
    std::vector<PageWrite> writes;
    for (int32_t page = 0; page * kPageTokens < num_tokens; ++page) {
      writes.push_back({0, 0, page, page});
    }
    cache_.allocate(std::ssize(writes), 1, num_tokens);
    cache_.update({.page_writes = writes});
  }

  KvCache cache_{CacheFormat::int16};
  AttentionRunner runner_;
  std::vector<RowPlace> places_;
};

}  // namespace tokenmill
