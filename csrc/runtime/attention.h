// One layer's attention over a step: head norms, rope, the cache write, and sharing out the work.
#pragma once

#include <vector>

#include "runtime/kv_cache.h"
#include "runtime/machine.h"
#include "runtime/step.h"

namespace tokenmill {

// tokenmill/models/ops.py documents the fields. Zero or empty turns an option off.
struct AttentionLayer {
  Index num_heads = 0;
  Index num_kv_heads = 0;
  Index head_size = 0;
  float scale = 1;
  Index window = 0;
  float soft_cap = 0;
  std::vector<float> alibi_slopes{};
  Index log_scaling_start = 0;
  bool has_adjacent_pairs = false;
  std::vector<float> query_norm{}, key_norm{};  // RMS norms' weights, padded to whole blocks
  float norm_epsilon = 0;
  CachePlace cache_place{};
  Index value_size = 0;          // or the head size
  std::vector<float> sinks{};    // for each head, a score that takes weight and has no value
  bool values_are_keys = false;  // rows hold no values: each is the start of its key
  Index rope_offset = 0;         // the first rotated column of a head
  bool is_cache_shared = false;  // rows hold only queries: another layer writes the cache
  bool sees_ahead = false;       // as far as each row's place says
  float query_scaling_beta = 0;
  Index query_scaling_period = 0;
  Index num_rotated_pairs = 0;  // filled in when the layer is recorded

  // Checks the fields against each other, fills in the value size and pads the norms.
  void complete();

  CacheShape cache_shape() const { return {num_kv_heads, head_size, value_size, values_are_keys}; }
  Index input_width() const {
    const Index stored = is_cache_shared ? 0 : head_size + (values_are_keys ? 0 : value_size);
    return num_heads * head_size + num_kv_heads * stored;
  }
  Index output_width() const { return num_heads * value_size; }
};

// Where each row of a step belongs.
struct RowPlace {
  int32_t position;
  int32_t slot;
  // Later keys that it sees too. They are in this step, and no later row sees less far.
  int32_t num_ahead = 0;
};

class AttentionRunner {
 public:
  AttentionRunner(Machine& machine, const KvCache& cache);

  // A row of `qkv` holds all query heads, then keys, then values, and is rotated in place by its
  // row of `angles`: cosines, then sines.
  void run(const AttentionLayer& layer, const ForwardBatch& batch, std::span<const RowPlace> places,
           Rows qkv, Rows angles, Rows output);

 private:
  // Queries of one sequence that share a KV head. They are numbered row by row, and within a row
  // by the heads that read that KV head.
  struct Group {
    Index kv_head;
    Index first_query;
    Index num_queries;
    Index first_span, end_span;  // those that any of the queries sees
  };
  struct Call;

  void rotate_and_store(const Call& call);
  void plan_groups(const Call& call, const ForwardBatch& batch);
  void attend_by_group(const Call& call);
  void attend_by_span(const Call& call);

  Machine& machine_;
  const KvCache& cache_;
  const AttentionKernels& kernels_;
  std::vector<Group> groups_;
  std::vector<Index> first_task_of_group_;
  Scratch<float> states_;
  Scratch<float> workspaces_;    // one per thread
  Scratch<float> padded_heads_;  // one per row
};

}  // namespace tokenmill
