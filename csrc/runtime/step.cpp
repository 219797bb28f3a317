#include "runtime/step.h"

#include <algorithm>

#include "runtime/machine.h"
#include "runtime/memory.h"

namespace tokenmill {
namespace {

bool all_below(std::span<const int32_t> ids, Index end) {
  return std::ranges::all_of(ids, [end](int32_t id) { return id >= 0 && id < end; });
}

bool is_partition(std::span<const int32_t> starts, Index num_parts, Index size) {
  return std::ssize(starts) == num_parts + 1 && starts.front() == 0 && starts.back() == size &&
         std::ranges::is_sorted(starts);
}

bool is_range(Index start, Index end, Index size) {
  return 0 <= start && start <= end && end <= size;
}

}  // namespace

void check_step(const Step& step, Index max_top, Index vocab_size, Index num_pages,
                Index max_positions) {
  require(all_below(step.token_ids, vocab_size), "a token id is outside the vocabulary");
  require(all_below(step.page_ids, num_pages) && all_below(step.page_copies, num_pages) &&
              step.page_copies.size() % 2 == 0,
          "a page id is outside the cache");
  require(is_partition(step.row_starts, step.num_sequences(), std::ssize(step.token_ids)) &&
              is_partition(step.page_starts, step.num_sequences(), std::ssize(step.page_ids)),
          "the sequences do not partition the rows and pages");
  for (size_t s = 0; s < step.first_positions.size(); ++s) {
    const Index first = step.first_positions[s];
    const Index end = first + step.row_starts[s + 1] - step.row_starts[s];
    const Index num_slots = (step.page_starts[s + 1] - step.page_starts[s]) * kPageTokens;
    require(is_range(first, end, std::min(num_slots, max_positions)),
            "a position is outside its pages or the context");
  }
  check_picks(step, max_top, vocab_size);
}

void check_picks(const Step& step, Index max_top, Index vocab_size) {
  require(all_below(step.history_ids, vocab_size) && all_below(step.bias_ids, vocab_size),
          "a token id is outside the vocabulary");
  const Index mask_words = std::ssize(step.picks) * divide_up(vocab_size, 32);
  for (const Pick& pick : step.picks) {
    require(is_range(pick.row, pick.row + Index{1}, std::ssize(step.token_ids)) &&
                is_range(pick.given_id, pick.given_id + Index{1}, vocab_size) &&
                is_range(0, pick.num_top, std::min(max_top, vocab_size)) &&
                is_range(pick.history_start, pick.output_start, pick.history_end) &&
                pick.history_end <= std::ssize(step.history_ids) &&
                is_range(pick.bias_start, pick.bias_end,
                         std::min(std::ssize(step.bias_ids), std::ssize(step.bias_values))) &&
                (!pick.is_masked || std::ssize(step.masks) == mask_words),
            "a pick points outside the step");
  }
}

}  // namespace tokenmill
