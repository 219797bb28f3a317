// Weights in f32, f16 and bf16. Sums are always f32.
#pragma once

#include "kernels/panel.h"

namespace tokenmill {
namespace {

// How one vector of floats is stored.
struct F32Storage {
  using Scalar = float;
  TOKENMILL_INLINE static F32 read(const void* address) { return load<F32>(address); }
  TOKENMILL_INLINE static void write(void* address, F32 v) { store(address, v); }
};

struct F16Storage {
  using Scalar = uint16_t;
  TOKENMILL_INLINE static F32 read(const void* address) { return widen_f16(load<U16>(address)); }
  // Saturates, since an infinity would turn every later sum into NaN.
  TOKENMILL_INLINE static void write(void* address, F32 v) {
    store(address, narrow_to_f16(min(splat(65504.0f), max(splat(-65504.0f), v))));
  }
};

// sums[r][v] += scalar(r) * vector(v): the step that every float tile repeats.
template <int kRows, int kVectors, class Scalar, class Vector>
TOKENMILL_INLINE void add_outer_product(F32 (&sums)[kRows][kVectors], Scalar scalar,
                                        Vector vector) {
  F32 vectors[kVectors];
  TOKENMILL_UNROLL
  for (int v = 0; v < kVectors; ++v) vectors[v] = pinned(vector(v));
  TOKENMILL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const F32 factor = splat(scalar(r));
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums[r][v] = pinned(multiply_add(vectors[v], factor, sums[r][v]));
  }
}

// Runs Format::add_pair over whole blocks or a part of one, with the sums in registers throughout.
template <class Format, int kRows>
TOKENMILL_INLINE void add_pairs(const Tile& tile, Index first_pair, Index num_pairs,
                                Stream& stream) {
  constexpr Index kBlockPairs = kBlock / 2;
  constexpr Index kPairBytes = Format::kWeightBlockBytes / kBlockPairs;
  F32 sums[kRows][kPanelVectors];
  copy_sums<kRows>(stream.sums, sums);
  Prefetcher prefetcher = stream.prefetcher;
  const std::byte* weights = stream.panel + first_pair * kPairBytes;
  const Index run_pairs = min(num_pairs, kBlockPairs);
  for (Index first = first_pair; first < first_pair + num_pairs; first += run_pairs) {
    const std::byte* input = tile.input + first / kBlockPairs * kRows * Format::kInputBlockBytes +
                             first % kBlockPairs * (Format::kInputBlockBytes / kBlockPairs);
    for (Index pair = 0; pair < run_pairs; ++pair) {
      prefetcher.advance<kPairBytes>();
      Format::add_pair(sums, weights, input + pair * (Format::kInputBlockBytes / kBlockPairs));
      weights += kPairBytes;
    }
  }
  stream.prefetcher = prefetcher;
  copy_sums<kRows>(sums, stream.sums);
}

template <class Format, int kRows>
TOKENMILL_INLINE void multiply_pairs(Tile& tile) {
  constexpr Index kInterleavedPairs = 8;
  const Index num_pairs = tile.num_blocks * kBlock / 2;
  const Index turn_pairs = tile.num_streams() > 1 ? kInterleavedPairs : num_pairs;
  for (Index pair = 0; pair < num_pairs; pair += turn_pairs) {
    tile.for_each_stream<kRows>([&](Stream& stream) __attribute__((always_inline)) {
      add_pairs<Format, kRows>(tile, pair, turn_pairs, stream);
    });
  }
}

struct FloatInputs {
  static constexpr Index kInputBlockBytes = kBlock * sizeof(float);

  static void prepare_block(RowBlock& values, std::byte* output) {
    std::memcpy(output, values, kInputBlockBytes);
  }

  // The scalars of one column, by row.
  TOKENMILL_INLINE static auto column(const std::byte* pair, int index) {
    return [=](int row) { return load<float>(pair + row * kInputBlockBytes + index * 4); };
  }
};

// A block is [column][row].
template <class Storage>
struct PlainFormat : FloatInputs {
  static constexpr Index kStoredBytes = kLanes * sizeof(typename Storage::Scalar);
  static constexpr Index kWeightBlockBytes = kBlock * kPanelVectors * kStoredBytes;

  static constexpr Index offset(Index column, Index v) {
    return (column * kPanelVectors + v) * kStoredBytes;
  }

  static void pack_block(PanelBlock& block, std::byte* output) {
    for (Index c = 0; c < kBlock; ++c) {
      for (int v = 0; v < kPanelVectors; ++v) Storage::write(output + offset(c, v), block[c][v]);
    }
  }

  static void unpack_block(const std::byte* block, Index row, float* output) {
    for (Index c = 0; c < kBlock; ++c) {
      if constexpr (sizeof(typename Storage::Scalar) == sizeof(float)) {
        output[c] = load<float>(block + offset(c, 0) + row * 4);
      } else {
        output[c] = Storage::read(block + offset(c, row / kLanes))[row % kLanes];
      }
    }
  }

  TOKENMILL_INLINE static F32 widen(const std::byte* pair, int column, int v)
    requires(sizeof(typename Storage::Scalar) == 2)
  {
    return Storage::read(pair + offset(column, v));
  }

  template <int kRows>
  TOKENMILL_INLINE static void add_pair(F32 (&sums)[kRows][kPanelVectors], const std::byte* weights,
                                        const std::byte* input) {
    TOKENMILL_UNROLL
    for (int c = 0; c < 2; ++c) {
      add_outer_product(sums, column(input, c),
                        [&](int v) { return Storage::read(weights + offset(c, v)); });
    }
  }

  template <int kRows>
  static void multiply_tile(Tile& tile) {
    multiply_pairs<PlainFormat, kRows>(tile);
  }
};

// A block is [pair of columns][row][2], which widens with one shift or mask and is also what the
// bf16 dot product takes.
struct Bf16Format : FloatInputs {
  static constexpr Index kWeightBlockBytes = kBlock / 2 * kPanelVectors * kVectorBytes;

  static void pack_block(PanelBlock& block, std::byte* output) {
    for (Index c = 0; c < kBlock; c += 2) {
      for (int v = 0; v < kPanelVectors; ++v, output += kVectorBytes) {
        store(output, round_to_bf16(block[c][v]) | round_to_bf16(block[c + 1][v]) << 16);
      }
    }
  }

  static void unpack_block(const std::byte* block, Index row, float* output) {
    for (Index c = 0; c < kBlock; c += 2) {
      const auto pair = load<uint32_t>(block + (c / 2 * kPanelWidth + row) * 4);
      output[c] = bits_as<float>(pair << 16);
      output[c + 1] = bits_as<float>(pair & 0xffff0000u);
    }
  }

#if defined(TOKENMILL_DOT_BF16)
  static constexpr Index kInputBlockBytes = kBlock * sizeof(uint16_t);

  static void prepare_block(RowBlock& values, std::byte* output) {
    for (int v = 0; v < kBlockVectors; ++v) {
      store(output + v * Index{sizeof(U16)},
            __builtin_convertvector(round_to_bf16(values[v]), U16));
    }
  }

  template <int kRows>
  TOKENMILL_INLINE static void add_pair(F32 (&sums)[kRows][kPanelVectors], const std::byte* weights,
                                        const std::byte* input) {
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const I32 pair = splat(load<int32_t>(input + r * kInputBlockBytes));
      TOKENMILL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = pinned(dot_bf16(sums[r][v], load<U32>(weights + v * kVectorBytes), pair));
      }
    }
  }
#else
  TOKENMILL_INLINE static F32 widen(const std::byte* pair, int column, int v) {
    const U32 both = load<U32>(pair + v * kVectorBytes);
    return column ? odd_bf16(both) : even_bf16(both);
  }

  template <int kRows>
  TOKENMILL_INLINE static void add_pair(F32 (&sums)[kRows][kPanelVectors], const std::byte* weights,
                                        const std::byte* input) {
    add_outer_product(sums, column(input, 0), [&](int v) { return widen(weights, 0, v); });
    // Reload rather than keep the pairs: AVX2 has no registers to spare for them.
    asm volatile("" : "+r"(weights));
    add_outer_product(sums, column(input, 1), [&](int v) { return widen(weights, 1, v); });
  }
#endif

  template <int kRows>
  static void multiply_tile(Tile& tile) {
    multiply_pairs<Bf16Format, kRows>(tile);
  }
};

}  // namespace
}  // namespace tokenmill
