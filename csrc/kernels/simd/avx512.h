// AVX-512 F, BW, DQ and VL, with VNNI and BF16 where they are compiled in.
//
// The zero-masking forms with a full mask compile to the plain instructions. GCC 12 wrongly warns
// of uninitialized values in the plain intrinsics.
#pragma once

#include <immintrin.h>

namespace tokenmill {
inline constexpr int kLanes = 16;
}

#include "kernels/simd/vector.h"

namespace tokenmill {
namespace {

inline constexpr int kPanelVectors = 4;
inline constexpr int kNumStreams = 1;
inline constexpr bool kWidensAhead = false;
#if defined(__AVX512BF16__)
inline constexpr int kPrefetchLocality = 3;  // on Zen 5, up to a tenth faster
#else
inline constexpr int kPrefetchLocality = 2;
#endif
inline constexpr int kWeightBias = 128;
inline constexpr __mmask16 kAllLanes = 0xffff;

TOKENMILL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
TOKENMILL_INLINE F32 sqrt(F32 v) { return _mm512_maskz_sqrt_ps(kAllLanes, v); }
TOKENMILL_INLINE F32 widen_f16(U16 v) { return _mm512_maskz_cvtph_ps(kAllLanes, __m256i(v)); }
TOKENMILL_INLINE U16 narrow_to_f16(F32 v) {
  return U16(_mm512_maskz_cvtps_ph(kAllLanes, v, _MM_FROUND_TO_NEAREST_INT));
}

TOKENMILL_INLINE U32 look_up_bytes(const uint8_t* table, U32 indices) {
  const __m512i lanes = _mm512_maskz_broadcast_i32x4(kAllLanes, load<__m128i>(table));
  return U32(_mm512_shuffle_epi8(lanes, __m512i(indices)));
}

TOKENMILL_INLINE void store_low_bytes(void* address, I32 v) {
  store(address, _mm512_maskz_cvtepi32_epi8(kAllLanes, __m512i(v)));
}

TOKENMILL_INLINE I32 widen_bytes(const void* address) {
  return I32(_mm512_cvtepi8_epi16(load<__m256i>(address)));
}

TOKENMILL_INLINE I32 dot_halves(I32 sums, I32 a, I32 b) {
#if defined(__AVX512VNNI__)
  return I32(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#else
  return I32(_mm512_add_epi32(__m512i(sums), _mm512_madd_epi16(__m512i(a), __m512i(b))));
#endif
}

#if defined(__AVX512VNNI__)

inline constexpr bool kHalfWidthSums = false;

TOKENMILL_INLINE I32 dot_bytes(I32 sums, U32 weights, I32 inputs) {
  return I32(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}
TOKENMILL_INLINE I32 finish_dot(I32 sums) { return sums; }

#else

inline constexpr bool kHalfWidthSums = true;

TOKENMILL_INLINE I32 dot_bytes(I32 sums, U32 weights, I32 inputs) {
  const __m512i products = _mm512_maddubs_epi16(__m512i(weights), __m512i(inputs));
  return I32(_mm512_add_epi16(__m512i(sums), products));
}
TOKENMILL_INLINE I32 finish_dot(I32 sums) {
  return I32(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
}

#endif

#if defined(__AVX512BF16__)
#define TOKENMILL_DOT_BF16

TOKENMILL_INLINE F32 dot_bf16(F32 sums, U32 weights, I32 inputs) {
  return _mm512_dpbf16_ps(sums, bits_as<__m512bh>(weights), bits_as<__m512bh>(inputs));
}

#endif

}  // namespace
}  // namespace tokenmill
