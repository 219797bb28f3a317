// How a checkpoint's quantized weights lie in a panel. Plain data, as in kernel_set.h.
//
// Every stored type is
//
//   weight = scale * level(code) - minimum
//
// where the scale and the minimum are each a unit, or a unit times a multiple, that some columns
// share. So the kernels differ only in their codes, and a layout tells them the rest.
//
// A panel is a run of superblocks, of which the last may be short. Each is 32-bit words, as
// [word][row]: a header, and then each group's codes. The header has the units and the multiples,
// each in whole bytes. Only f16 numbers lie as [number][row], which is how they are widened. A word
// of codes has a byte for each column of a quad:
//
//   8 bits      a word for each quad
//   4 to 6      a word for each two quads, the first in the low nibbles; then, if there are more
//               than four bits, one word with the high bits of all the group's quads
#pragma once

#include <cstdint>

namespace tokenmill {

inline constexpr int kSuperblock = 256;  // columns
inline constexpr int kMinSpan = 16;      // the fewest that share a number

enum class StoredCodes {
  // Evenly spaced levels, with the middle code for zero.
  bits4,
  bits5,
  bits6,
  bits8,
  // Four bits that choose one of `levels`.
  small_levels,  // at most 15 in size
  small_levels_by_16,
  large_levels,
  e4m3,
};
inline constexpr int kNumStoredCodes = 8;

// `integer` is unsigned, less a bias. `e8m0` is a power of two.
enum class Number { none, integer, f32, f16, bf16, e4m3, e8m0 };

// Some numbers in a header.
struct HeaderField {
  Number number;
  int span;  // each holds for this many columns
  float bias;
  uint16_t offsets_bytes[kSuperblock / kMinSpan];  // by column: where the first row's number is
};

struct HeaderFactor {
  HeaderField unit, multiple;  // a unit holds for at least as many columns as a multiple
};

struct StoredLayout {
  int num_header_words;
  HeaderFactor scale, minimum;
  // A kernel's levels are (the stored type's levels - centre) / step.
  float centre, step;
  uint8_t levels[16];  // plus the kernel's bias
};

}  // namespace tokenmill
