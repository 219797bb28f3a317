// GGUF's Q8_0, Q4_0 and Q4_K. Packing only moves their codes and scales, so no value changes.
//
// Each has a scale per 32 columns, and provides, for the group that starts at a row's `column`:
//
//   copy_scale   writes the row's share of the block's header
//   read_quad    the codes of four of its columns, one in each byte
#pragma once

#include "kernels/integer_tile.h"

namespace tokenmill {
namespace {

// A file's group is an f16 scale, then the codes.
template <int kBits>
struct SimpleGgufCodes : ScaledCodes<kBits, 32> {
  static const std::byte* find_group(const std::byte* row, Index column) {
    return row + column / 32 * (2 + 4 * kBits);
  }

  static void copy_scale(const std::byte* row, Index column, int lane, std::byte* block) {
    const Index at = SimpleGgufCodes::scale_offset(int(column % kBlock / 32), 0) + 2 * lane;
    std::memcpy(block + at, find_group(row, column), 2);
  }
};

struct Q8_0Codes : SimpleGgufCodes<8> {
  static constexpr Guard kGuard = Guard::pairs;

  static uint32_t read_quad(const std::byte* row, Index column, int quad) {
    return load<uint32_t>(find_group(row, column) + 2 + 4 * quad) ^ kBias * 0x01010101u;
  }
};

// The low nibbles are the first 16 columns.
struct Q4_0Codes : SimpleGgufCodes<4> {
  static constexpr Guard kGuard = Guard::none;
  static constexpr int kBias = 8;

  static uint32_t read_quad(const std::byte* row, Index column, int quad) {
    return load<uint32_t>(find_group(row, column) + 2 + quad % 4 * 4) >> quad / 4 * 4 & 0x0f0f0f0fu;
  }
};

// A weight is code * scale - minimum. A group's scale and minimum are 6-bit multiples of two f16
// units, which 256 columns share. A file stores the units, the eight pairs of multiples in 12
// bytes, and then for each 64 columns 32 bytes, whose low nibbles are the first group.
//
// Our header is two words per row: the units; and each group's multiples, a byte each.
struct Q4_KCodes : ScaledCodes<4, 32> {
  static constexpr Guard kGuard = Guard::none;
  static constexpr int kBias = 0;
  static constexpr bool kHasOffsets = true;
  static constexpr Index kWordsBytes = kPanelVectors * kVectorBytes;
  static constexpr Index kHeaderBytes = 2 * kWordsBytes;

  // `which` is 0 for the scale and 1 for the minimum.
  TOKENMILL_INLINE static F32 read_factor(const std::byte* block, int group, int v, int which) {
    const U32 multiples = load<U32>(block + kWordsBytes + v * kVectorBytes);
    const F32 unit = widen_f16(load<U16>(block + scale_offset(which, v)));
    return unit * to_float(bits_as<I32>(multiples >> (16 * group + 8 * which) & 0xffu));
  }
  TOKENMILL_INLINE static F32 scale(const std::byte* block, int group, int v) {
    return read_factor(block, group, v, 0);
  }
  TOKENMILL_INLINE static F32 offset(const std::byte* block, int group, int v) {
    return -read_factor(block, group, v, 1);
  }

  static const std::byte* find_columns(const std::byte* row, Index column) {
    return row + column / 256 * 144;
  }

  static void copy_scale(const std::byte* row, Index column, int lane, std::byte* block) {
    const std::byte* units = find_columns(row, column);
    const Index group = column % 256 / 32;
    for (int which = 0; which < 2; ++which) {
      // The first four groups have six bits of a byte. The last four have a nibble of the third
      // word, and the two bits that the first four leave.
      const std::byte own = units[4 + 4 * which + group % 4], nibbles = units[12 + group % 4];
      block[kWordsBytes + 4 * lane + 2 * (group % 2) + which] =
          group < 4 ? own & std::byte{63} : (nibbles >> 4 * which & std::byte{15}) | own >> 6 << 4;
      std::memcpy(block + scale_offset(which, 0) + 2 * lane, units + 2 * which, 2);
    }
  }

  static uint32_t read_quad(const std::byte* row, Index column, int quad) {
    const std::byte* codes = find_columns(row, column) + 16 + column % 256 / 64 * 32;
    return load<uint32_t>(codes + 4 * quad) >> column % 64 / 32 * 4 & 0x0f0f0f0fu;
  }
};

template <class Codes>
struct GgufFormat : IntegerTile<Codes> {
  // Padding keeps a scale of zero.
  static void copy_block(const PanelSource& source, Index first_column, std::byte* output) {
    std::memset(output, 0, Codes::kHeaderBytes);
    for (int group = 0; group < kBlock / 32; ++group) {
      const Index column = first_column + 32 * group;
      uint32_t words[kPanelVectors][8][kLanes] = {};
      for (int lane = 0; lane < kPanelWidth && column < source.num_columns; ++lane) {
        if (!source.rows[lane]) continue;
        Codes::copy_scale(source.rows[lane], column, lane, output);
        TOKENMILL_UNROLL
        for (int quad = 0; quad < 8; ++quad) {
          words[lane / kLanes][quad][lane % kLanes] =
              Codes::read_quad(source.rows[lane], column, quad);
        }
      }
      for (int v = 0; v < kPanelVectors; ++v) {
        U32 quads[8];
        std::memcpy(quads, words[v], sizeof quads);
        IntegerTile<Codes>::write_codes(output, group, v, quads);
      }
    }
  }
};

}  // namespace
}  // namespace tokenmill
