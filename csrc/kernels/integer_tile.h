// Products of integer weights with int8 inputs.
//
// Weights and inputs have a scale per group of columns. Inside a group the sum is an exact
// integer; the groups are added in f32, in order.
#pragma once

#include "kernels/rotation.h"

namespace tokenmill {
namespace {

inline constexpr int kBlockQuads = kBlock / 4;  // a lane takes four columns at a time
inline constexpr float kMaxCode = 127;

// Without VNNI, x86 multiplies bytes in pairs, saturating at 16 bits, and widening every product
// halves its speed. So there each lane sums a group of 32 in two 16-bit halves, of 16 products
// each. The partial sums may wrap around, and do, because of the weights' bias. This is what keeps
// the whole sum from doing so.
enum class Guard {
  // Sums have 32 bits, or no weight passes 15 in size: 16 * 15 * 127 < 2^15.
  none,
  // A pair of inputs sums to at most 128 in size, and 255 * 128 < 2^15. Each product is widened.
  pairs,
  // The same bound on pairs. And the 16 weights of a half, and its 16 inputs, have a length of at
  // most 181, so by Cauchy-Schwarz their dot product is at most 181^2 < 2^15.
  lengths,
};
// Rounding 16 values can lengthen them by 2.
inline constexpr float kMaxHalfLength = 181 - 2;

constexpr int half_of(int column) { return column / 2 % 2; }

TOKENMILL_INLINE F32 reciprocal_or_zero(F32 v) { return abs(v) > 0x1p-120f ? 1.0f / v : F32{}; }

// The weight that a stored byte of each lane stands for.
template <int kBias>
TOKENMILL_INLINE I32 weight_of(U32 bytes, int index) {
  return bits_as<I32>(((bytes >> 8 * index) - kBias) << 24) >> 24;
}

// The arithmetic on one group, whatever holds its codes and scales.
template <class Codes>
struct GroupProducts {
  static constexpr int kGroup = Codes::kGroup, kGroupQuads = kGroup / 4;
  static constexpr Guard kGuard = kHalfWidthSums ? Codes::kGuard : Guard::none;
  static constexpr bool kSumsInHalves = kHalfWidthSums && kGuard != Guard::pairs;
  static_assert(!kSumsInHalves || kGroup <= 32);

  struct InputGroup {
    int8_t codes[kGroup];
    float scale;
    int32_t start;  // cancels the weights' bias, in the form that the tile accumulates
  };

  // Returns the sum of the rounded inputs.
  TOKENMILL_INLINE static float quantize_input(const F32* values, std::byte* output) {
    // Leaves each half's fold in that half's lanes.
    const auto fold_halves = [](auto v) { return fold_lanes<4>(v + swap_lanes<1>(v), add); };
    F32 peak{}, squares{};
    TOKENMILL_UNROLL
    for (int v = 0; v < kGroup / kLanes; ++v) {
      peak = max(abs(values[v]), peak);
      if (kGuard != Guard::none) peak = max(abs(values[v] + swap_lanes<1>(values[v])), peak);
      squares = multiply_add(values[v], values[v], squares);
    }
    const F32 halves = fold_halves(squares);
    F32 least = peak * (1 / kMaxCode);
    if (kGuard == Guard::lengths) least = max(sqrt(halves) * (1 / kMaxHalfLength), least);
    const F32 scale = fold_lanes(least, max), factor = reciprocal_or_zero(scale);
    I32 sums{};
    TOKENMILL_UNROLL
    for (int v = 0; v < kGroup / kLanes; ++v) {
      const I32 codes = round_to_int(values[v] * factor);
      store_low_bytes(output + v * kLanes, codes);
      sums += bits_as<I32>(bits_as<U32>(codes) << 24) >> 24;
    }
    sums = fold_halves(sums);
    // The maximum skips a NaN, so the squares carry one into the scale.
    store(output + offsetof(InputGroup, scale), scale[0] + 0 * (halves[0] + halves[2]));
    const U32 starts = bits_as<U32>(sums * -Codes::kBias);
    store(output + offsetof(InputGroup, start),
          kSumsInHalves ? (starts[0] & 0xffffu) | starts[2] << 16 : starts[0] + starts[2]);
    return scale[0] * float(sums[0] + sums[2]);
  }

  TOKENMILL_INLINE static I32 accumulate(I32 sums, U32 weights, I32 inputs) {
    if (kGuard == Guard::pairs) return sums + finish_dot(dot_bytes(I32{}, weights, inputs));
    return dot_bytes(sums, weights, inputs);
  }

  // codes_of(quad, v) and scale_of(v) read the weights, which take kGroupBytes. The inputs of
  // successive rows lie kRowBytes apart.
  template <int kRows, Index kRowBytes, Index kGroupBytes, class CodesOf, class ScaleOf>
  TOKENMILL_INLINE static void add_group(CodesOf codes_of, ScaleOf scale_of, const std::byte* input,
                                         Prefetcher& prefetcher, TileSums& totals) {
    constexpr int kQuadsPerPrefetch = Codes::kBits == 8 ? 4 : kGroupQuads;
    const auto field = [&](int row, size_t offset) { return input + row * kRowBytes + offset; };
    I32 sums[kRows][kPanelVectors];
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const I32 start = splat(load<int32_t>(field(r, offsetof(InputGroup, start))));
      TOKENMILL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = Codes::kBias ? start : I32{};
    }
    TOKENMILL_UNROLL
    for (int quad = 0; quad < kGroupQuads; ++quad) {
      if (quad % kQuadsPerPrefetch == 0) {
        prefetcher.advance<kGroupBytes * kQuadsPerPrefetch / kGroupQuads>();
      }
      U32 weights[kPanelVectors];
      TOKENMILL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) weights[v] = codes_of(quad, v);
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const I32 inputs = splat(load<int32_t>(field(r, size_t(4 * quad))));
        TOKENMILL_UNROLL
        for (int v = 0; v < kPanelVectors; ++v)
          sums[r][v] = pinned(accumulate(sums[r][v], weights[v], inputs));
      }
    }
    TOKENMILL_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const F32 weight_scale = scale_of(v);
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F32 scale = weight_scale * load<float>(field(r, offsetof(InputGroup, scale)));
        const F32 sum = to_float(kSumsInHalves ? finish_dot(sums[r][v]) : sums[r][v]);
        totals[r][v] = multiply_add(sum, scale, totals[r][v]);
      }
    }
  }
};

// What our own codes share. A block is a header, then the codes as [quad][row][4]. With four bits,
// a byte holds a column of an even quad in its low nibble, and of the next quad in its high one.
template <int kCodeBits, int kGroupColumns>
struct ScaledCodes {
  static constexpr int kBits = kCodeBits;
  static constexpr int kGroup = kGroupColumns;
  static constexpr int kBias = kWeightBias;  // what decode() gives, less the weight
  static constexpr bool kIsRotated = false;
  // The header is f16 scales, [group][row].
  static constexpr Index kHeaderBytes = kBlock / kGroup * kPanelVectors * Index{sizeof(U16)};

  static constexpr Index scale_offset(int group, int v) {
    return (group * kPanelVectors + v) * Index{sizeof(U16)};
  }
  TOKENMILL_INLINE static F32 scale(const std::byte* block, int group, int v) {
    return widen_f16(load<U16>(block + scale_offset(group, v)));
  }
  TOKENMILL_INLINE static U32 decode(U32 codes) { return codes; }
};

// All of a weight format but its packing.
template <class Codes>
struct IntegerTile {
  using Products = GroupProducts<Codes>;
  using InputGroup = typename Products::InputGroup;
  static constexpr int kGroup = Codes::kGroup, kGroupQuads = kGroup / 4;
  static constexpr int kBlockGroups = kBlock / kGroup;
  static constexpr int kQuadsPerWord = 8 / Codes::kBits;
  static constexpr Index kWeightBlockBytes =
      Codes::kHeaderBytes + kBlockQuads / kQuadsPerWord * kPanelVectors * kVectorBytes;
  static constexpr Index kInputBlockBytes = kBlockGroups * sizeof(InputGroup);

  static constexpr Index codes_offset(int group, int quad, int v) {
    const int word = group * (kGroupQuads / kQuadsPerWord) + quad / kQuadsPerWord;
    return Codes::kHeaderBytes + (word * kPanelVectors + v) * kVectorBytes;
  }

  static void write_codes(std::byte* block, int group, int v, const U32* quads) {
    for (int quad = 0; quad < kGroupQuads; quad += kQuadsPerWord) {
      store(block + codes_offset(group, quad, v),
            kQuadsPerWord == 1 ? quads[quad] : quads[quad] | quads[quad + 1] << 4);
    }
  }

  TOKENMILL_INLINE static U32 read_codes(const std::byte* block, int group, int quad, int v) {
    const U32 word = load<U32>(block + codes_offset(group, quad, v));
    return Codes::decode(kQuadsPerWord == 1 ? word : word >> quad % 2 * 4 & 0x0f0f0f0fu);
  }

  static void unpack_block(const std::byte* block, Index row, float* output) {
    const int v = int(row / kLanes), lane = int(row % kLanes);
    for (int c = 0; c < kBlock; ++c) {
      const int group = c / kGroup;
      const U32 bytes = read_codes(block, group, c % kGroup / 4, v);
      const F32 weights =
          to_float(weight_of<Codes::kBias>(bytes, c % 4)) * Codes::scale(block, group, v);
      output[c] = weights[lane];
    }
    if constexpr (Codes::kIsRotated) {
      RowBlock values;
      std::memcpy(values, output, sizeof values);
      rotate_row(values);
      std::memcpy(output, values, sizeof values);
    }
  }

  TOKENMILL_INLINE static void prepare_block(RowBlock& values, std::byte* output) {
    if constexpr (Codes::kIsRotated) rotate_row(values);
    TOKENMILL_UNROLL
    for (int group = 0; group < kBlockGroups; ++group) {
      Products::quantize_input(values + group * (kGroup / kLanes),
                               output + group * Index{sizeof(InputGroup)});
    }
  }

  template <int kRows>
  static void multiply_tile(Tile& tile) {
    const std::byte* input = tile.input;
    const Index end = tile.num_blocks * kWeightBlockBytes;
    for (Index block = 0; block < end; block += kWeightBlockBytes) {
      _Pragma("GCC unroll 1") for (int group = 0; group < kBlockGroups; ++group) {
        tile.for_each_stream<kRows>([&](Stream& stream) __attribute__((always_inline)) {
          const std::byte* inputs = input + group * Index{sizeof(InputGroup)};
          asm volatile("" : "+r"(inputs));  // or their broadcasts are hoisted, and then spilled
          const std::byte* own = stream.panel + block;
          Products::template add_group<kRows, kInputBlockBytes, kWeightBlockBytes / kBlockGroups>(
              [&](int quad, int v)
                  __attribute__((always_inline)) { return read_codes(own, group, quad, v); },
              [&](int v) __attribute__((always_inline)) { return Codes::scale(own, group, v); },
              inputs, stream.prefetcher, stream.sums);
        });
      }
      input += kRows * kInputBlockBytes;
    }
  }
};

}  // namespace
}  // namespace tokenmill
