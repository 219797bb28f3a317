// Turns one row of logits into a token and its logprobs.
#pragma once

#include <vector>

#include "runtime/step.h"

namespace tokenmill {

// Holds one thread's buffers, sized once so that sampling never allocates.
class Sampler {
 public:
  Sampler(const KernelSet& kernels, Index vocab_size);

  // `logits` has room for whole blocks; its padding is overwritten.
  void run(const Step& step, Index pick_index, float* logits, const StepOutput& output);

 private:
  struct Candidate {
    float logit;
    int32_t id;
    // Likelier first; ties go to the lower id.
    bool operator<(const Candidate& other) const {
      return logit != other.logit ? logit > other.logit : id < other.id;
    }
  };

  const float* adjust(const Step& step, Index pick_index, const float* logits);
  void penalize(const Step& step, const Pick& pick);
  int32_t draw(const Pick& pick, const float* logits, float peak);
  int32_t draw_by_weight(const Pick& pick, uint64_t attempt, double total) const;
  void keep_typical(const Pick& pick, const float* logits);
  template <class Before>
  size_t find_cutoff(std::span<Candidate> candidates, double share, Before before) const;
  double weight_of(std::span<const Candidate> candidates) const;
  std::span<Candidate> gather_likeliest(const float* logits, int32_t count);
  double total_weight() const;
  void report(const Pick& pick, Index pick_index, const float* logits, const StepOutput& output);

  const KernelSet& kernels_;
  Index vocab_size_, num_blocks_;
  std::vector<float> adjusted_, weights_, block_sums_;
  std::vector<int32_t> counts_;  // by token id; all zero between calls
  std::vector<Candidate> candidates_;
};

}  // namespace tokenmill
