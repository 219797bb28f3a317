// Products with a checkpoint's own quantized weights. stored_layout.h describes their panels.
#pragma once

#include "kernels/float_formats.h"
#include "kernels/integer_tile.h"
#include "kernels/matmul.h"
#include "kernels/stored_header.h"

namespace tokenmill {
namespace {

// Unless sums have 32 bits, a half of a group may hold levels that add up to 256 in size.
template <int kCodeBits, int kGroupColumns>
struct EvenCodes {
  static constexpr int kBits = kCodeBits, kGroup = kGroupColumns;
  static constexpr int kBias = kBits == 8 ? kWeightBias : 1 << (kBits - 1);
  static constexpr Guard kGuard = kGroup / 2 << (kBits - 1) <= 256 ? Guard::none : Guard::pairs;

  TOKENMILL_INLINE static U32 read(const StoredLayout&, const std::byte* group, size_t quad,
                                   int v) {
    if (kBits == 8) return read_words(group, quad, v);
    const U32 nibbles = read_words(group, quad / 2, v) >> quad % 2 * 4 & 0x0f0f0f0fu;
    if (kBits == 4) return nibbles;
    const U32 high = read_words(group, kGroup / 8, v);
    const int shift = int(quad) * (kBits - 4) - 4;
    constexpr uint32_t kMask = ((1u << kBits) - 16) * 0x01010101u;
    return nibbles | ((shift < 0 ? high << -shift : high >> shift) & kMask);
  }
};

template <int kGroupColumns, Guard kLevelsGuard>
struct LevelCodes {
  static constexpr int kBits = 4, kGroup = kGroupColumns;
  static constexpr int kBias = kHalfWidthSums && kLevelsGuard == Guard::none ? 16 : kWeightBias;
  static constexpr Guard kGuard = kLevelsGuard;

  TOKENMILL_INLINE static U32 read(const StoredLayout& layout, const std::byte* group, size_t quad,
                                   int v) {
    return look_up_bytes(layout.levels, EvenCodes<4, kGroup>::read(layout, group, quad, v));
  }
};

// Calls function(first_column, num_columns, header's offset, codes' offset) for each superblock.
template <int kBits, class Function>
TOKENMILL_INLINE void for_each_superblock(const StoredLayout& layout, Index num_blocks,
                                          Function function) {
  const Index header_bytes = layout.num_header_words * kWordsBytes, end = num_blocks * kBlock;
  for (Index column = 0, at = 0; column < end; column += kSuperblock) {
    function(column, int(min(Index{kSuperblock}, end - column)), at, at + header_bytes);
    at += header_bytes + kSuperblock * kBits / 32 * kWordsBytes;
  }
}

TOKENMILL_INLINE void prefetch_past_header(const StoredLayout& layout, Prefetcher& prefetcher) {
  for (int word = 0; word < layout.num_header_words; ++word) prefetcher.advance<kWordsBytes>();
}

template <class Format>
void unpack_stored_row(const StoredLayout* layout, const std::byte* panel, Index row,
                       Index num_blocks, float* output) {
  const int v = int(row / kLanes), lane = int(row % kLanes);
  const bool has_minimums = layout->minimum.unit.number != Number::none;
  for_each_superblock<Format::kBits>(
      *layout, num_blocks, [&](Index first, int num_columns, Index header, Index codes) {
        for (int column = 0; column < num_columns; column += 4) {
          F32 levels[4], scale[1], minimum[1] = {};
          Format::read_levels(*layout, panel + codes, column, v, levels);
          read_factors(layout->scale, panel + header, size_t(column), v, scale);
          if (has_minimums)
            read_factors(layout->minimum, panel + header, size_t(column), v, minimum);
          for (int c = 0; c < 4; ++c) {
            output[first + column + c] =
                (scale[0] * layout->step * (levels[c] + layout->centre) - minimum[0])[lane];
          }
        }
      });
}

template <class Codes>
struct StoredIntegers {
  using Products = GroupProducts<Codes>;
  static constexpr int kBits = Codes::kBits, kGroup = Codes::kGroup, kBias = Codes::kBias;
  static constexpr int kBlockGroups = kBlock / kGroup;
  static constexpr Index kGroupBytes = kGroup * kBits / 32 * kWordsBytes;

  // A block of inputs is its groups, and then each group's total, which the minimums multiply.
  static constexpr Index kInputGroupBytes = sizeof(typename Products::InputGroup);
  static constexpr Index kTotalsOffset = kBlockGroups * kInputGroupBytes;
  static constexpr Index kInputBlockBytes = kTotalsOffset + kBlockGroups * 4;

  TOKENMILL_INLINE static void prepare_block(RowBlock& values, std::byte* output) {
    TOKENMILL_UNROLL
    for (int group = 0; group < kBlockGroups; ++group) {
      store(output + kTotalsOffset + 4 * group,
            Products::quantize_input(values + group * (kGroup / kLanes),
                                     output + group * kInputGroupBytes));
    }
  }

  static void read_levels(const StoredLayout& layout, const std::byte* codes, int column, int v,
                          F32 (&levels)[4]) {
    const U32 bytes =
        Codes::read(layout, codes + column / kGroup * kGroupBytes, column % kGroup / 4, v);
    for (int c = 0; c < 4; ++c) levels[c] = to_float(weight_of<kBias>(bytes, c));
  }

  // A superblock's header is read at once: each group's products would queue behind its latency.
  struct Header {
    F32 scales[kSuperblock / kGroup][kPanelVectors];
    F32 offsets[kSuperblock / kGroup][kPanelVectors];  // the weight that the kernel's level 0 is

    TOKENMILL_INLINE void read(const StoredLayout& layout, const std::byte* words,
                               size_t num_groups) {
      for (size_t group = 0; group < num_groups; ++group) {
        F32 own[kPanelVectors], minimums[kPanelVectors];
        read_factors(layout.scale, words, group * kGroup, 0, own);
        TOKENMILL_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) scales[group][v] = own[v] *= layout.step;
        if (layout.minimum.unit.number == Number::none) continue;
        read_factors(layout.minimum, words, group * kGroup, 0, minimums);
        TOKENMILL_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          offsets[group][v] = multiply_add(own[v], splat(layout.centre), -minimums[v]);
        }
      }
    }
  };

  template <int kRows>
  TOKENMILL_INLINE static const std::byte* find_block(const std::byte* input, size_t group) {
    return input + group / kBlockGroups * kRows * kInputBlockBytes;
  }

  template <int kRows>
  TOKENMILL_INLINE static void add_offsets(const Header& header, const std::byte* input,
                                           size_t num_groups, TileSums& totals) {
    F32 sums[kRows][kPanelVectors];
    copy_sums<kRows>(totals, sums);
    for (size_t group = 0; group < num_groups; ++group) {
      const std::byte* total =
          find_block<kRows>(input, group) + kTotalsOffset + group % kBlockGroups * 4;
      add_outer_product(
          sums, [&](int r) { return load<float>(total + r * kInputBlockBytes); },
          [&](int v) { return header.offsets[group][v]; });
    }
    copy_sums<kRows>(sums, totals);
  }

  template <int kRows>
  static void multiply_tile(Tile& tile) {
    const StoredLayout& layout = *tile.layout;
    const bool has_minimums = layout.minimum.unit.number != Number::none;
    Header headers[kNumStreams];
    const auto add_superblock = [&](Index first, int num_columns, Index header_offset,
                                    Index codes_offset) __attribute__((always_inline)) {
      const std::byte* input = tile.input + first / kBlock * kRows * kInputBlockBytes;
      const size_t num_groups = size_t(num_columns) / kGroup;
      for (int s = 0; s < tile.num_streams(); ++s) {
        prefetch_past_header(layout, tile.streams[s].prefetcher);
        headers[s].read(layout, tile.streams[s].panel + header_offset, num_groups);
      }
      const auto add_turn = [&](size_t first_group, size_t end_group,
                                Stream& stream) __attribute__((always_inline)) {
        const std::byte* codes = stream.panel + codes_offset;
        const Header& header = headers[&stream - tile.streams];
        Products::template add_groups<kRows, kInputBlockBytes, kGroupBytes>(
            first_group, end_group,
            [&](size_t group, Index v) __attribute__((always_inline)) {
              return GroupPlace{
                  codes + group * kGroupBytes + v * kVectorBytes,
                  reinterpret_cast<const std::byte*>(header.scales[group] + v),
                  find_block<kRows>(input, group) + group % kBlockGroups * kInputGroupBytes};
            },
            [&](const std::byte* words, size_t quad, int v)
                __attribute__((always_inline)) { return Codes::read(layout, words, quad, v); },
            [](const std::byte* factors, int v)
                __attribute__((always_inline)) { return load<F32>(factors + v * kVectorBytes); },
            stream);
      };
      Products::template for_each_turn<kRows>(tile, num_groups, add_turn);
      for (int s = 0; has_minimums && s < tile.num_streams(); ++s) {
        add_offsets<kRows>(headers[s], input, num_groups, tile.streams[s].sums);
      }
    };
    for_each_superblock<kBits>(layout, tile.num_blocks, add_superblock);
  }
};

// FP8 has no integer form, so its codes become bf16 weights on their way through the tile.
// A word's bytes are a quad's columns in the order 0, 2, 1, 3.
struct StoredE4m3 {
  static constexpr int kBits = 8, kGroup = 32, kBias = 0;
  static constexpr Index kInputBlockBytes = Bf16Format::kInputBlockBytes;
  // The bf16 weights are too small by 2^116. So that no product underflows, inputs make up for
  // some of that, and scales for the rest.
  static constexpr float kInputFactor = 0x1p64f, kScaleFactor = 0x1p52f;

  TOKENMILL_INLINE static void prepare_block(RowBlock& values, std::byte* output) {
    for (F32& v : values) v *= kInputFactor;
    Bf16Format::prepare_block(values, output);
  }

  // A bf16 dot product takes subnormals for zero. So every exponent is raised by four, and the
  // seven subnormal codes are normalized, by what is added to their seven low bits.
  TOKENMILL_INLINE static void widen_quad(U32 codes, U32& first_pair, U32& second_pair) {
    using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
    static constexpr uint8_t kAdded[16] = {0, 15, 22, 25, 28, 29, 30, 31, 32};
    U32 sizes = codes & 0x7f7f7f7fu;
    sizes += look_up_bytes(kAdded, bits_as<U32>(min(bits_as<Bytes>(sizes), Bytes{} + 8)));
    first_pair = (sizes << 4 & 0x0ff00ff0u) | (codes << 8 & 0x80008000u);
    second_pair = (sizes >> 4 & 0x0ff00ff0u) | (codes & 0x80008000u);
  }

  static void read_levels(const StoredLayout&, const std::byte* codes, int column, int v,
                          F32 (&levels)[4]) {
    U32 pairs[2];
    widen_quad(read_words(codes, column / 4, v), pairs[0], pairs[1]);
    for (int c = 0; c < 4; ++c) {
      levels[c] = (c % 2 ? odd_bf16 : even_bf16)(pairs[c / 2]) * kInputFactor * kScaleFactor;
    }
  }

  // Columns `first` to `end` of a superblock, which share a scale.
  template <int kRows>
  TOKENMILL_INLINE static void add_span(const std::byte* codes, const std::byte* input,
                                        unsigned first, unsigned end, const F32* scale,
                                        Stream& stream) {
    constexpr Index kColumnBytes = kInputBlockBytes / kBlock;
    F32 sums[kRows][kPanelVectors] = {};
    Prefetcher prefetcher = stream.prefetcher;
    for (unsigned column = first; column < end; column += 4) {
      prefetcher.advance<kWordsBytes>();
      U32 pairs[2][kPanelVectors];
      TOKENMILL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        widen_quad(read_words(codes, column / 4, v), pairs[0][v], pairs[1][v]);
      }
      const std::byte* inputs =
          input + column / kBlock * kRows * kInputBlockBytes + column % kBlock * kColumnBytes;
      TOKENMILL_UNROLL
      for (int i = 0; i < 2; ++i) {
        Bf16Format::add_pair(sums, reinterpret_cast<const std::byte*>(pairs[i]),
                             inputs + 2 * i * kColumnBytes);
      }
    }
    stream.prefetcher = prefetcher;
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        stream.sums[r][v] = multiply_add(sums[r][v], scale[v], stream.sums[r][v]);
      }
    }
  }

  template <int kRows>
  static void multiply_tile(Tile& tile) {
    const StoredLayout& layout = *tile.layout;
    const auto add_superblock = [&](Index first, int num_columns, Index header,
                                    Index codes) __attribute__((always_inline)) {
      const std::byte* input = tile.input + first / kBlock * kRows * kInputBlockBytes;
      tile.for_each_stream<kRows>([&](Stream& stream) __attribute__((always_inline)) {
        prefetch_past_header(layout, stream.prefetcher);
        const auto span = unsigned(layout.scale.unit.span), end = unsigned(num_columns);
        for (unsigned column = 0; column < end; column += span) {
          F32 scale[kPanelVectors];
          read_factors(layout.scale, stream.panel + header, column, 0, scale);
          for (F32& own : scale) own *= kScaleFactor;
          add_span<kRows>(stream.panel + codes, input, column, min(column + span, end), scale,
                          stream);
        }
      });
    };
    for_each_superblock<kBits>(layout, tile.num_blocks, add_superblock);
  }
};

template <class Format>
constexpr StoredKernels stored_kernels() {
  return {{.weight_block_bytes = kBlock * Format::kBits / 32 * kWordsBytes,
           .input_block_bytes = Format::kInputBlockBytes,
           .pack_panel = nullptr,
           .prepare_row = prepare_row<Format>,
           .unpack_row = unpack_stored_row<Format>,
           .multiply = multiply<Format>},
          Format::kBits,
          Format::kGroup,
          Format::kBias};
}

}  // namespace
}  // namespace tokenmill
