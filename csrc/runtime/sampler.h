// Turns one row of logits into a token and its logprobs.
#pragma once

#include <utility>
#include <vector>

#include "runtime/step.h"

namespace tokenmill {

struct SeenToken {
  int32_t id;
  int32_t num_generated;  // 0 if it is only in the prompt
};

// What one sequence's sampling carries from step to step.
struct SlotState {
  std::vector<std::pair<int32_t, float>> bias;  // by token id
  std::vector<SeenToken> seen;                  // ordered by id; empty without penalties
};

// Holds one thread's buffers, sized once so that sampling never allocates.
class Sampler {
 public:
  Sampler(const KernelSet& kernels, Index vocab_size);

  // `logits` is padded to whole blocks. The padding is overwritten.
  void run(const SamplingBatch& batch, Index index, const SlotState& slot, float* logits,
           const StepOutput& output);

 private:
  struct Candidate {
    float logit;
    int32_t id;
    // Likelier first; ties go to the lower id.
    bool operator<(const Candidate& other) const {
      return logit != other.logit ? logit > other.logit : id < other.id;
    }
  };

  const float* adjust(const SamplingBatch& batch, Index index, const SlotState& slot,
                      const float* logits);
  void penalize(const SampleRow& row, std::span<const SeenToken> seen, Ids drafts);
  int32_t draw(const SampleRow& row, const float* logits, float peak);
  int32_t draw_by_weight(const SampleRow& row, uint64_t attempt, double total) const;
  void keep_typical(const SampleRow& row, const float* logits);
  template <class Before>
  size_t find_cutoff(std::span<Candidate> candidates, double share, Before before) const;
  double weight_of(std::span<const Candidate> candidates) const;
  std::span<Candidate> gather_likeliest(const float* logits, int32_t count);
  double total_weight() const;
  void report(const SampleRow& row, Index index, const float* logits, const StepOutput& output);

  const KernelSet& kernels_;
  Index vocab_size_, num_blocks_;
  std::vector<float> adjusted_, weights_, block_sums_;
  std::vector<Candidate> candidates_;
};

}  // namespace tokenmill
