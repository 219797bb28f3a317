// Reads the scales and minimums in a superblock's header.
#pragma once

#include "kernels/panel.h"

namespace tokenmill {
namespace {

inline constexpr Index kWordsBytes = kPanelVectors * kVectorBytes;  // one word of every row
inline constexpr int kMinSpan = 16;

TOKENMILL_INLINE U32 read_words(const std::byte* words, Index word, int v) {
  return load<U32>(words + word * kWordsBytes + v * kVectorBytes);
}

// The one NaN becomes 480, so loading turns it into a NaN unit.
TOKENMILL_INLINE F32 widen_e4m3(U32 bits) {
  const U32 as_f16 = (bits & 0x7fu) << 7 | (bits & 0x80u) << 8;
  return widen_f16(__builtin_convertvector(as_f16, U16)) * 256.0f;
}

// A superblock's scales, or its minimums.
class Factors {
 public:
  const F32* at(int column) const { return values_[column >> span_bits_]; }
  int span() const { return 1 << span_bits_; }

  [[gnu::noinline]] void read(const HeaderFactor& factor, float step, const std::byte* header) {
    const auto& [unit, multiple] = factor;
    F32 units[kSuperblock / kMinSpan][kPanelVectors];
    const bool has_multiples = multiple.number != Number::none;
    span_bits_ = has_multiples ? multiple.span_bits : unit.span_bits;
    const auto read_units = [&](auto widen) __attribute__((always_inline)) {
      const auto output = has_multiples ? units : values_;
      for_each(unit, header, [&](int i, int v, U32 bits) { output[i][v] = widen(bits) * step; });
    };
    const auto read_multiples = [&](auto widen) __attribute__((always_inline)) {
      const int shift = unit.span_bits - multiple.span_bits;
      for_each(multiple, header,
               [&](int i, int v, U32 bits) { values_[i][v] = widen(bits) * units[i >> shift][v]; });
    };

    if (unit.number == Number::f16) {
      read_units([](U32 bits) { return widen_f16(__builtin_convertvector(bits, U16)); });
    } else {  // the top bits of an f32
      const int shift = unit.number == Number::e8m0 ? 23 : 32 - unit.num_bits;
      read_units([=](U32 bits) { return bits_as<F32>(bits << shift); });
    }
    if (multiple.number == Number::e4m3) {
      read_multiples([](U32 bits) { return widen_e4m3(bits); });
    } else if (has_multiples) {
      read_multiples(
          [bias = multiple.bias](U32 bits) { return to_float(bits_as<I32>(bits)) - bias; });
    }
  }

 private:
  // Calls function(index, v, bits).
  template <class Function>
  TOKENMILL_INLINE static void for_each(HeaderField field, const std::byte* header,
                                        Function function) {
    const uint32_t mask = ~0u >> (32 - field.num_bits);
    for (int i = 0; i < kSuperblock >> field.span_bits; ++i) {
      const int bit = field.first_bit + i * field.num_bits, word = bit >> 5, shift = bit & 31;
      TOKENMILL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        U32 bits = read_words(header, word, v) >> (U32{} + uint32_t(shift));
        if (shift + field.num_bits > 32) bits |= read_words(header, word + 1, v) << (32 - shift);
        function(i, v, bits & mask);
      }
    }
  }

  F32 values_[kSuperblock / kMinSpan][kPanelVectors];
  int span_bits_;
};

}  // namespace
}  // namespace tokenmill
