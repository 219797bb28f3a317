// Samples a step's rows, and keeps each slot's bias and penalty counts between steps.
#pragma once

#include <string>
#include <vector>

#include "runtime/sampler.h"

namespace tokenmill {

// A method that takes ids throws std::invalid_argument, and changes nothing, if one is out of
// range.
class BatchSampler {
 public:
  BatchSampler(const std::string& kernel_set, int num_threads, Index vocab_size, Index num_slots);

  int num_threads() const { return int(samplers_.size()); }
  Index vocab_size() const { return vocab_size_; }

  void reset_slot(Index slot, Ids bias_ids, std::span<const float> bias_values, Ids prompt_ids);

  // Checks the batch, and counts its generated tokens. Precedes the calls of `run` for it.
  void begin(const SamplingBatch& batch, Index max_top);
  // `logits` is padded to whole blocks. Threads may call this at once.
  void run(const SamplingBatch& batch, Index index, float* logits, const StepOutput& output,
           int thread);

  // Samples a whole batch from `logits`, [sample][vocab_size], which were computed elsewhere.
  void run_all(std::span<const float> logits, const SamplingBatch& batch, const StepOutput& output);

 private:
  Index vocab_size_;
  std::vector<SlotState> slots_;
  std::vector<Sampler> samplers_;  // one per thread
};

}  // namespace tokenmill
