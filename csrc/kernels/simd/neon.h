// Arm NEON with the dot-product extension.
#pragma once

#include <arm_neon.h>

namespace tokenmill {
inline constexpr int kLanes = 4;
}

#include "kernels/simd/vector.h"

namespace tokenmill {
namespace {

inline constexpr int kPanelVectors = 4;
inline constexpr int kNumStreams = 1;
inline constexpr bool kWidensAhead = false;
inline constexpr int kPrefetchLocality = 2;
inline constexpr int kWeightBias = 0;
inline constexpr bool kHalfWidthSums = false;

TOKENMILL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
TOKENMILL_INLINE F32 sqrt(F32 v) { return vsqrtq_f32(v); }
TOKENMILL_INLINE F32 widen_f16(U16 v) { return vcvt_f32_f16(bits_as<float16x4_t>(v)); }
TOKENMILL_INLINE U16 narrow_to_f16(F32 v) { return bits_as<U16>(vcvt_f16_f32(v)); }

TOKENMILL_INLINE U32 look_up_bytes(const uint8_t* table, U32 indices) {
  return bits_as<U32>(vqtbl1q_u8(vld1q_u8(table), bits_as<uint8x16_t>(indices)));
}

TOKENMILL_INLINE void store_low_bytes(void* address, I32 v) {
  const int16x4_t halves = vmovn_s32(v);
  store(address, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0));
}

TOKENMILL_INLINE I32 widen_bytes(const void* address) {
  return bits_as<I32>(vmovl_s8(load<int8x8_t>(address)));
}

// A tile narrows each operand once, which leaves two instructions for each call.
TOKENMILL_INLINE I32 dot_halves(I32 sums, I32 a, I32 b) {
  sums = vmlal_s16(sums, vmovn_s32(a), vmovn_s32(b));
  return vmlal_s16(sums, vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}

TOKENMILL_INLINE I32 dot_bytes(I32 sums, U32 weights, I32 inputs) {
  return vdotq_s32(sums, bits_as<int8x16_t>(weights), bits_as<int8x16_t>(inputs));
}
TOKENMILL_INLINE I32 finish_dot(I32 sums) { return sums; }

}  // namespace
}  // namespace tokenmill
