#include "runtime/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tokenmill {
namespace {

// A span's keys and values stay in cache while this many queries pass over them.
constexpr Index kGroupQueries = 8 * kTileRows;
// With fewer groups than this, threads share the spans of each group too.
constexpr Index kMinGroupsPerThread = 8;

// Rotates the pairs of first[i * kStride] and second[i * kStride].
template <Index kStride>
void rotate(float* __restrict first, float* __restrict second, const float* angles, Index count) {
  for (Index i = 0; i < count; ++i) {
    const float cosine = angles[i], sine = angles[count + i];
    const float a = first[i * kStride], b = second[i * kStride];
    first[i * kStride] = a * cosine - b * sine;
    second[i * kStride] = b * cosine + a * sine;
  }
}

// The kernel takes whole blocks, so the head passes through `padded`.
void normalize_head(const KernelSet& kernels, const AttentionLayer& layer, Index head,
                    float* values, float* padded) {
  const std::vector<float>& weight = head < layer.num_heads ? layer.query_norm : layer.key_norm;
  std::copy_n(values, layer.head_size, padded);
  kernels.normalize({weight.data(), nullptr, layer.head_size, layer.norm_epsilon, false}, padded,
                    padded);
  std::copy_n(padded, layer.head_size, values);
}

void scale_late_queries(const AttentionLayer& layer, Index position, float* queries) {
  if (!layer.log_scaling_start || position < layer.log_scaling_start) return;
  const auto factor = float(std::log(position + 1) / std::log(layer.log_scaling_start));
  for (Index i = 0; i < layer.num_heads * layer.head_size; ++i) queries[i] *= factor;
}

Index window_of(const AttentionLayer& layer) {
  return layer.window ? layer.window : std::numeric_limits<int32_t>::max();
}

Index first_span_of(const AttentionLayer& layer, Index position) {
  return std::max(position + 1 - window_of(layer), Index{0}) / kSpanTokens;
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
    return runner.cache_.head(layer.cache_place, places[size_t(row)].slot, kv_head,
                              layer.num_kv_heads, layer.head_size);
  }

  Index row_of(const Group& group, Index query) const {
    return (group.first_query + query) / heads_per_kv_head;
  }

  Index position_of(const Group& group, Index query) const {
    return places[size_t(row_of(group, query))].position;
  }

  Index head_of(const Group& group, Index query) const {
    return group.kv_head * heads_per_kv_head + (group.first_query + query) % heads_per_kv_head;
  }

  Index column_of(const Group& group, Index query) const {
    return head_of(group, query) * layer.head_size;
  }

  // The queries that see the span. Earlier ones precede it, and later ones' windows have passed it.
  std::pair<Index, Index> viewers(const Group& group, Index span) const {
    Index first = 0, end = group.num_queries;
    while (position_of(group, first) < span * kSpanTokens) ++first;
    while (first_span_of(layer, position_of(group, end - 1)) > span) --end;
    return {first, end};
  }

  void attend(const Group& group, Index span, float* states) const {
    AttentionTask task{};
    task.cache = head_cache(group.kv_head, row_of(group, 0));
    task.span = span;
    task.window = window_of(layer);
    task.scale = layer.scale;
    task.soft_cap = layer.soft_cap;
    for (auto [first, end] = viewers(group, span); first < end; first += kTileRows) {
      task.num_queries = std::min(kTileRows, end - first);
      task.states = states + first * state_size;
      for (Index r = 0; r < task.num_queries; ++r) {
        task.queries[r] = qkv[row_of(group, first + r)] + column_of(group, first + r);
        task.positions[r] = position_of(group, first + r);
        if (layer.alibi_slopes.empty()) continue;
        task.slopes[r] = layer.alibi_slopes[size_t(head_of(group, first + r))];
      }
      runner.kernels_.attend(task);
    }
  }

  void merge(const Group& group, Index span, float* states, const float* later) const {
    for (auto [query, end] = viewers(group, span); query < end; ++query) {
      const Index at = query * state_size;
      if (first_span_of(layer, position_of(group, query)) == span) {
        std::copy_n(later + at, state_size, states + at);
      } else {
        runner.machine_.kernels.merge_states(states + at, later + at, state_size - kStateHeader);
      }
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

void AttentionRunner::run(const AttentionLayer& layer, const ForwardBatch& batch,
                          std::span<const RowPlace> places, Rows qkv, Rows angles, Rows output) {
  const Call call{*this, layer, places, qkv, angles, output};
  rotate_and_store(call);
  plan_groups(layer, batch, places);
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
  const Index padded_size = std::ssize(layer.query_norm);
  const Rows padded{padded_heads_.reserve(call.qkv.count * padded_size), call.qkv.count,
                    padded_size};
  for_each_row(machine_, call.qkv.count, [&](Index row) {
    const Index position = call.places[size_t(row)].position;
    for (Index head = 0; head < layer.num_heads + layer.num_kv_heads; ++head) {
      float* values = call.qkv[row] + head * size;
      if (padded_size) normalize_head(machine_.kernels, layer, head, values, padded[row]);
      if (layer.has_adjacent_pairs) {
        rotate<2>(values, values + 1, call.angles[row], num_pairs);
      } else {
        rotate<1>(values, values + num_pairs, call.angles[row], num_pairs);
      }
    }
    scale_late_queries(layer, position, call.qkv[row]);
    for (Index head = 0; head < layer.num_kv_heads; ++head) {
      const float* key = call.qkv[row] + (layer.num_heads + head) * size;
      kernels_.store(call.head_cache(head, row), position, key, key + layer.num_kv_heads * size);
    }
    std::fill(call.output[row] + layer.num_heads * size, call.output[row + 1], 0.0f);
  });
}

void AttentionRunner::plan_groups(const AttentionLayer& layer, const ForwardBatch& batch,
                                  std::span<const RowPlace> places) {
  const Index heads_per_kv_head = layer.num_heads / layer.num_kv_heads;
  groups_.clear();
  first_task_of_group_.assign(1, 0);
  for (Index kv_head = 0; kv_head < layer.num_kv_heads; ++kv_head) {
    for (size_t s = 0; s < batch.first_positions.size(); ++s) {
      const Index end = batch.row_starts[s + 1] * heads_per_kv_head;
      for (Index first = batch.row_starts[s] * heads_per_kv_head; first < end;
           first += kGroupQueries) {
        const Index count = std::min(kGroupQueries, end - first);
        const Index last_row = (first + count - 1) / heads_per_kv_head;
        const Index first_span =
            first_span_of(layer, places[size_t(first / heads_per_kv_head)].position);
        const Index end_span = places[size_t(last_row)].position / kSpanTokens + 1;
        groups_.push_back({kv_head, first, count, first_span, end_span});
        first_task_of_group_.push_back(first_task_of_group_.back() + end_span - first_span);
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
    call.attend(group, group.first_span, states);
    for (Index span = group.first_span + 1; span < group.end_span; ++span) {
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
    call.attend(groups_[group], groups_[group].first_span + task - first_tasks[group],
                all_states + task * task_size);
  });
  machine_.pool.run(std::ssize(groups_), [&](Index task, int) {
    const Group& group = groups_[size_t(task)];
    float* states = all_states + first_tasks[size_t(task)] * task_size;
    for (Index span = group.first_span + 1; span < group.end_span; ++span) {
      call.merge(group, span, states, states + (span - group.first_span) * task_size);
    }
    call.write(group, states);
  });
}

}  // namespace tokenmill
