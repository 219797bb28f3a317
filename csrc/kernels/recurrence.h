// Short convolutions and scans. A token's arithmetic is the same wherever it lies in a step.
#pragma once

#include "kernels/elementwise.h"

namespace tokenmill {
namespace {

// Heads lie side by side, so a vector may hold only the `count` floats that are its head's.
TOKENMILL_INLINE F32 load_up_to(const float* address, Index count) {
  if (count >= kLanes) [[likely]]
    return load<F32>(address);
  F32 values{};
  if (count > 0) std::memcpy(&values, address, size_t(count) * sizeof(float));
  return values;
}

TOKENMILL_INLINE void store_up_to(float* address, Index count, F32 values) {
  if (count >= kLanes) [[likely]]
    return store(address, values);
  if (count > 0) std::memcpy(address, &values, size_t(count) * sizeof(float));
}

void convolve(const ConvTask& task, const float* const* inputs, float* output) {
  const Index width = task.num_channels;
  for (Index at = 0; at < width; at += kLanes) {
    F32 sum = task.bias ? load_up_to(task.bias + at, width - at) : F32{};
    for (Index tap = 0; tap < task.num_taps; ++tap) {
      sum = multiply_add(load_up_to(task.taps + tap * width + at, width - at),
                         load_up_to(inputs[tap] + at, width - at), sum);
    }
    store_up_to(output + at, width - at, activate(task.activation, sum));
  }
}

TOKENMILL_INLINE float sum_of_squares(const float* values, Index width) {
  F32 sums{};
  for (Index at = 0; at < width; at += kLanes) {
    const F32 value = load_up_to(values + at, width - at);
    sums = multiply_add(value, value, sums);
  }
  return sum_of_lanes(sums);
}

void set_length(float* values, Index width, float length) {
  const float factor = length / __builtin_sqrtf(sum_of_squares(values, width) + 1e-6f);
  for (Index at = 0; at < width; at += kLanes) {
    store_up_to(values + at, width - at, load_up_to(values + at, width - at) * factor);
  }
}

void normalize_gated(const GatedNormTask& task, float* values) {
  const Index width = task.width;
  const auto gated = [&](Index at, F32 value) {
    return value * activate(Activation::silu, load_up_to(task.gates + at, width - at));
  };
  for (Index at = 0; task.gates_first && at < width; at += kLanes) {
    store_up_to(values + at, width - at, gated(at, load_up_to(values + at, width - at)));
  }
  const float mean_square = sum_of_squares(values, width) / float(width);
  const float factor = 1.0f / __builtin_sqrtf(mean_square + task.epsilon);
  for (Index at = 0; at < width; at += kLanes) {
    const F32 value = load_up_to(values + at, width - at) * factor;
    const F32 weighted = value * load_up_to(task.weight + at, width - at);
    store_up_to(values + at, width - at, task.gates_first ? weighted : gated(at, weighted));
  }
}

// Scans kScanVectors vectors of a tile's columns. The pass that updates the state for one row also
// reads it with the next row's key, as the delta rule needs, so each row passes over it once.
inline constexpr int kScanVectors = 2;
static_assert(kScanColumns % (kScanVectors * kLanes) == 0);

template <bool kIsDelta>
TOKENMILL_INLINE void scan_columns(const ScanTask& task, Index column) {
  constexpr Index kLineFloats = kCacheLineBytes / sizeof(float);
  float* const state = task.state + column;
  const Index key_size = task.key_size, stride = task.channel_stride;
  F32 recalled[kScanVectors] = {};  // key @ state
  for (Index i = 0; kIsDelta && i < key_size; ++i) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kScanVectors; ++v) {
      const F32 old = load<F32>(state + i * kScanColumns + v * kLanes);
      recalled[v] = multiply_add(old, splat(task.keys[i]), recalled[v]);
    }
  }
  for (Index row = 0; row < task.num_rows; ++row) {
    const float *keys = task.keys + row * stride, *queries = task.queries + row * stride;
    const float* values = task.values + row * stride + column;
    const auto [decay, step] = task.steps[row * task.step_stride];
    F32 updates[kScanVectors], results[kScanVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kScanVectors; ++v) {
      const F32 value = load_up_to(values + v * kLanes, task.num_columns - column - v * kLanes);
      updates[v] = (kIsDelta ? value - recalled[v] * decay : value) * step;
      results[v] = value * task.skip;
      recalled[v] = F32{};
    }
    const auto pass = [&]<bool kIsLast>() __attribute__((always_inline)) {
      for (Index i = 0; i < key_size; ++i) {
        TOKENMILL_UNROLL
        for (int v = 0; v < kScanVectors; ++v) {
          float* const at = state + i * kScanColumns + v * kLanes;
          // The next tile mostly follows this one in memory.
          if (kIsLast && v * kLanes % kLineFloats == 0) {
            __builtin_prefetch(at + key_size * kScanColumns, 1, 2);
          }
          const F32 updated = multiply_add(splat(keys[i]), updates[v], load<F32>(at) * decay);
          store(at, updated);
          results[v] = multiply_add(updated, splat(queries[i]), results[v]);
          if (kIsDelta && !kIsLast) {
            recalled[v] = multiply_add(updated, splat(keys[stride + i]), recalled[v]);
          }
        }
      }
    };
    if (row + 1 == task.num_rows) {
      pass.template operator()<true>();
    } else {
      // Rows lie too far apart for the processor to foresee.
      for (Index i = 0; i < key_size; i += kLineFloats) {
        __builtin_prefetch(keys + 2 * stride + i);
        __builtin_prefetch(queries + stride + i);
      }
      for (int v = 0; v < kScanVectors; ++v) __builtin_prefetch(values + stride + v * kLanes);
      pass.template operator()<false>();
    }
    float* const output = task.output + row * task.output_stride + column;
    TOKENMILL_UNROLL
    for (int v = 0; v < kScanVectors; ++v) {
      store_up_to(output + v * kLanes, task.num_columns - column - v * kLanes, results[v]);
    }
  }
}

void scan(const ScanTask& task) {
  for (Index column = 0; column < task.num_columns; column += kScanVectors * kLanes) {
    task.is_delta ? scan_columns<true>(task, column) : scan_columns<false>(task, column);
  }
}

}  // namespace
}  // namespace tokenmill
