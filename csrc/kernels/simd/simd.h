// Picks the vector layer that this compilation is for. Each layer defines:
//
//   kLanes          floats in a vector
//   kPanelVectors   vectors of outputs in a register tile, and so in a panel of weights
//   kNumStreams     panels that a thread reads side by side when memory is the limit
//   kWidensAhead    whether 16-bit panels that many tiles will read are widened once, beforehand
//   kPrefetchLocality  of weights: 3 fetches them into the first-level cache, 2 into the second
//   multiply_add, sqrt, widen_f16, narrow_to_f16, look_up_bytes, store_low_bytes
//   dot_bytes       adds to each lane the products of its four weight and four input bytes
//   finish_dot      turns what dot_bytes accumulated into int32 sums
//   kWeightBias     added to stored weight bytes, where the instruction wants them unsigned
//   kHalfWidthSums  whether dot_bytes accumulates in two 16-bit halves (see integer_tile.h)
//   dot_halves      adds to each lane the products of its two pairs of int16
//   widen_bytes     reads the int8 that fill a vector as int16
//   dot_bf16        only where TOKENMILL_DOT_BF16 is defined
#pragma once

#if defined(TOKENMILL_SIMD_AVX512)
#include "kernels/simd/avx512.h"
#elif defined(TOKENMILL_SIMD_AVX2)
#include "kernels/simd/avx2.h"
#elif defined(TOKENMILL_SIMD_NEON)
#include "kernels/simd/neon.h"
#else
#include "kernels/simd/portable.h"
#endif

namespace tokenmill {
namespace {

inline constexpr int kPanelWidth = kPanelVectors * kLanes;
static_assert(kBlock % (kNumStreams * kPanelWidth) == 0);
inline constexpr Index kVectorBytes = sizeof(F32);
inline constexpr Index kCacheLineBytes = 64;

}  // namespace
}  // namespace tokenmill
