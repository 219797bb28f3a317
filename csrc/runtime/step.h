// One step's inputs and outputs, as flat arrays. tokenmill/backends/step.py documents the fields.
#pragma once

#include <span>

#include "kernels/kernel_set.h"

namespace tokenmill {

// Laid out as the PICK dtype in Python.
struct Pick {
  uint64_t seed;
  int32_t choice;
  int32_t position;
  int32_t row;
  int32_t is_given, given_id;
  int32_t wants_logprobs, num_top;
  float temperature, top_p, min_p, typical_p;
  int32_t top_k;
  float repetition_penalty, frequency_penalty, presence_penalty;
  int32_t history_start, output_start, history_end;
  int32_t bias_start, bias_end;
  int32_t is_masked;
};
static_assert(sizeof(Pick) == 96);

struct Step {
  std::span<const int32_t> token_ids;
  std::span<const int32_t> row_starts;
  std::span<const int32_t> first_positions;
  std::span<const int32_t> page_starts;
  std::span<const int32_t> page_ids;
  std::span<const int32_t> page_copies;
  std::span<const Pick> picks;
  std::span<const int32_t> history_ids;
  std::span<const int32_t> bias_ids;
  std::span<const float> bias_values;
  std::span<const uint32_t> masks;  // [pick][divide_up(vocab_size, 32)], or empty

  Index num_sequences() const { return std::ssize(first_positions); }
};

struct StepOutput {
  int32_t* token_ids;
  float* logprobs;  // NaN where no token could be picked
  int32_t* ranks;
  int32_t* top_ids;     // [pick][max_top]
  float* top_logprobs;  // [pick][max_top]
  Index max_top;
};

// Throws std::invalid_argument unless every index in the step is in bounds.
void check_step(const Step& step, Index max_top, Index vocab_size, Index num_pages,
                Index max_positions);
// The part of that check which concerns sampling.
void check_picks(const Step& step, Index max_top, Index vocab_size);

}  // namespace tokenmill
