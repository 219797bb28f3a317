// Vector types and the operations that compilers handle well on every instruction set.
// The including header has defined kLanes.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "kernels/kernel_set.h"

// Tiles stay in registers only if their loops are unrolled. Test builds, where every vector
// operation expands to many instructions, would take too long to compile that way.
#if defined(TOKENMILL_SIMD_EMULATED) || defined(__SANITIZE_ADDRESS__)
#define TOKENMILL_INLINE inline
#define TOKENMILL_UNROLL
#else
#define TOKENMILL_INLINE [[gnu::always_inline]] inline
#define TOKENMILL_UNROLL _Pragma("GCC unroll 24")
#endif

namespace tokenmill {
namespace {

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(2 * kLanes)));  // as many lanes as F32

inline constexpr float kInfinity = __builtin_inff();
inline constexpr int kBlockVectors = kBlock / kLanes;

template <class T>
TOKENMILL_INLINE T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
TOKENMILL_INLINE void store(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

template <class To, class From>
TOKENMILL_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

// Makes the compiler compute `v` here and in a register. Left alone, it regroups a tile's updates
// until sums spill to memory, and loads the same weights again for every row.
template <class Vector>
TOKENMILL_INLINE Vector pinned(Vector v) {
#if defined(TOKENMILL_SIMD_AVX2) || defined(TOKENMILL_SIMD_AVX512)
  asm volatile("" : "+v"(v));
#elif defined(TOKENMILL_SIMD_NEON)
  asm volatile("" : "+w"(v));
#endif
  return v;
}

// The vector whose lane i is lane_value(i).
template <class Vector, class Function>
TOKENMILL_INLINE Vector from_lanes(Function lane_value) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Vector{lane_value(kLane)...};
  }(std::make_integer_sequence<int, kLanes>{});
}

TOKENMILL_INLINE F32 splat(float value) { return value - F32{}; }
TOKENMILL_INLINE I32 splat(int32_t value) { return value - I32{}; }
TOKENMILL_INLINE I32 lane_ids() {
  return from_lanes<I32>([](int lane) { return lane; });
}

// Exchanges lanes whose ids differ in the bit kDistance.
template <int kDistance, class Vector>
TOKENMILL_INLINE Vector swap_lanes(Vector v) {
#if defined(__clang__)
  return from_lanes<Vector>([&](int lane) { return v[lane ^ kDistance]; });
#else
  return __builtin_shuffle(v, lane_ids() ^ kDistance);
#endif
}

// Folds every lane with those that differ from it only in bits from kDistance up.
template <int kDistance = 1, class Vector, class Function>
TOKENMILL_INLINE Vector fold_lanes(Vector v, Function combine) {
  if constexpr (kDistance < kLanes) {
    return fold_lanes<2 * kDistance>(combine(v, swap_lanes<kDistance>(v)), combine);
  } else {
    return v;
  }
}

// With a NaN operand these return `b`.
inline constexpr auto max = [](auto a, auto b) { return a > b ? a : b; };
inline constexpr auto min = [](auto a, auto b) { return a < b ? a : b; };
inline constexpr auto add = [](auto a, auto b) { return a + b; };

TOKENMILL_INLINE float sum_of_lanes(F32 v) { return fold_lanes(v, add)[0]; }
TOKENMILL_INLINE float max_of_lanes(F32 v) { return fold_lanes(v, max)[0]; }
TOKENMILL_INLINE F32 abs(F32 v) { return bits_as<F32>(bits_as<U32>(v) & 0x7fffffffu); }
TOKENMILL_INLINE F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }

// Adding this leaves a small float's nearest integer in the low bits of the sum.
inline constexpr float kRoundingShift = 0x1.8p23f;

TOKENMILL_INLINE F32 round(F32 v) { return (v + kRoundingShift) - kRoundingShift; }
TOKENMILL_INLINE I32 round_to_int(F32 v) {
  return bits_as<I32>(bits_as<U32>(v + kRoundingShift) - bits_as<uint32_t>(kRoundingShift));
}

// A lane holds two bf16 values: `even` in its low half and `odd` in its high half.
TOKENMILL_INLINE F32 even_bf16(U32 pairs) { return bits_as<F32>(pairs << 16); }
TOKENMILL_INLINE F32 odd_bf16(U32 pairs) { return bits_as<F32>(pairs & 0xffff0000u); }

// Rounds to the nearest bf16, ties to even, and returns it in each lane's low half.
TOKENMILL_INLINE U32 round_to_bf16(F32 v) {
  const U32 bits = bits_as<U32>(v);
  return v == v ? (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16 : U32{} + 0x7fc0u;
}

}  // namespace
}  // namespace tokenmill
