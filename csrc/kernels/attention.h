// Paged attention: one kernel for prefill and decode.
//
// A query's result depends only on the keys that it sees. Each score is one run along the head, and
// each output one run along the span, in which every other key has a weight of exactly zero.
#pragma once

#include "kernels/cache_formats.h"
#include "kernels/elementwise.h"

namespace tokenmill {
namespace {

inline constexpr int kPageVectors = kPageTokens / kLanes;
inline constexpr Index kSpanPages = kSpanTokens / kPageTokens;
// Pages are scattered, so they are fetched by hand, this many ahead.
inline constexpr Index kPrefetchPages = 4;

// Vectors per row of a tile: few rows need more of them to hide the multiplier's latency.
template <int kRows>
inline constexpr int kAttentionVectors = kRows <= 2 ? 4 : kPanelVectors;

// Keys, counted from the start of a span.
struct KeyRange {
  Index first, end;

  bool is_empty() const { return first >= end; }
};

TOKENMILL_INLINE KeyRange visible_keys(const AttentionQuery& query, Index span) {
  const Index start = span * kSpanTokens;
  return {max(query.first_key - start, Index{0}), min(query.end_key - start, kSpanTokens)};
}

// The whole pages in which any of the queries sees a key.
KeyRange visible_pages(const AttentionQuery* queries, Index count, Index span) {
  KeyRange all{kSpanTokens, 0};
  for (Index r = 0; r < count; ++r) {
    const KeyRange own = visible_keys(queries[r], span);
    if (!own.is_empty()) all = {min(all.first, own.first), max(all.end, own.end)};
  }
  return {all.first / kPageTokens * kPageTokens,
          (all.end + kPageTokens - 1) / kPageTokens * kPageTokens};
}

// Applies the soft cap and the slope, in the few models that have them.
void adjust_scores(const AttentionTask& task, const AttentionQuery& query, KeyRange keys,
                   float* scores) {
  const I32 offsets = lane_ids() + int32_t(task.span * kSpanTokens - query.position);
  for (Index at = keys.first; at < keys.end; at += kLanes) {
    F32 score = load<F32>(scores + at);
    if (task.soft_cap != 0) score = soft_capped(score, task.soft_cap * kLog2E);
    const F32 distances = to_float(offsets + int32_t(at));
    store(scores + at, multiply_add(distances, splat(query.slope * kLog2E), score));
  }
}

// Among `keys`, gives those outside `visible` a score that weighs nothing.
void mask_scores(KeyRange keys, KeyRange visible, float* scores) {
  for (Index at = keys.first; at < keys.end; at += kLanes) {
    const I32 ids = lane_ids() + int32_t(at);
    const I32 is_visible = (ids >= int32_t(visible.first)) & (ids < int32_t(visible.end));
    store(scores + at, is_visible ? load<F32>(scores + at) : splat(-kInfinity));
  }
}

// One task on its way: scores, then weights, then values, for one tile of queries after another.
template <class Cache>
class SpanAttention {
 public:
  static void attend(const AttentionTask& task) {
    SpanAttention span(task);
    const Index num_tiles = (task.num_queries + kTileRows - 1) / kTileRows;
    for (Index tile = 0, first = 0; tile < num_tiles; ++tile) {
      const Index count = (task.num_queries - first) / (num_tiles - tile);
      span.attend_tile(first, count);
      first += count;
    }
  }

 private:
  using Code = typename Cache::Code;
  using Operand = typename Cache::Operand;
  using Words = typename Cache::Words;
  using Slot = CacheSlot<Cache>;
  static constexpr Index kWordCodes = Cache::kWordCodes;
  static constexpr Index kVectorCodes = kLanes * kWordCodes;

  // For a page that no query sees, the nearest that one does stands in, so tiles need no tails.
  explicit SpanAttention(const AttentionTask& task)
      : task_(task), state_size_(kStateHeader + task.cache.value_width) {
    const HeadCache& cache = task.cache;
    const KeyRange keys = visible_pages(task.queries, task.num_queries, task.span);
    if (keys.is_empty()) return;
    const Index first_page = task.span * kSpanPages;
    const Index last_page = (task.queries[task.num_queries - 1].end_key - 1) / kPageTokens;
    for (Index p = 0; p < kSpanPages + kPrefetchPages; ++p) {
      const Index page = first_page + max(p, keys.first / kPageTokens);
      keys_[p] = Slot(cache, min(page, last_page)).keys();
    }
    for (Index at = keys.first; at < keys.end; at += kPageTokens) {
      const Index p = at / kPageTokens;
      const Slot slot(cache, first_page + p);
      for (Index token = 0; token < kPageTokens; token += kLanes) {
        store(key_scales_ + at + token, load<F32>(slot.key_scales + token));
        store(value_scales_ + at + token, made_finite(load<F32>(slot.value_scales() + token)));
      }
      values_[p] = slot.values(cache);
      if (!cache.values_are_keys) continue;
      Code* copy = reinterpret_cast<Code*>(task.workspace) + at * cache.value_width;
      slot.copy_keys_as_values(cache, copy);
      values_[p] = copy;
    }
  }

  void attend_tile(Index first_query, Index count) {
    queries_ = task_.queries + first_query;
    states_ = task_.states + first_query * state_size_;
    range_ = visible_pages(queries_, count, task_.span);
    if (range_.is_empty()) {
      std::memset(states_, 0, size_t(count * state_size_) * sizeof(float));
      for (Index r = 0; r < count; ++r) states_[r * state_size_] = kNoScore;
      return;
    }
    with_row_count(count, [&]<int kRows> { score<kRows>(); });
    is_cached_ = true;
    // Each step takes all the rows, so that one row's reduction overlaps the next one's loop.
    for (Index r = 0; r < count; ++r) find_peak(r);
    for (Index r = 0; r < count; ++r) exponentiate(r);
    for (Index r = 0; r < count; ++r) round_weights(r);
    with_row_count(count, [&]<int kRows> {
      constexpr Index kColumns = kAttentionVectors<kRows> * kLanes;
      const Index width = task_.cache.value_width;
      Index column = 0;
      for (; column + kColumns <= width; column += kColumns) {
        add_values<kRows, kAttentionVectors<kRows>>(column);
      }
      for (; column < width; column += kLanes) add_values<kRows, 1>(column);
    });
  }

  // sums[r][v] += word(r) · vector(v): the step that both products repeat.
  template <int kRows, int kVectors, class Word, class Vector>
  TOKENMILL_INLINE static void add_products(Words (&sums)[kRows][kVectors], Word word,
                                            Vector vector) {
    Words vectors[kVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v] = pinned(vector(v));
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words words = Cache::read_word(word(r));
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = pinned(Cache::dot(sums[r][v], vectors[v], words));
      }
    }
  }

  template <int kRows>
  [[gnu::noinline]] void score() {
    constexpr int kVectors = kAttentionVectors<kRows>;
    constexpr int kTilePages = (kVectors + kPageVectors - 1) / kPageVectors;
    constexpr Index kTileKeys = kVectors * kLanes;
    const Index key_width = task_.cache.key_width;
    const Index values_offset = task_.cache.values_are_keys ? 0 : key_width * kPageTokens;
    const bool is_cached = is_cached_;
    const Operand* operands[kRows];
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      operands[r] =
          reinterpret_cast<const Operand*>(queries_[r].prepared + kStateHeader * sizeof(float));
    }
    for (Index first = range_.first / kTileKeys * kTileKeys; first < range_.end;
         first += kTileKeys) {
      const Code* const* pages = keys_ + first / kPageTokens;
      const Code* keys[kTilePages];
      TOKENMILL_UNROLL
      for (int p = 0; p < kTilePages; ++p) {
        // With narrow vectors, a tile is only a part of a page.
        keys[p] = pages[p] + (kTileKeys < kPageTokens ? first % kPageTokens * kWordCodes : 0);
      }
      Words sums[kRows][kVectors] = {};
      for (Index column = 0; column < key_width; column += kWordCodes) {
        const Index at = column * kPageTokens;
        if (!is_cached) {
          TOKENMILL_UNROLL
          for (int p = 0; p < kTilePages; ++p) {
            __builtin_prefetch(pages[p + kPrefetchPages] + at, 0, 2);
            __builtin_prefetch(keys[p] + values_offset + at, 0, 2);
          }
        }
        add_products(
            sums, [&](int r) { return operands[r] + column; },
            [&](int v) {
              return Cache::read_keys(keys[v / kPageVectors] + at +
                                      v % kPageVectors * kVectorCodes);
            });
      }
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float query_scale = load<float>(queries_[r].prepared);
        TOKENMILL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Index at = first + v * kLanes;
          store(&scores_[r][at],
                Cache::to_floats(sums[r][v]) * query_scale * load<F32>(key_scales_ + at));
        }
      }
    }
  }

  TOKENMILL_INLINE void find_peak(Index r) {
    const AttentionQuery& query = queries_[r];
    float* scores = scores_[r];
    const KeyRange range = range_, visible = visible_keys(query, task_.span);
    if (task_.soft_cap != 0 || query.slope != 0) adjust_scores(task_, query, range, scores);
    if (visible.first > range.first || visible.end < range.end) mask_scores(range, visible, scores);
    F32 peaks = splat(kNoScore);
    for (Index at = range.first; at < range.end; at += kLanes) {
      peaks = max(load<F32>(scores + at), peaks);
    }
    states_[r * state_size_] = max_of_lanes(peaks);
  }

  // Turns scores into weights in place, each times its value's scale.
  TOKENMILL_INLINE void exponentiate(Index r) {
    float* state = states_ + r * state_size_;
    const KeyRange range = range_;
    const float peak = state[0];
    F32 totals{}, scaled_totals{};
    for (Index at = range.first; at < range.end; at += kLanes) {
      const F32 weights = exp2(load<F32>(&scores_[r][at]) - peak);
      const F32 scaled = weights * load<F32>(value_scales_ + at);
      store(&scores_[r][at], scaled);
      totals += weights;
      scaled_totals += scaled;
    }
    state[1] = sum_of_lanes(totals);
    weight_scales_[r] =
        Cache::kIsScaled ? max(max_of_lanes(scaled_totals) / Cache::kMaxOperand, 0x1p-100f) : 1;
  }

  TOKENMILL_INLINE void round_weights(Index r) {
    const KeyRange range = range_;
    const F32 factor = splat(1 / weight_scales_[r]);
    for (Index at = range.first; at < range.end; at += kLanes) {
      Cache::write(&weights_[r][at], load<F32>(&scores_[r][at]), factor);
    }
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] void add_values(Index column) {
    const Index word_stride = task_.cache.value_width * kWordCodes;
    Words sums[kRows][kVectors] = {};
    for (Index first = range_.first; first < range_.end; first += kPageTokens) {
      const Code* values = values_[first / kPageTokens] + column * kWordCodes;
      for (Index key = first; key < first + kPageTokens; key += kWordCodes, values += word_stride) {
        add_products(
            sums, [&](int r) { return &weights_[r][key]; },
            [&](int v) { return Cache::read_values(values + v * kVectorCodes); });
      }
    }
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* output = states_ + r * state_size_ + kStateHeader + column;
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(output + v * kLanes, Cache::to_floats(sums[r][v]) * weight_scales_[r]);
      }
    }
  }

  const AttentionTask& task_;
  const Index state_size_;
  const Code* keys_[kSpanPages + kPrefetchPages];
  const Code* values_[kSpanPages];
  alignas(kCacheLineBytes) float key_scales_[kSpanTokens] = {};
  alignas(kCacheLineBytes) float value_scales_[kSpanTokens];
  bool is_cached_ = false;  // an earlier tile has read the span

  // The current tile.
  const AttentionQuery* queries_;
  float* states_;
  KeyRange range_;
  alignas(kCacheLineBytes) float scores_[kTileRows][kSpanTokens];
  alignas(kCacheLineBytes) Operand weights_[kTileRows][kSpanTokens];
  float weight_scales_[kTileRows];
};

template <class Cache>
constexpr AttentionKernels attention_kernels() {
  return {CacheSlot<Cache>::store_token, CacheSlot<Cache>::prepare_query,
          SpanAttention<Cache>::attend, CacheSlot<Cache>::finish};
}

// A state that has seen no key changes nothing, on either side.
void merge_states(float* state, const float* later, Index num_states, Index value_width) {
  const Index size = kStateHeader + value_width;
  for (const float* end = state + num_states * size; state < end; state += size, later += size) {
    const float peak = max(state[0], later[0]);
    const F32 factor = exp2(splat(state[0] - peak)), later_factor = exp2(splat(later[0] - peak));
    state[0] = peak;
    state[1] = state[1] * factor[0] + later[1] * later_factor[0];
    for (Index at = kStateHeader; at < size; at += kLanes) {
      store(state + at,
            multiply_add(load<F32>(later + at), later_factor, load<F32>(state + at) * factor));
    }
  }
}

}  // namespace
}  // namespace tokenmill
