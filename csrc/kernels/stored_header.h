// Reads the scales and minimums in a superblock's header.
#pragma once

#include "kernels/panel.h"

namespace tokenmill {
namespace {

inline constexpr Index kWordsBytes = kPanelVectors * kVectorBytes;  // one word of every row

TOKENMILL_INLINE U32 read_words(const std::byte* words, Index word, Index v) {
  return load<U32>(words + word * kWordsBytes + v * kVectorBytes);
}

// Its NaN would become 480, so loading refuses that.
TOKENMILL_INLINE F32 widen_e4m3(U32 bits) {
  const I32 size = bits_as<I32>(bits & 0x7fu);
  const F32 value = size < 8 ? to_float(size) * 0x1p-9f : bits_as<F32>((size << 20) + (120 << 23));
  return bits_as<F32>(bits_as<U32>(value) | (bits << 24 & 0x80000000u));
}

// The scales or the minimums at a column of the superblock, for kVectors of a panel's vectors.
template <int kVectors>
TOKENMILL_INLINE void read_factors(const HeaderFactor& factor, const std::byte* header,
                                   size_t column, Index first_v, F32 (&values)[kVectors]) {
  const auto& [unit, multiple] = factor;
  const auto for_each = [](auto function) __attribute__((always_inline)) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) function(v);
  };
  // Loading from a number's own byte brings it to the low end of each lane.
  const std::byte* units = header + unit.offsets_bytes[column / kMinSpan];
  if (unit.number == Number::f16) [[likely]] {
    for_each([&](int v) { values[v] = widen_f16(load<U16>(units + (first_v + v) * 2 * kLanes)); });
  } else if (unit.number == Number::e8m0) {
    for_each(
        [&](int v) { values[v] = bits_as<F32>(read_words(units, 0, first_v + v) << 24 >> 1); });
  } else if (unit.number == Number::bf16) {
    for_each([&](int v) { values[v] = even_bf16(read_words(units, 0, first_v + v)); });
  } else {
    for_each([&](int v) { values[v] = bits_as<F32>(read_words(units, 0, first_v + v)); });
  }
  const std::byte* multiples = header + multiple.offsets_bytes[column / kMinSpan];
  if (multiple.number == Number::integer) [[likely]] {
    for_each([&](int v) {
      const I32 bytes = bits_as<I32>(read_words(multiples, 0, first_v + v) & 0xffu);
      values[v] *= to_float(bytes) - multiple.bias;
    });
  } else if (multiple.number == Number::e4m3) {
    for_each([&](int v) { values[v] *= widen_e4m3(read_words(multiples, 0, first_v + v)); });
  }
}

}  // namespace
}  // namespace tokenmill
