// Paged attention: one kernel for prefill and decode.
//
// A query's result depends only on its own position. Each score is one run along the head, each
// output one run along the visible keys, and the rest of a page never enters a sum.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/float_formats.h"

namespace tokenmill {
namespace {

inline constexpr int kPageVectors = kPageTokens / kLanes;

using SpanScores = float[kTileRows][kSpanTokens];

// Vectors per row of a tile: few rows need more of them to hide the multiplier's latency.
template <int kRows>
inline constexpr int kAttentionVectors = kRows <= 3 ? 4 : kPanelVectors;

// Keys, counted from the start of a span.
struct KeyRange {
  Index first, end;
};

TOKENMILL_INLINE KeyRange visible_keys(const AttentionTask& task, Index query) {
  const Index end = task.positions[query] + 1 - task.span * kSpanTokens;
  return {max(end - task.window, Index{0}), min(end, kSpanTokens)};
}

// Applies the soft cap and the slope, in the few models that have them.
void adjust_scores(const AttentionTask& task, Index query, float* scores) {
  const float slope = task.slopes[query];
  if (task.soft_cap == 0 && slope == 0) return;
  const KeyRange keys = visible_keys(task, query);
  const I32 offsets = lane_ids() + int32_t(task.span * kSpanTokens - task.positions[query]);
  for (Index at = keys.first / kLanes * kLanes; at < keys.end; at += kLanes) {
    F32 score = load<F32>(scores + at);
    if (task.soft_cap != 0) score = soft_capped(score, task.soft_cap);
    store(scores + at, multiply_add(to_float(offsets + int32_t(at)), splat(slope), score));
  }
}

// Turns scores into weights in place, and records their maximum and sum.
void soften(float* scores, KeyRange keys, float* state) {
  const Index first = keys.first / kLanes * kLanes, last = (keys.end - 1) / kLanes * kLanes;
  const auto mask = [&](Index at, I32 is_visible) {
    store(scores + at, is_visible ? load<F32>(scores + at) : splat(-kInfinity));
  };
  mask(first, lane_ids() >= int32_t(keys.first - first));
  mask(last, lane_ids() < int32_t(keys.end - last));
  F32 peaks = load<F32>(scores + last);
  for (Index at = first; at < last; at += kLanes) peaks = max(load<F32>(scores + at), peaks);
  const float peak = max_of_lanes(peaks);
  F32 total{};
  for (Index at = first; at <= last; at += kLanes) {
    const F32 weights = exp(load<F32>(scores + at) - peak);
    store(scores + at, weights);
    total += weights;
  }
  state[0] = peak;
  state[1] = sum_of_lanes(total);
}

template <class Storage>
struct Attention {
  using Scalar = typename Storage::Scalar;

  static Scalar* keys_of(const HeadCache& cache, Index page) {
    return reinterpret_cast<Scalar*>(cache.first_slot +
                                     cache.page_ids[page] * cache.page_stride_bytes);
  }

  static Scalar* values_of(const HeadCache& cache, Index page) {
    return keys_of(cache, page) + cache.head_size * kPageTokens;
  }

  static void store_token(const HeadCache& cache, Index position, const float* key,
                          const float* value) {
    const Index page = position / kPageTokens, slot = position % kPageTokens;
    Scalar* keys = keys_of(cache, page) + slot;
    Scalar* values = values_of(cache, page) + slot * cache.padded_head_size;
    for (Index start = 0; start < cache.padded_head_size; start += kLanes) {
      const Index count = max(Index{0}, min(Index{kLanes}, cache.head_size - start));
      const auto read_part = [&](const float* head) {
        if (count == kLanes) return load<F32>(head + start);
        return from_lanes<F32>([&](int lane) { return lane < count ? head[start + lane] : 0.0f; });
      };
      Storage::write(values + start, read_part(value));
      Scalar narrowed[kLanes];
      Storage::write(narrowed, read_part(key));
      for (Index i = 0; i < count; ++i) keys[(start + i) * kPageTokens] = narrowed[i];
    }
  }

  // Scores whole tiles of keys. Those past the last page repeat it; nothing reads their scores.
  template <int kRows>
  static void score(const AttentionTask& task, SpanScores& scores) {
    constexpr int kVectors = kAttentionVectors<kRows>;
    constexpr int kTilePages = (kVectors + kPageVectors - 1) / kPageVectors;
    constexpr Index kTileKeys = kVectors * kLanes;
    const HeadCache& cache = task.cache;
    const Index first_page = task.span * (kSpanTokens / kPageTokens);
    const Index end = visible_keys(task, kRows - 1).end;
    const Index last_page = first_page + (end - 1) / kPageTokens;
    for (Index first = visible_keys(task, 0).first / kTileKeys * kTileKeys; first < end;
         first += kTileKeys) {
      const Scalar* keys[kTilePages];
      const Scalar* next_keys[kTilePages];
      TOKENMILL_UNROLL
      for (int p = 0; p < kTilePages; ++p) {
        const Index page = first_page + first / kPageTokens + p;
        keys[p] = keys_of(cache, min(page, last_page)) + first % kPageTokens;
        next_keys[p] = keys_of(cache, min(page + kTilePages, last_page));
      }
      F32 sums[kRows][kVectors] = {};
      for (Index d = 0; d < cache.head_size; ++d) {
        const Index at = d * kPageTokens;
        // Pages are scattered, so fetch the next ones' keys and these ones' values by hand.
        TOKENMILL_UNROLL
        for (int p = 0; p < kTilePages; ++p) {
          __builtin_prefetch(next_keys[p] + at, 0, 2);
          __builtin_prefetch(keys[p] + cache.head_size * kPageTokens + at, 0, 2);
        }
        add_outer_product(
            sums, [&](int r) { return task.queries[r][d]; },
            [&](int v) {
              return Storage::read(keys[v / kPageVectors] + at + v % kPageVectors * kLanes);
            });
      }
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        TOKENMILL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          store(&scores[r][first + v * kLanes], sums[r][v] * task.scale);
        }
      }
    }
  }

  // Continues the sums of kRows states, in kVectors vectors from `column`, over keys [first, end).
  template <int kRows, int kVectors>
  static void add_values(const AttentionTask& task, const float* weights, float* states,
                         Index column, Index first, Index end) {
    const Index width = task.cache.padded_head_size;
    const auto output = [&](int r, int v) {
      return states + r * (kStateHeader + width) + kStateHeader + column + v * kLanes;
    };
    F32 sums[kRows][kVectors];
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = load<F32>(output(r, v));
    }
    for (Index key = first; key < end;) {
      const Index page = (task.span * kSpanTokens + key) / kPageTokens;
      const Scalar* values = values_of(task.cache, page) + key % kPageTokens * width + column;
      for (const Index page_end = min(end, (key / kPageTokens + 1) * kPageTokens); key < page_end;
           ++key, values += width) {
        add_outer_product(
            sums, [&](int r) { return weights[r * kSpanTokens + key]; },
            [&](int v) { return Storage::read(values + v * kLanes); });
      }
    }
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) store(output(r, v), sums[r][v]);
    }
  }

  template <int kRows>
  static void add_all_columns(const AttentionTask& task, const float* weights, float* states,
                              Index first, Index end) {
    if (first >= end) return;
    constexpr int kVectors = kAttentionVectors<kRows>;
    const Index width = task.cache.padded_head_size;
    Index column = 0;
    for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
      add_values<kRows, kVectors>(task, weights, states, column, first, end);
    }
    for (; column < width; column += kLanes) {
      add_values<kRows, 1>(task, weights, states, column, first, end);
    }
  }

  // The queries pass together over the keys that all of them see, and alone over those before
  // and after.
  static void attend(const AttentionTask& task) {
    alignas(kCacheLineBytes) SpanScores scores;
    const Index state_size = kStateHeader + task.cache.padded_head_size;
    const Index shared_first = visible_keys(task, task.num_queries - 1).first;
    const Index shared_end = max(shared_first, visible_keys(task, 0).end);
    std::memset(task.states, 0, size_t(task.num_queries * state_size) * sizeof(float));
    with_row_count(task.num_queries, [&]<int kRows> { score<kRows>(task, scores); });
    for (Index r = 0; r < task.num_queries; ++r) {
      const KeyRange keys = visible_keys(task, r);
      float* state = task.states + r * state_size;
      adjust_scores(task, r, scores[r]);
      soften(scores[r], keys, state);
      add_all_columns<1>(task, scores[r], state, keys.first, min(shared_first, keys.end));
    }
    with_row_count(task.num_queries, [&]<int kRows> {
      add_all_columns<kRows>(task, &scores[0][0], task.states, shared_first, shared_end);
    });
    for (Index r = 1; r < task.num_queries; ++r) {
      add_all_columns<1>(task, scores[r], task.states + r * state_size, shared_end,
                         visible_keys(task, r).end);
    }
  }
};

template <class Storage>
constexpr AttentionKernels attention_kernels() {
  return {Attention<Storage>::store_token, Attention<Storage>::attend};
}

void merge_states(float* state, const float* later, Index padded_head_size) {
  const float peak = max(state[0], later[0]);
  const F32 factor = exp(splat(state[0] - peak)), later_factor = exp(splat(later[0] - peak));
  state[0] = peak;
  state[1] = state[1] * factor[0] + later[1] * later_factor[0];
  for (Index at = kStateHeader; at < kStateHeader + padded_head_size; at += kLanes) {
    store(state + at,
          multiply_add(load<F32>(later + at), later_factor, load<F32>(state + at) * factor));
  }
}

}  // namespace
}  // namespace tokenmill
