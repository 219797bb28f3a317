// Reads the scales and minimums in a superblock's header.
#pragma once

#include "kernels/panel.h"

namespace tokenmill {
namespace {

inline constexpr Index kWordsBytes = kPanelVectors * kVectorBytes;  // one word of every row
inline constexpr int kMinSpan = 16;

TOKENMILL_INLINE U32 read_words(const std::byte* words, Index word, Index v) {
  return load<U32>(words + word * kWordsBytes + v * kVectorBytes);
}

// One of a field's numbers, for kVectors of a panel's vectors.
template <int kVectors>
TOKENMILL_INLINE void read_bits(const HeaderField& field, const std::byte* header, size_t index,
                                Index first_v, U32 (&bits)[kVectors]) {
  const auto first = uint32_t(field.first_bit) + uint32_t(index) * uint32_t(field.num_bits);
  const uint32_t word = first / 32, shift = first % 32;
  TOKENMILL_UNROLL
  for (int v = 0; v < kVectors; ++v) bits[v] = read_words(header, word, first_v + v) >> shift;
  if (shift + uint32_t(field.num_bits) > 32) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      bits[v] |= read_words(header, word + 1, first_v + v) << (32 - shift);
    }
  }
  TOKENMILL_UNROLL
  for (U32& own : bits) own &= ~0u >> (32 - field.num_bits);
}

// Its NaN would become 480, so loading refuses that.
TOKENMILL_INLINE F32 widen_e4m3(U32 bits) {
  const U32 as_f16 = (bits + (bits & 0x80u)) << 7;
  return widen_f16(__builtin_convertvector(as_f16, U16)) * 256.0f;
}

// A superblock's scales, or its minimums. The multiples are read group by group: doing that all at
// once would leave memory idle for a fifth of the time.
class Factors {
 public:
  [[gnu::noinline]] void open(const HeaderFactor& factor, float step, const std::byte* header) {
    factor_ = &factor, header_ = header;
    const HeaderField unit = factor.unit;
    const int shift = unit.number == Number::e8m0 ? 23 : 32 - unit.num_bits;  // to an f32's top
    for (size_t i = 0; i < size_t{kSuperblock} >> unit.span_bits; ++i) {
      U32 bits[kPanelVectors];
      read_bits(unit, header, i, 0, bits);
      TOKENMILL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        units_[i][v] =
            step * (unit.number == Number::f16 ? widen_f16(__builtin_convertvector(bits[v], U16))
                                               : bits_as<F32>(bits[v] << shift));
      }
    }
  }

  template <int kVectors>
  TOKENMILL_INLINE void read(size_t column, Index first_v, F32 (&values)[kVectors]) const {
    const auto& [unit, multiple] = *factor_;
    const F32* units = units_[column >> unit.span_bits] + first_v;
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = units[v];
    if (multiple.number == Number::none) return;
    U32 bits[kVectors];
    read_bits(multiple, header_, column >> multiple.span_bits, first_v, bits);
    if (multiple.number == Number::e4m3) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] *= widen_e4m3(bits[v]);
    } else {
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v)
        values[v] *= to_float(bits_as<I32>(bits[v])) - multiple.bias;
    }
  }

 private:
  F32 units_[kSuperblock / kMinSpan][kPanelVectors];
  const HeaderFactor* factor_;
  const std::byte* header_;
};

}  // namespace
}  // namespace tokenmill
