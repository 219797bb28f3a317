// Plain C++ for any processor.
//
// With TOKENMILL_SIMD_EMULATED it takes the lanes, tiles and arithmetic of AVX-512 with VNNI and
// BF16, so that tests reach that tiling on every machine.
#pragma once

namespace tokenmill {
#if defined(TOKENMILL_SIMD_EMULATED)
inline constexpr int kLanes = 16;
#else
inline constexpr int kLanes = 4;
#endif
}  // namespace tokenmill

#include "kernels/simd/vector.h"

namespace tokenmill {
namespace {

inline constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
inline constexpr int kNumStreams = 1;
inline constexpr bool kWidensAhead = false;
inline constexpr int kPrefetchLocality = 2;
inline constexpr int kWeightBias = 128;
inline constexpr bool kHalfWidthSums = false;

TOKENMILL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }
TOKENMILL_INLINE F32 sqrt(F32 v) {
  return from_lanes<F32>([&](int lane) { return __builtin_sqrtf(v[lane]); });
}

// The exponent biases of f32 and f16 differ by 112, so a product moves between them, subnormals
// too.
TOKENMILL_INLINE F32 widen_f16(U16 v) {
  const U32 bits = __builtin_convertvector(v, U32);
  const U32 magnitude = (bits & 0x7fffu) << 13;
  const U32 finite = bits_as<U32>(bits_as<F32>(magnitude) * 0x1p112f);
  const U32 widened = magnitude >= 0x0f800000u ? magnitude | 0x7f800000u : finite;
  return bits_as<F32>(widened | (bits & 0x8000u) << 16);
}

TOKENMILL_INLINE U16 narrow_to_f16(F32 v) {
  const F32 magnitude = min(abs(v), splat(65536.0f));
  const U32 bits = bits_as<U32>(magnitude);
  const U32 normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  const U32 subnormal = bits_as<U32>(round_to_int(min(magnitude, splat(1.0f)) * 0x1p24f));
  const U32 narrowed = v == v ? (magnitude < 0x1p-14f ? subnormal : normal) : U32{} + 0x7e00u;
  return __builtin_convertvector(narrowed | (bits_as<U32>(v) >> 31) << 15, U16);
}

[[gnu::noinline]] U32 look_up_bytes(const uint8_t* table, U32 indices) {
  uint8_t bytes[sizeof indices];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<U32>(bytes);
}

TOKENMILL_INLINE void store_low_bytes(void* address, I32 v) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<uint8_t*>(address)[lane] = uint8_t(v[lane]);
}

TOKENMILL_INLINE I32 widen_bytes(const void* address) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  using Halves = int16_t __attribute__((vector_size(sizeof(I32))));
  return bits_as<I32>(__builtin_convertvector(load<Bytes>(address), Halves));
}

// Unsigned, since the sums of stale entries may wrap around.
[[gnu::noinline]] I32 dot_halves(I32 sums, I32 a, I32 b) {
  const auto even = [](I32 v) { return bits_as<I32>(bits_as<U32>(v) << 16) >> 16; };
  return bits_as<I32>(bits_as<U32>(sums) + bits_as<U32>(even(a) * even(b)) +
                      bits_as<U32>((a >> 16) * (b >> 16)));
}

// One product of two bytes fits in 16 bits, where every instruction set can multiply.
[[gnu::noinline]] I32 dot_bytes(I32 sums, U32 weights, I32 inputs) {
  using Halves = int16_t __attribute__((vector_size(sizeof(I32))));
  const auto add_halves = [](Halves products) {
    return (bits_as<I32>(products) >> 16) + (bits_as<I32>(bits_as<U32>(products) << 16) >> 16);
  };
  const Halves even_inputs = bits_as<Halves>(bits_as<U32>(inputs) << 8) >> 8;
  const Halves odd_inputs = bits_as<Halves>(inputs) >> 8;
  return sums + add_halves(bits_as<Halves>(weights & 0x00ff00ffu) * even_inputs) +
         add_halves(bits_as<Halves>((weights >> 8) & 0x00ff00ffu) * odd_inputs);
}
TOKENMILL_INLINE I32 finish_dot(I32 sums) { return sums; }

#if defined(TOKENMILL_SIMD_EMULATED)
#define TOKENMILL_DOT_BF16

inline F32 dot_bf16(F32 sums, U32 weights, I32 inputs) {
  const U32 pairs = bits_as<U32>(inputs);
  sums = multiply_add(odd_bf16(weights), odd_bf16(pairs), sums);
  return multiply_add(even_bf16(weights), even_bf16(pairs), sums);
}

#endif

}  // namespace
}  // namespace tokenmill
