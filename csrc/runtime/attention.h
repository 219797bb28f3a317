// One layer's attention over a step: rope, the cache write, and sharing the work among threads.
#pragma once

#include <vector>

#include "runtime/kv_cache.h"
#include "runtime/machine.h"
#include "runtime/step.h"

namespace tokenmill {

struct AttentionLayer {
  Index num_heads;
  Index num_kv_heads;
  Index head_size;
  float scale;
  Index num_rotated_pairs;  // dimension i pairs with i + num_rotated_pairs
  Index cache_offset;
};

// Where each row of a step belongs.
struct RowPlace {
  int32_t position;
  const int32_t* page_ids;
};

class AttentionRunner {
 public:
  AttentionRunner(Machine& machine, const KvCache& cache);

  // A row of `qkv` holds all query heads, then keys, then values, and is rotated in place by its
  // row of `angles`: cosines, then sines.
  void run(const AttentionLayer& layer, const Step& step, std::span<const RowPlace> places,
           Rows qkv, Rows angles, Rows output);

 private:
  // Queries of one sequence that share a KV head. They are numbered row by row, and within a row
  // by the heads that read that KV head.
  struct Group {
    Index kv_head;
    Index first_query;
    Index num_queries;
    Index num_spans;
  };
  struct Call;

  void rotate_and_store(const Call& call);
  void plan_groups(const AttentionLayer& layer, const Step& step, std::span<const RowPlace> places);
  void attend_by_group(const Call& call);
  void attend_by_span(const Call& call);

  Machine& machine_;
  const KvCache& cache_;
  const AttentionKernels& kernels_;
  std::vector<Group> groups_;
  std::vector<Index> first_task_of_group_;
  Scratch<float> states_;
};

}  // namespace tokenmill
