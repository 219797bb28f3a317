// AVX2 with FMA and F16C, and AVX-VNNI where it is compiled in.
#pragma once

#include <immintrin.h>

namespace tokenmill {
inline constexpr int kLanes = 8;
}

#include "kernels/simd/vector.h"

namespace tokenmill {
namespace {

inline constexpr int kPanelVectors = 2;
// On Zen 3 a core reads a third faster from four places at once than from one.
inline constexpr int kNumStreams = 4;
// On Zen 1, widening inside each tile takes a quarter of its time.
inline constexpr bool kWidensAhead = true;
inline constexpr int kPrefetchLocality = 2;
inline constexpr int kWeightBias = 128;

TOKENMILL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
TOKENMILL_INLINE F32 sqrt(F32 v) { return _mm256_sqrt_ps(v); }
TOKENMILL_INLINE F32 widen_f16(U16 v) { return _mm256_cvtph_ps(__m128i(v)); }
TOKENMILL_INLINE U16 narrow_to_f16(F32 v) {
  return U16(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

TOKENMILL_INLINE U32 look_up_bytes(const uint8_t* table, U32 indices) {
  const __m256i lanes = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return U32(_mm256_shuffle_epi8(lanes, __m256i(indices)));
}

TOKENMILL_INLINE void store_low_bytes(void* address, I32 v) {
  const __m256i gathered = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400));
  const __m128i low = _mm256_castsi256_si128(gathered),
                high = _mm256_extracti128_si256(gathered, 1);
  store(address, _mm_cvtsi128_si64(_mm_unpacklo_epi32(low, high)));
}

TOKENMILL_INLINE I32 widen_bytes(const void* address) {
  return I32(_mm256_cvtepi8_epi16(load<__m128i>(address)));
}

TOKENMILL_INLINE I32 dot_halves(I32 sums, I32 a, I32 b) {
#if defined(__AVXVNNI__)
  return I32(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#else
  return I32(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(a), __m256i(b))));
#endif
}

#if defined(__AVXVNNI__)

inline constexpr bool kHalfWidthSums = false;

TOKENMILL_INLINE I32 dot_bytes(I32 sums, U32 weights, I32 inputs) {
  return I32(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
}
TOKENMILL_INLINE I32 finish_dot(I32 sums) { return sums; }

#else

inline constexpr bool kHalfWidthSums = true;

TOKENMILL_INLINE I32 dot_bytes(I32 sums, U32 weights, I32 inputs) {
  const __m256i products = _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs));
  return I32(_mm256_add_epi16(__m256i(sums), products));
}
// The ones stay in memory. The compiler would keep them in a register, and spill a sum instead.
TOKENMILL_INLINE I32 finish_dot(I32 sums) {
  static constexpr I32 kOnes = I32{} + 0x10001;
  asm("vpmaddwd %1, %0, %0" : "+x"(sums) : "m"(kOnes));
  return sums;
}

#endif

}  // namespace
}  // namespace tokenmill
