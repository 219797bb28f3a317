#include "runtime/attention.h"

#include <algorithm>
#include <cmath>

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
  float factor = 1;
  if (layer.log_scaling_start && position >= layer.log_scaling_start) {
    factor = float(std::log(position + 1) / std::log(layer.log_scaling_start));
  }
  if (const Index period = layer.query_scaling_period) {
    factor *= 1 + layer.query_scaling_beta * float(std::log1p(position / period));
  }
  if (factor == 1) return;
  for (Index i = 0; i < layer.num_heads * layer.head_size; ++i) queries[i] *= factor;
}

}  // namespace

void AttentionLayer::complete() {
  if (!value_size) value_size = head_size;
  require(num_kv_heads > 0 && num_heads > 0 && num_heads % num_kv_heads == 0 && value_size > 0 &&
              (!values_are_keys || value_size <= head_size) && rope_offset >= 0 &&
              rope_offset + 2 * num_rotated_pairs <= head_size && window >= 0,
          "the heads do not fit their input");
  require(alibi_slopes.empty() || std::ssize(alibi_slopes) == num_heads,
          "the slopes do not fit the heads");
  require(sinks.empty() || std::ssize(sinks) == num_heads, "the sinks do not fit the heads");
  if (query_norm.empty() && key_norm.empty()) return;
  require(
      std::ssize(query_norm) == head_size && (is_cache_shared || std::ssize(key_norm) == head_size),
      "the norms do not fit the heads");
  for (std::vector<float>* norm : {&query_norm, &key_norm}) {
    norm->resize(size_t(round_up(head_size, kBlock)));
  }
}

// One call's arguments, and the pieces of work that both ways of sharing it are made of.
struct AttentionRunner::Call {
  const AttentionRunner& runner;
  const AttentionLayer& layer;
  std::span<const RowPlace> places;
  Rows qkv, angles, output;
  CacheShape shape = layer.cache_shape();
  Index heads_per_kv_head = layer.num_heads / layer.num_kv_heads;
  Index state_size = kStateHeader + shape.value_width();
  Index query_size = kStateHeader + shape.key_width();
  // A group's prepared queries, then what the kernel needs.
  Index workspace_size =
      kGroupQueries * query_size + (shape.values_are_keys ? kSpanTokens * shape.value_width() : 0);

  HeadCache head_cache(Index kv_head, Index row) const {
    return runner.cache_.head(layer.cache_place, shape, places[size_t(row)].slot, kv_head);
  }

  AttentionQuery place_query(Index row) const {
    const auto [position, slot, num_ahead] = places[size_t(row)];
    const Index first_key = layer.window ? std::max(position + 1 - layer.window, Index{0}) : 0;
    return {nullptr, position, int32_t(first_key),
            position + 1 + (layer.sees_ahead ? num_ahead : 0), 0};
  }

  // Calls function(query, row, head).
  template <class Function>
  void for_each_query(const Group& group, const Function& function) const {
    Index row = group.first_query / heads_per_kv_head, head = group.first_query % heads_per_kv_head;
    for (Index query = 0; query < group.num_queries; ++query) {
      function(query, row, group.kv_head * heads_per_kv_head + head);
      if (++head == heads_per_kv_head) head = 0, ++row;
    }
  }

  // The task still lacks its span and its states.
  AttentionTask prepare(const Group& group, int thread, AttentionQuery* queries) const {
    float* workspace = runner.workspaces_.data() + thread * workspace_size;
    const auto prepared = [&](Index query) {
      return reinterpret_cast<std::byte*>(workspace + query * query_size);
    };
    const HeadCache cache = head_cache(group.kv_head, group.first_query / heads_per_kv_head);
    for_each_query(group, [&](Index query, Index row, Index head) {
      runner.kernels_.prepare_query(cache, qkv[row] + head * layer.head_size, layer.scale,
                                    prepared(query));
      queries[query] = place_query(row);
      queries[query].prepared = prepared(query);
      if (!layer.alibi_slopes.empty()) queries[query].slope = layer.alibi_slopes[size_t(head)];
    });
    return {cache, 0, layer.soft_cap, queries, group.num_queries, nullptr, prepared(kGroupQueries)};
  }

  void attend(AttentionTask task, Index span, float* states) const {
    task.span = span;
    task.states = states;
    runner.kernels_.attend(task);
  }

  void merge(const Group& group, float* states, const float* later) const {
    runner.machine_.kernels.merge_states(states, later, group.num_queries, shape.value_width());
  }

  // A sink is one more span, of one key whose value is zero. `spare` is room for its states.
  void finish(const Group& group, float* states, float* spare) const {
    if (!layer.sinks.empty()) {
      std::fill_n(spare, group.num_queries * state_size, 0.0f);
      for_each_query(group, [&](Index query, Index, Index head) {
        spare[query * state_size] = layer.sinks[size_t(head)] * kLog2E;
        spare[query * state_size + 1] = 1;
      });
      merge(group, states, spare);
    }
    const HeadCache cache = head_cache(group.kv_head, group.first_query / heads_per_kv_head);
    for_each_query(group, [&](Index query, Index row, Index head) {
      runner.kernels_.finish(cache, states + query * state_size,
                             output[row] + head * layer.value_size);
    });
  }
};

AttentionRunner::AttentionRunner(Machine& machine, const KvCache& cache)
    : machine_(machine), cache_(cache), kernels_(machine.kernels.attention[int(cache.format())]) {}

void AttentionRunner::run(const AttentionLayer& layer, const ForwardBatch& batch,
                          std::span<const RowPlace> places, Rows qkv, Rows angles, Rows output) {
  const Call call{*this, layer, places, qkv, angles, output};
  rotate_and_store(call);
  plan_groups(call, batch);
  workspaces_.reserve(machine_.pool.num_threads() * call.workspace_size);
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
    const Index num_keys = layer.is_cache_shared ? 0 : layer.num_kv_heads;
    for (Index head = 0; head < layer.num_heads + num_keys; ++head) {
      float* values = call.qkv[row] + head * size;
      if (padded_size) normalize_head(machine_.kernels, layer, head, values, padded[row]);
      values += layer.rope_offset;
      if (layer.has_adjacent_pairs) {
        rotate<2>(values, values + 1, call.angles[row], num_pairs);
      } else {
        rotate<1>(values, values + num_pairs, call.angles[row], num_pairs);
      }
    }
    scale_late_queries(layer, position, call.qkv[row]);
    const float* keys = call.qkv[row] + layer.num_heads * size;
    for (Index head = 0; head < num_keys; ++head) {
      kernels_.store(
          call.head_cache(head, row), position, keys + head * size,
          layer.values_are_keys ? nullptr : keys + num_keys * size + head * layer.value_size);
    }
    std::fill(call.output[row] + layer.output_width(), call.output[row + 1], 0.0f);
  });
}

void AttentionRunner::plan_groups(const Call& call, const ForwardBatch& batch) {
  const Index heads_per_kv_head = call.heads_per_kv_head;
  groups_.clear();
  first_task_of_group_.assign(1, 0);
  for (Index kv_head = 0; kv_head < call.layer.num_kv_heads; ++kv_head) {
    for (size_t s = 0; s < batch.first_positions.size(); ++s) {
      const Index end = batch.row_starts[s + 1] * heads_per_kv_head;
      for (Index first = batch.row_starts[s] * heads_per_kv_head; first < end;
           first += kGroupQueries) {
        const Index count = std::min(kGroupQueries, end - first);
        const Index first_key = call.place_query(first / heads_per_kv_head).first_key;
        const Index end_key = call.place_query((first + count - 1) / heads_per_kv_head).end_key;
        const Index first_span = first_key / kSpanTokens;
        const Index end_span = divide_up(end_key, kSpanTokens);
        groups_.push_back({kv_head, first, count, first_span, end_span});
        first_task_of_group_.push_back(first_task_of_group_.back() + end_span - first_span);
      }
    }
  }
}

void AttentionRunner::attend_by_group(const Call& call) {
  const Index group_size = kGroupQueries * call.state_size;
  float* all_states = states_.reserve(machine_.pool.num_threads() * 2 * group_size);
  machine_.pool.run(std::ssize(groups_), [&](Index index, int thread) {
    const Group& group = groups_[size_t(index)];
    float* states = all_states + thread * 2 * group_size;
    AttentionQuery queries[kGroupQueries];
    const AttentionTask task = call.prepare(group, thread, queries);
    call.attend(task, group.first_span, states);
    for (Index span = group.first_span + 1; span < group.end_span; ++span) {
      call.attend(task, span, states + group_size);
      call.merge(group, states, states + group_size);
    }
    call.finish(group, states, states + group_size);
  });
}

void AttentionRunner::attend_by_span(const Call& call) {
  const Index max_queries = std::ranges::max(groups_, {}, &Group::num_queries).num_queries;
  const Index task_size = max_queries * call.state_size;
  const std::vector<Index>& first_tasks = first_task_of_group_;
  const Index num_tasks = first_tasks.back();
  float* all_states = states_.reserve((num_tasks + machine_.pool.num_threads()) * task_size);
  machine_.pool.run(num_tasks, [&](Index task, int thread) {
    const auto index =
        size_t(std::ranges::upper_bound(first_tasks, task) - first_tasks.begin() - 1);
    AttentionQuery queries[kGroupQueries];
    call.attend(call.prepare(groups_[index], thread, queries),
                groups_[index].first_span + task - first_tasks[index],
                all_states + task * task_size);
  });
  machine_.pool.run(std::ssize(groups_), [&](Index index, int thread) {
    const Group& group = groups_[size_t(index)];
    float* states = all_states + first_tasks[size_t(index)] * task_size;
    for (Index span = 1; span < group.end_span - group.first_span; ++span) {
      call.merge(group, states, states + span * task_size);
    }
    call.finish(group, states, all_states + (num_tasks + thread) * task_size);
  });
}

}  // namespace tokenmill
