// A LoRA adapter's two thin products, for the few rows of a step that share the adapter.
#pragma once

#include "kernels/float_formats.h"

namespace tokenmill {
namespace {

// The accumulators of one row. They hold at least one group of ranks.
inline constexpr int kLowRankVectors = max(kPanelVectors, int(kRankGroup / kLanes));
inline constexpr Index kLowRankValues = kLowRankVectors * kLanes;
// An adapter is read once a step, from end to end, so this runs on into the next matrix's weights.
inline constexpr Index kLowRankDistanceBytes = 4096;

using Reduced = float[kTileRows][kMaxRank];

// Reads a thin matrix in the order in which it is stored.
template <class Storage>
struct WeightReader {
  const typename Storage::Scalar* next;

  TOKENMILL_INLINE void read(F32 (&vectors)[kLowRankVectors], Index step) {
    prefetch_lines(reinterpret_cast<uintptr_t>(next) + kLowRankDistanceBytes,
                   kLowRankValues * Index{sizeof *next});
    TOKENMILL_UNROLL
    for (int v = 0; v < kLowRankVectors; ++v) vectors[v] = Storage::read(next + v * kLanes);
    next += step;
  }
};

// reduced = inputs · down. Where the accumulators hold several groups, they take columns in turn.
template <class Storage, int kRows>
void shrink(const LowRankTask& task, Reduced& reduced) {
  constexpr Index kColumns = kLowRankValues / kRankGroup, kGroupVectors = kRankGroup / kLanes;
  WeightReader<Storage> down{static_cast<const typename Storage::Scalar*>(task.weights.down)};
  for (Index first = 0; first < task.weights.rank; first += kRankGroup) {
    F32 sums[kRows][kLowRankVectors] = {};
    for (Index column = 0; column < task.weights.num_inputs; column += kColumns) {
      F32 weights[kLowRankVectors];
      down.read(weights, kLowRankValues);
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        TOKENMILL_UNROLL
        for (int v = 0; v < kLowRankVectors; ++v) {
          const F32 input = splat(task.inputs[r][column + v / kGroupVectors]);
          sums[r][v] = multiply_add(weights[v], input, sums[r][v]);
        }
      }
    }
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kLowRankVectors; ++v) {
        F32& total = sums[r][v % kGroupVectors];
        if (v >= kGroupVectors) total += sums[r][v];
        store(&reduced[r][first + v % kGroupVectors * kLanes], total);
      }
    }
  }
}

// The same for inputs that are 1 in the column of their token, and otherwise 0.
template <class Storage>
void look_up(const LowRankTask& task, Reduced& reduced) {
  const auto* down = static_cast<const typename Storage::Scalar*>(task.weights.down);
  for (Index r = 0; r < task.num_rows; ++r) {
    for (Index i = 0; i < task.weights.rank; i += kLanes) {
      const Index column = i / kRankGroup * task.weights.num_inputs + task.token_ids[r];
      store(&reduced[r][i], Storage::read(down + column * kRankGroup + i % kRankGroup));
    }
  }
}

// outputs += reduced · up * scale.
template <class Storage, int kRows>
void expand(const LowRankTask& task, const Reduced& reduced) {
  const LowRank& own = task.weights;
  const auto* up = static_cast<const typename Storage::Scalar*>(own.up);
  for (Index column = 0; column < own.num_outputs; column += kLowRankValues) {
    WeightReader<Storage> reader{up + column / kBlock * kBlock * own.rank + column % kBlock};
    F32 sums[kRows][kLowRankVectors] = {};
    for (Index i = 0; i < own.rank; ++i) {
      F32 weights[kLowRankVectors];
      reader.read(weights, kBlock);
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        TOKENMILL_UNROLL
        for (int v = 0; v < kLowRankVectors; ++v) {
          sums[r][v] = multiply_add(weights[v], splat(reduced[r][i]), sums[r][v]);
        }
      }
    }
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kLowRankVectors; ++v) {
        float* output = task.outputs[r] + own.first_output + column + v * kLanes;
        const F32 change = sums[r][v] * own.scale;
        store(output, task.overwrites ? change : load<F32>(output) + change);
      }
    }
  }
}

template <class Storage>
void add_low_rank(const LowRankTask& task) {
  Reduced reduced;
  with_row_count(task.num_rows, [&]<int kRows> {
    task.inputs[0] ? shrink<Storage, kRows>(task, reduced) : look_up<Storage>(task, reduced);
    expand<Storage, kRows>(task, reduced);
  });
}

}  // namespace
}  // namespace tokenmill
