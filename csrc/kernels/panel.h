// What every weight format shares: reading a panel from a checkpoint, and the register tile.
//
// A panel is kPanelWidth rows of a weight matrix, stored so that each vector lane is one row.
// A format is a struct with:
//
//   kWeightBlockBytes, kInputBlockBytes
//   pack_block       writes one block of a panel
//   unpack_block     reads one row of one block back as floats
//   prepare_block    converts one block of an input row
//   widen            reads one vector of a pair of columns as floats; only with 16-bit floats
//   multiply_tile    adds all of a tile's blocks to its sums, each output in one run along the row
#pragma once

#include "kernels/simd/simd.h"

namespace tokenmill {
namespace {

using PanelBlock = F32[kBlock][kPanelVectors];  // [column][row / kLanes]
using RowBlock = F32[kBlockVectors];
using TileSums = F32[kTileRows][kPanelVectors];

TOKENMILL_INLINE void prefetch_lines(uintptr_t address, Index num_bytes) {
  TOKENMILL_UNROLL
  for (Index done = 0; done < num_bytes; done += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + uintptr_t(done)), 0,
                       kPrefetchLocality);
  }
}

// Fetches weights that a later tile will need, at the pace at which this tile reads its own.
struct Prefetcher {
  uintptr_t address;     // an integer, as it runs past the end of the weights
  Index bytes_per_line;  // to fetch, for each line that the tile reads

  // From this many tiles on, each tile's share is small enough for fewer instructions.
  static constexpr Index kManyTiles = 8;

  template <Index kBytesRead>
  TOKENMILL_INLINE void advance() {
    constexpr Index kLines = (kBytesRead + kCacheLineBytes - 1) / kCacheLineBytes;
    if (kLines >= kManyTiles && bytes_per_line <= kCacheLineBytes / kManyTiles) {
      prefetch_lines(address, kBytesRead / kManyTiles);
    } else if (kLines >= kManyTiles && bytes_per_line <= kCacheLineBytes / 2) {
      prefetch_lines(address, kBytesRead / 2);
    } else {
      prefetch_lines(address, kBytesRead);
    }
    address += uintptr_t(kBytesRead * bytes_per_line) / kCacheLineBytes;
  }
};

// One panel on its way through a tile.
struct Stream {
  TileSums sums;
  const std::byte* panel;
  Prefetcher prefetcher;
};

struct Tile {
  const std::byte* input;  // [block][row][kInputBlockBytes]
  Index num_blocks;
  const StoredLayout* layout;
  bool is_interleaved;  // it takes turns among several panels
  Stream streams[kNumStreams];

  int num_streams() const { return is_interleaved ? kNumStreams : 1; }

  // Unrolled for a lone row, since the processor's own prefetcher follows each load instruction.
  template <int kRows, class Function>
  TOKENMILL_INLINE void for_each_stream(Function function) {
    const int count = num_streams();
    if constexpr (kRows == 1) {
      TOKENMILL_UNROLL
      for (int s = 0; s < kNumStreams; ++s) {
        if (s < count) function(streams[s]);
      }
    } else {
      _Pragma("GCC unroll 1") for (int s = 0; s < count; ++s) function(streams[s]);
    }
  }
};

// Calls function(row, vector).
template <int kRows, int kVectors, class Function>
TOKENMILL_INLINE void for_each_sum(Function function) {
  TOKENMILL_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) function(i / kVectors, i % kVectors);
}

template <int kRows, class From, class To>
TOKENMILL_INLINE void copy_sums(const From& from, To& to) {
  TOKENMILL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) to[r][v] = pinned(from[r][v]);  // or a slow memcpy
  }
}

// Calls function.operator()<count>(), for a count from 1 to kTileRows.
template <int kRows = kTileRows, class Function>
TOKENMILL_INLINE void with_row_count(Index count, Function function) {
  if (count == kRows) {
    function.template operator()<kRows>();
  } else if constexpr (kRows > 1) {
    with_row_count<kRows - 1>(count, function);
  }
}

// words[i][row] = word i of a row's block. A word is one f32, or two 16-bit values.
template <int kWords>
void transpose_block(const PanelSource& source, Index first_column,
                     uint32_t (&words)[kWords][kPanelWidth]) {
  constexpr Index kValueBytes = 4 * kWords / kBlock;
  constexpr Index kReadAheadBytes = 256;
  const Index stride = source.column_stride_bytes;
  const Index num_columns = min(kBlock, source.num_columns - first_column);
  for (int row = 0; row < kPanelWidth; ++row) {
    std::byte gathered[4 * kWords];
    const std::byte* values = source.rows[row] ? source.rows[row] + first_column * stride : nullptr;
    if (values && num_columns == kBlock && stride == kValueBytes) {
      prefetch_lines(reinterpret_cast<uintptr_t>(values) + kReadAheadBytes, sizeof gathered);
    } else {
      std::memset(gathered, 0, sizeof gathered);
      for (Index c = 0; values && c < num_columns; ++c) {
        std::memcpy(gathered + c * kValueBytes, values + c * stride, kValueBytes);
      }
      values = gathered;
    }
    TOKENMILL_UNROLL
    for (int i = 0; i < kWords; ++i) words[i][row] = load<uint32_t>(values + 4 * i);
  }
}

void read_block(const PanelSource& source, Index first_column, PanelBlock& block) {
  if (source.format == Format::f32) {
    uint32_t words[kBlock][kPanelWidth];
    transpose_block(source, first_column, words);
    std::memcpy(block, words, sizeof block);
    return;
  }
  uint32_t words[kBlock / 2][kPanelWidth];
  transpose_block(source, first_column, words);
  const bool is_f16 = source.format == Format::f16;
  for (Index c = 0; c < kBlock; c += 2) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const U32 pairs = load<U32>(&words[c / 2][v * kLanes]);
      block[c][v] = is_f16 ? widen_f16(__builtin_convertvector(pairs, U16)) : even_bf16(pairs);
      block[c + 1][v] =
          is_f16 ? widen_f16(__builtin_convertvector(pairs >> 16, U16)) : odd_bf16(pairs);
    }
  }
}

}  // namespace
}  // namespace tokenmill
