// One step's inputs and outputs, as flat arrays. tokenmill/backends/base.py documents the fields.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/kernel_set.h"

namespace tokenmill {

using Ids = std::span<const int32_t>;

struct PageWrite {
  int32_t slot, group, index, page;
};

struct PageCopy {
  int32_t source, target;
};

struct StateBatch {
  Ids pages{};  // [state][state_pages]
  Index state_pages = 0;
  Ids num_kept_rows{};
  Ids saved_rows{};
};

// Laid out as IMAGE_ROW in Python.
struct ImageRow {
  int32_t feature = -1;
  int32_t num_ahead = 0;
  int32_t rope_offsets[3] = {};
};

struct ImageRows {
  std::span<const ImageRow> rows{};   // one for each row of the step, or none
  std::span<const float> features{};  // [feature][width]
  Index width = 0;

  ImageRow of(Index row) const { return rows.empty() ? ImageRow{} : rows[size_t(row)]; }
};

struct ForwardBatch {
  Ids token_ids{};
  Ids row_starts{};
  Ids first_positions{};
  Ids slots{};
  std::span<const PageWrite> page_writes{};
  std::span<const PageCopy> page_copies{};
  StateBatch states{};
  ImageRows images{};
};

// Laid out as SAMPLE_ROW in Python.
struct SampleRow {
  uint64_t seed;
  int32_t choice;
  int32_t position;
  int32_t row;
  int32_t slot;
  int32_t is_given, given_id;
  int32_t wants_logprobs, num_top;
  float temperature, top_p, min_p, typical_p;
  int32_t top_k;
  float repetition_penalty, frequency_penalty, presence_penalty;
  int32_t drafts_start, drafts_end;
  int32_t banned_start, banned_end;
  int32_t is_masked;
};
static_assert(sizeof(SampleRow) == 96);

struct GeneratedToken {
  int32_t slot, id;
};

struct SamplingBatch {
  std::span<const GeneratedToken> generated{};
  std::span<const SampleRow> rows{};
  Ids listed_ids{};
  std::span<const uint32_t> masks{};  // [sample][divide_up(vocab_size, 32)], or empty

  Ids listed(int32_t start, int32_t end) const {
    return listed_ids.subspan(size_t(start), size_t(end - start));
  }
};

struct StepOutput {
  int32_t* token_ids;
  float* logprobs;  // NaN where no token could be sampled
  int32_t* ranks;
  int32_t* top_ids;     // [sample][max_top]
  float* top_logprobs;  // [sample][max_top]
  Index max_top;
};

inline bool is_below(Index id, Index end) { return 0 <= id && id < end; }

inline bool all_below(Ids ids, Index end) {
  return std::ranges::all_of(ids, [end](int32_t id) { return is_below(id, end); });
}

inline bool is_range(Index start, Index end, Index size) {
  return 0 <= start && start <= end && end <= size;
}

}  // namespace tokenmill
