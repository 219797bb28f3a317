// Samples from logits that something other than a Program has computed.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/dispatch.h"
#include "runtime/machine.h"
#include "runtime/memory.h"
#include "runtime/sampler.h"

namespace tokenmill {

class GivenLogits {
 public:
  // `logits` is [pick][vocab_size], and must outlive this object.
  GivenLogits(std::span<const float> logits, Index vocab_size)
      : sampler_(find_kernel_set(usable_kernel_sets().front()), vocab_size),
        logits_(logits),
        vocab_size_(vocab_size),
        row_(size_t(round_up(vocab_size, kBlock))) {}

  void run(const Step& step, const StepOutput& output) {
    require(std::ssize(logits_) == std::ssize(step.picks) * vocab_size_,
            "each pick needs one row of logits");
    check_picks(step, output.max_top, vocab_size_);
    for (Index pick = 0; pick < std::ssize(step.picks); ++pick) {
      std::copy_n(logits_.data() + pick * vocab_size_, vocab_size_, row_.data());
      sampler_.run(step, pick, row_.data(), output);
    }
  }

 private:
  Sampler sampler_;
  std::span<const float> logits_;
  Index vocab_size_;
  std::vector<float> row_;  // padded to whole blocks
};

}  // namespace tokenmill
