#include "runtime/attention.h"

#include <algorithm>

namespace tokenmill {
namespace {

// A span's keys and values stay in cache while this many queries pass over them.
constexpr Index kGroupQueries = 8 * kTileRows;
// With fewer groups than this, threads share the spans of each group too.
constexpr Index kMinGroupsPerThread = 8;

void rotate(float* __restrict first, float* __restrict second, const float* angles, Index count) {
  for (Index i = 0; i < count; ++i) {
    const float cosine = angles[i], sine = angles[count + i], a = first[i], b = second[i];
    first[i] = a * cosine - b * sine;
    second[i] = b * cosine + a * sine;
  }
}

}  // namespace

// One call's arguments, and the three pieces of work that both ways of sharing it are made of.
struct AttentionRunner::Call {
  const AttentionRunner& runner;
  const AttentionLayer& layer;
  std::span<const RowPlace> places;
  Rows qkv, angles, output;
  Index heads_per_kv_head = layer.num_heads / layer.num_kv_heads;
  Index state_size = kStateHeader + KvCache::padded(layer.head_size);

  HeadCache head_cache(Index kv_head, Index row) const {
    return runner.cache_.head(layer.cache_offset, kv_head, layer.head_size,
                              places[size_t(row)].page_ids);
  }

  Index row_of(const Group& group, Index query) const {
    return (group.first_query + query) / heads_per_kv_head;
  }

  Index column_of(const Group& group, Index query) const {
    const Index head_in_group = (group.first_query + query) % heads_per_kv_head;
    return (group.kv_head * heads_per_kv_head + head_in_group) * layer.head_size;
  }

  Index num_visible(const Group& group, Index query, Index span) const {
    const Index length = places[size_t(row_of(group, query))].position + 1;
    return std::min(length - span * kSpanTokens, kSpanTokens);
  }

  // Queries before this one lie before the span.
  Index first_to_see(const Group& group, Index span) const {
    Index query = 0;
    while (num_visible(group, query, span) <= 0) ++query;
    return query;
  }

  void attend(const Group& group, Index span, float* states) const {
    AttentionTask task{};
    task.cache = head_cache(group.kv_head, row_of(group, 0));
    task.span = span;
    task.scale = layer.scale;
    for (Index first = first_to_see(group, span); first < group.num_queries; first += kTileRows) {
      task.num_queries = std::min(kTileRows, group.num_queries - first);
      task.states = states + first * state_size;
      for (Index r = 0; r < task.num_queries; ++r) {
        task.queries[r] = qkv[row_of(group, first + r)] + column_of(group, first + r);
        task.num_visible[r] = num_visible(group, first + r, span);
      }
      runner.kernels_.attend(task);
    }
  }

  void merge(const Group& group, Index span, float* states, const float* later) const {
    for (Index query = first_to_see(group, span); query < group.num_queries; ++query) {
      runner.machine_.kernels.merge_states(states + query * state_size, later + query * state_size,
                                           state_size - kStateHeader);
    }
  }

  void write(const Group& group, const float* states) const {
    for (Index query = 0; query < group.num_queries; ++query, states += state_size) {
      const float reciprocal = 1.0f / states[1];
      std::transform(states + kStateHeader, states + kStateHeader + layer.head_size,
                     output[row_of(group, query)] + column_of(group, query),
                     [=](float sum) { return sum * reciprocal; });
    }
  }
};

AttentionRunner::AttentionRunner(Machine& machine, const KvCache& cache)
    : machine_(machine), cache_(cache), kernels_(machine.kernels.attention[int(cache.format())]) {}

void AttentionRunner::run(const AttentionLayer& layer, const Step& step,
                          std::span<const RowPlace> places, Rows qkv, Rows angles, Rows output) {
  const Call call{*this, layer, places, qkv, angles, output};
  rotate_and_store(call);
  plan_groups(layer, step, places);
  const bool has_spans = first_task_of_group_.back() > std::ssize(groups_);
  if (has_spans && std::ssize(groups_) < kMinGroupsPerThread * machine_.pool.num_threads()) {
    attend_by_span(call);
  } else {
    attend_by_group(call);
  }
}

void AttentionRunner::rotate_and_store(const Call& call) {
  const AttentionLayer& layer = call.layer;
  const Index size = layer.head_size, num_pairs = layer.num_rotated_pairs;
  for_each_row(machine_, call.qkv.count, [&](Index row) {
    for (Index head = 0; num_pairs && head < layer.num_heads + layer.num_kv_heads; ++head) {
      float* values = call.qkv[row] + head * size;
      rotate(values, values + num_pairs, call.angles[row], num_pairs);
    }
    for (Index head = 0; head < layer.num_kv_heads; ++head) {
      const float* key = call.qkv[row] + (layer.num_heads + head) * size;
      kernels_.store(call.head_cache(head, row), call.places[size_t(row)].position, key,
                     key + layer.num_kv_heads * size);
    }
    std::fill(call.output[row] + layer.num_heads * size, call.output[row + 1], 0.0f);
  });
}

void AttentionRunner::plan_groups(const AttentionLayer& layer, const Step& step,
                                  std::span<const RowPlace> places) {
  const Index heads_per_kv_head = layer.num_heads / layer.num_kv_heads;
  groups_.clear();
  first_task_of_group_.assign(1, 0);
  for (Index kv_head = 0; kv_head < layer.num_kv_heads; ++kv_head) {
    for (size_t s = 0; s < step.first_positions.size(); ++s) {
      const Index end = step.row_starts[s + 1] * heads_per_kv_head;
      for (Index first = step.row_starts[s] * heads_per_kv_head; first < end;
           first += kGroupQueries) {
        const Index count = std::min(kGroupQueries, end - first);
        const Index last_row = (first + count - 1) / heads_per_kv_head;
        const Index num_spans = places[size_t(last_row)].position / kSpanTokens + 1;
        groups_.push_back({kv_head, first, count, num_spans});
        first_task_of_group_.push_back(first_task_of_group_.back() + num_spans);
      }
    }
  }
}

void AttentionRunner::attend_by_group(const Call& call) {
  const Index group_size = kGroupQueries * call.state_size;
  float* all_states = states_.reserve(machine_.pool.num_threads() * 2 * group_size);
  machine_.pool.run(std::ssize(groups_), [&](Index task, int thread) {
    const Group& group = groups_[size_t(task)];
    float* states = all_states + thread * 2 * group_size;
    call.attend(group, 0, states);
    for (Index span = 1; span < group.num_spans; ++span) {
      call.attend(group, span, states + group_size);
      call.merge(group, span, states, states + group_size);
    }
    call.write(group, states);
  });
}

void AttentionRunner::attend_by_span(const Call& call) {
  const Index max_queries = std::ranges::max(groups_, {}, &Group::num_queries).num_queries;
  const Index task_size = max_queries * call.state_size;
  const std::vector<Index>& first_tasks = first_task_of_group_;
  float* all_states = states_.reserve(first_tasks.back() * task_size);
  machine_.pool.run(first_tasks.back(), [&](Index task, int) {
    const auto group =
        size_t(std::ranges::upper_bound(first_tasks, task) - first_tasks.begin() - 1);
    call.attend(groups_[group], task - first_tasks[group], all_states + task * task_size);
  });
  machine_.pool.run(std::ssize(groups_), [&](Index task, int) {
    const Group& group = groups_[size_t(task)];
    float* states = all_states + first_tasks[size_t(task)] * task_size;
    for (Index span = 1; span < group.num_spans; ++span) {
      call.merge(group, span, states, states + span * task_size);
    }
    call.write(group, states);
  });
}

}  // namespace tokenmill
