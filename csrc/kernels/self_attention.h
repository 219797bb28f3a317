// Attention within one sequence, straight from its rows of queries, keys and values.
//
// Each vector lane is one query. So softmax needs no sum across lanes, keys and values are read in
// place as scalars, and any head size will do.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/float_formats.h"

namespace tokenmill {
namespace {

// Their scores stay in the first-level cache.
inline constexpr Index kKeysPerTurn = 12 * kTileRows;
// Finite, so that a turn in which a query sees no key changes nothing.
inline constexpr float kNoPeak = -1e30f;

// e^x within 2e-7, for x up to 0, and exactly 0 from -88 down. It takes half the time of
// `exp`, since a weight's error may grow as the weight shrinks.
TOKENMILL_INLINE F32 softmax_weight(F32 x) {
  const F32 power = max(splat(-127.0f), x * 1.44269504f), shifted = power + (kRoundingShift + 127);
  const F32 rest = power - (shifted - (kRoundingShift + 127));
  constexpr float kFit[] = {9.6715126e-3f, 5.5507337e-2f, 0.24022242f, 0.69314698f, 1.0f};
  F32 series = splat(1.3264727e-3f);
  TOKENMILL_UNROLL
  for (float coefficient : kFit) series = multiply_add(series, rest, splat(coefficient));
  return series * bits_as<F32>(bits_as<U32>(shifted) << 23);
}

// Exchanges the blocks of kDistance lanes that lie off the diagonal, and then all smaller ones.
template <int kDistance = kLanes / 2>
TOKENMILL_INLINE void transpose(F32 (&square)[kLanes]) {
  const auto exchange = [&]<int... kLane>(F32& a, F32& b, std::integer_sequence<int, kLane...>) {
    const F32 low =
        __builtin_shufflevector(a, b, (kLane & kDistance ? kLanes + kLane - kDistance : kLane)...);
    b = __builtin_shufflevector(a, b, (kLane & kDistance ? kLanes + kLane : kLane + kDistance)...);
    a = low;
  };
  TOKENMILL_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kDistance) continue;
    exchange(square[i], square[i + kDistance], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(square);
}

// target[column][row] = source[row][column] * factor, for up to kLanes rows and columns. It may
// read kLanes columns of each row. With `may_overrun`, it may also write kLanes rows of each
// column.
void transpose_square(const float* source, Index source_stride, Index num_rows, Index num_columns,
                      float factor, float* target, Index target_stride, bool may_overrun) {
  F32 square[kLanes];
  TOKENMILL_UNROLL
  for (Index r = 0; r < kLanes; ++r) {
    square[r] = load<F32>(source + min(r, num_rows - 1) * source_stride) * factor;
  }
  transpose(square);
  TOKENMILL_UNROLL
  for (int c = 0; c < kLanes; ++c) {
    if (c >= num_columns) break;
    if (may_overrun || num_rows >= kLanes) {
      store(target + c * target_stride, square[c]);
    } else {
      const F32 column = square[c];
      std::memcpy(target + c * target_stride, &column, size_t(num_rows) * sizeof(float));
    }
  }
}

// output[m] = start(m) + the sum over k of scalars[m * m_stride + k * k_stride] * vectors[k]
template <int kVectors, class Start>
TOKENMILL_INLINE void multiply_scalars(const float* scalars, Index m_stride, Index k_stride,
                                       const F32 (*vectors)[kVectors], Index depth,
                                       F32 (*output)[kVectors], Index count, Start start) {
  for (Index m = 0; m < count; m += kTileRows) {
    with_row_count(min(kTileRows, count - m), [&]<int kRows> {
      F32 sums[kRows][kVectors];
      TOKENMILL_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        sums[i / kVectors][i % kVectors] = start(m + i / kVectors, i % kVectors);
      }
      const float* column = scalars + m * m_stride;
      for (Index k = 0; k < depth; ++k, column += k_stride) {
        add_outer_product(
            sums, [&](int r) { return column[r * m_stride]; },
            [&](int v) { return vectors[k][v]; });
      }
      TOKENMILL_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        output[m + i / kVectors][i % kVectors] = pinned(sums[i / kVectors][i % kVectors]);
      }
    });
  }
}

template <int kVectors>
void bias_and_mask(const SelfAttentionTask& task, Index first_key, Index num_keys,
                   F32 (*scores)[kVectors]) {
  const Index last_query = task.first_query + task.num_queries - 1;
  const bool sees_all = last_query - first_key <= task.reach_back &&
                        first_key + num_keys - 1 - task.first_query <= task.reach_ahead;
  if (sees_all && !task.bias) return;
  for (Index key = 0; key < num_keys; ++key) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Index distance = task.first_query + v * kLanes - first_key - key;
      if (task.bias) scores[key][v] += load<F32>(task.bias + distance);
      if (sees_all) continue;
      const I32 back = lane_ids() + int32_t(distance);
      const I32 is_seen = (back <= int32_t(task.reach_back)) & (-back <= int32_t(task.reach_ahead));
      scores[key][v] = is_seen ? scores[key][v] : splat(-kInfinity);
    }
  }
}

template <int kVectors>
void self_attend_vectors(const SelfAttentionTask& task) {
  constexpr Index kStride = kVectors * kLanes;
  const Index size = task.head_size;
  // Both are [dimension][query].
  float *queries = task.workspace, *results = queries + size * kStride;
  const auto mixed = reinterpret_cast<F32(*)[kVectors]>(results);
  std::memset(results, 0, size_t(size * kStride) * sizeof(float));
  for (Index q = 0; q < task.num_queries; q += kLanes) {
    for (Index d = 0; d < size; d += kLanes) {
      transpose_square(task.queries + (task.first_query + q) * task.stride + d, task.stride,
                       task.num_queries - q, size - d, task.scale, queries + d * kStride + q,
                       kStride, true);
    }
  }

  F32 scores[kKeysPerTurn][kVectors], peaks[kVectors], totals[kVectors] = {}, decays[kVectors];
  for (F32& peak : peaks) peak = splat(kNoPeak);
  const Index end = min(task.length, task.first_query + task.num_queries + task.reach_ahead);
  for (Index first = max(task.first_query - task.reach_back, Index{0}); first < end;
       first += kKeysPerTurn) {
    const Index num_keys = min(kKeysPerTurn, end - first);
    multiply_scalars(task.keys + first * task.stride, task.stride, 1,
                     reinterpret_cast<const F32(*)[kVectors]>(queries), size, scores, num_keys,
                     [](Index, int) { return F32{}; });
    bias_and_mask(task, first, num_keys, scores);
    F32 highest[kVectors], sums[kVectors] = {};
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) highest[v] = peaks[v];
    for (Index key = 0; key < num_keys; ++key) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) highest[v] = max(scores[key][v], highest[v]);
    }
    for (Index key = 0; key < num_keys; ++key) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[v] += scores[key][v] = softmax_weight(scores[key][v] - highest[v]);
      }
    }
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      decays[v] = softmax_weight(peaks[v] - highest[v]);
      peaks[v] = highest[v];
      totals[v] = multiply_add(totals[v], decays[v], sums[v]);
    }
    multiply_scalars(task.values + first * task.stride, 1, task.stride, scores, num_keys, mixed,
                     size, [&](Index d, int v) { return mixed[d][v] * decays[v]; });
  }

  for (int v = 0; v < kVectors; ++v) {
    const F32 reciprocal = 1.0f / totals[v];
    for (Index d = 0; d < size; ++d) mixed[d][v] *= reciprocal;
  }
  for (Index q = 0; q < task.num_queries; q += kLanes) {
    for (Index d = 0; d < size; d += kLanes) {
      transpose_square(results + d * kStride + q, kStride, size - d, task.num_queries - q, 1,
                       task.output + (task.first_query + q) * task.output_stride + d,
                       task.output_stride, false);
    }
  }
}

void self_attend(const SelfAttentionTask& task) {
  with_row_count<kPanelVectors>((task.num_queries + kLanes - 1) / kLanes,
                                [&]<int kVectors> { self_attend_vectors<kVectors>(task); });
}

}  // namespace
}  // namespace tokenmill
