#include "runtime/batch_sampler.h"

#include <algorithm>

#include "kernels/dispatch.h"
#include "runtime/machine.h"
#include "runtime/memory.h"

namespace tokenmill {

BatchSampler::BatchSampler(const std::string& kernel_set, int num_threads, Index vocab_size,
                           Index num_slots)
    : vocab_size_(vocab_size),
      slots_(size_t(num_slots)),
      samplers_(size_t(std::max(num_threads, 1)), {find_kernel_set(kernel_set), vocab_size}) {}

void BatchSampler::reset_slot(Index slot, Ids bias_ids, std::span<const float> bias_values,
                              Ids prompt_ids) {
  require(is_below(slot, std::ssize(slots_)) && bias_ids.size() == bias_values.size() &&
              all_below(bias_ids, vocab_size_) && all_below(prompt_ids, vocab_size_),
          "a reset points outside the slots or the vocabulary");
  SlotState state;
  state.bias.reserve(bias_ids.size());
  for (size_t i = 0; i < bias_ids.size(); ++i) state.bias.push_back({bias_ids[i], bias_values[i]});
  // Repeats go first, so a slot holds and sorts only a long prompt's distinct ids.
  std::vector<bool> is_seen(prompt_ids.empty() ? 0 : size_t(vocab_size_));
  for (const int32_t id : prompt_ids) {
    if (!is_seen[size_t(id)]) state.seen.push_back({id, 0});
    is_seen[size_t(id)] = true;
  }
  std::ranges::sort(state.seen, {}, &SeenToken::id);
  slots_[size_t(slot)] = std::move(state);
}

void BatchSampler::begin(const SamplingBatch& batch, Index max_top) {
  const Index num_slots = std::ssize(slots_), num_listed = std::ssize(batch.listed_ids);
  const Index mask_words = std::ssize(batch.rows) * divide_up(vocab_size_, 32);
  require(all_below(batch.listed_ids, vocab_size_), "a token id is outside the vocabulary");
  for (const SampleRow& row : batch.rows) {
    require(is_below(row.slot, num_slots) && is_below(row.given_id, vocab_size_) &&
                is_range(0, row.num_top, std::min(max_top, vocab_size_)) &&
                is_range(row.drafts_start, row.drafts_end, num_listed) &&
                is_range(row.banned_start, row.banned_end, num_listed) &&
                (!row.is_masked || std::ssize(batch.masks) == mask_words),
            "a sample points outside the step");
  }
  for (const auto [slot, id] : batch.generated) {
    require(is_below(slot, num_slots) && is_below(id, vocab_size_),
            "a generated token is outside the slots or the vocabulary");
  }

  for (const auto [slot, id] : batch.generated) {
    std::vector<SeenToken>& seen = slots_[size_t(slot)].seen;
    auto place = std::ranges::lower_bound(seen, id, {}, &SeenToken::id);
    if (place == seen.end() || place->id != id) place = seen.insert(place, {id, 0});
    ++place->num_generated;
  }
}

void BatchSampler::run(const SamplingBatch& batch, Index index, float* logits,
                       const StepOutput& output, int thread) {
  const SlotState& slot = slots_[size_t(batch.rows[size_t(index)].slot)];
  samplers_[size_t(thread)].run(batch, index, slot, logits, output);
}

void BatchSampler::run_all(std::span<const float> logits, const SamplingBatch& batch,
                           const StepOutput& output) {
  require(std::ssize(logits) == std::ssize(batch.rows) * vocab_size_,
          "each sample needs one row of logits");
  begin(batch, output.max_top);
  std::vector<float> padded(size_t(round_up(vocab_size_, kBlock)));
  for (Index index = 0; index < std::ssize(batch.rows); ++index) {
    std::copy_n(logits.data() + index * vocab_size_, vocab_size_, padded.data());
    run(batch, index, padded.data(), output, 0);
  }
}

}  // namespace tokenmill
