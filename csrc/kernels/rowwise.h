// Kernels that reduce one row: norms, and the sampler's passes over logits.
#pragma once

#include "kernels/elementwise.h"

namespace tokenmill {
namespace {

// Sums term(column) over whole blocks, in an order that only the width decides.
template <class Function>
TOKENMILL_INLINE float sum_columns(Index width, Function term) {
  F32 sums[kBlockVectors] = {};
  for (Index block = 0; block < width; block += kBlock) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) sums[v] += term(block + v * kLanes);
  }
  for (int v = 1; v < kBlockVectors; ++v) sums[0] += sums[v];
  return sum_of_lanes(sums[0]);
}

void normalize(const NormTask& task, const float* input, float* output) {
  const Index width = task.width;
  const auto value = [&](Index column) { return load<F32>(input + column); };
  const float mean = task.subtracts_mean ? sum_columns(width, value) / float(width) : 0.0f;
  const auto centred = [&](Index column) {
    return lane_ids() < int32_t(width - column) ? value(column) - mean : F32{};
  };
  const float squares = sum_columns(width, [&](Index c) { return centred(c) * centred(c); });
  const float scale = 1.0f / __builtin_sqrtf(squares / float(width) + task.epsilon);
  for (Index column = 0; column < (width + kBlock - 1) / kBlock * kBlock; column += kLanes) {
    F32 result = centred(column) * scale * load<F32>(task.weight + column);
    if (task.bias) result += load<F32>(task.bias + column);
    store(output + column, result);
  }
}

void apply_gates(Activation activation, const float* gates, const float* values, Index num_blocks,
                 float* output) {
  for (Index at = 0; at < num_blocks * kBlock; at += kLanes) {
    store(output + at, gated(activation, load<F32>(gates + at), load<F32>(values + at)));
  }
}

void cap_softly(float* values, Index num_blocks, float cap) {
  for (Index at = 0; at < num_blocks * kBlock; at += kLanes) {
    store(values + at, soft_capped(load<F32>(values + at), cap));
  }
}

Peak find_peak(const float* values, Index num_blocks) {
  Peak peak{-kInfinity, 0, false};
  I32 is_nan{};
  for (Index block = 0; block < num_blocks; ++block) {
    F32 best = splat(-kInfinity);
    TOKENMILL_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const F32 value = load<F32>(values + block * kBlock + v * kLanes);
      is_nan |= value != value;
      best = max(value, best);
    }
    if (const float value = max_of_lanes(best); value > peak.value) {
      peak = {value, int32_t(block * kBlock), false};
    }
  }
  while (values[peak.index] < peak.value) ++peak.index;
  peak.saw_nan = fold_lanes(is_nan, min)[0] != 0;
  return peak;
}

void exponentiate(const float* values, Index num_blocks, float shift, float scale, float floor,
                  float* weights, float* block_sums) {
  for (Index block = 0; block < num_blocks; ++block) {
    F32 sum{};
    for (Index at = block * kBlock; at < (block + 1) * kBlock; at += kLanes) {
      const F32 value = load<F32>(values + at);
      const F32 weight = value < floor ? F32{} : exp((value - shift) * scale);
      store(weights + at, weight);
      sum += weight;
    }
    block_sums[block] = sum_of_lanes(sum);
  }
}

void keep_likelier(const float* logits, Index num_blocks, int32_t id, float* weights,
                   float* block_sums) {
  const float logit = logits[id];
  for (Index block = 0; block < num_blocks; ++block) {
    if (block_sums[block] == 0) continue;
    F32 sum{};
    for (Index at = block * kBlock; at < (block + 1) * kBlock; at += kLanes) {
      const F32 others = load<F32>(logits + at);
      const I32 wins_tie = (others == logit) & (lane_ids() < int32_t(id - at));
      const U32 kept = bits_as<U32>((others > logit) | wins_tie) & load<U32>(weights + at);
      store(weights + at, kept);
      sum += bits_as<F32>(kept);
    }
    block_sums[block] = sum_of_lanes(sum);
  }
}

}  // namespace
}  // namespace tokenmill
