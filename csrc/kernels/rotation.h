// The Hadamard rotation of a block of 64 columns, which spreads an outlier over all of them.
#pragma once

#include "kernels/panel.h"

namespace tokenmill {
namespace {

// Multiplies by the Hadamard matrix of order kCount, across vectors.
template <int kCount>
TOKENMILL_INLINE void hadamard(F32* values, int stride) {
  TOKENMILL_UNROLL
  for (int distance = 1; distance < kCount; distance *= 2) {
    TOKENMILL_UNROLL
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int low = pair / distance * 2 * distance + pair % distance;
      const F32 a = values[low * stride], b = values[(low + distance) * stride];
      values[low * stride] = a + b;
      values[(low + distance) * stride] = a - b;
    }
  }
}

template <int kDistance = 1>
TOKENMILL_INLINE F32 hadamard_of_lanes(F32 v) {
  if constexpr (kDistance < kLanes) {
    const F32 signs = from_lanes<F32>([](int lane) { return lane & kDistance ? -1.0f : 1.0f; });
    return hadamard_of_lanes<2 * kDistance>(multiply_add(v, signs, swap_lanes<kDistance>(v)));
  } else {
    return v;
  }
}

// 64 = 8 x 8, and eight vectors fit in registers.
TOKENMILL_INLINE void rotate_weights(PanelBlock& block, int v) {
  for (int i = 0; i < 8; ++i) hadamard<8>(&block[8 * i][v], kPanelVectors);
  for (int i = 0; i < 8; ++i) hadamard<8>(&block[i][v], 8 * kPanelVectors);
}

// The inverse of the rotation that weights get, so the products are unchanged.
TOKENMILL_INLINE void rotate_row(RowBlock& block) {
  TOKENMILL_UNROLL
  for (F32& v : block) v = hadamard_of_lanes(v * (1.0f / kBlock));
  hadamard<kBlockVectors>(block, 1);
}

}  // namespace
}  // namespace tokenmill
