// Weights in int8 and int4, multiplied with int8 inputs.
//
// Weights and inputs have a scale per group of 32 columns. Inside a group the sum is an exact
// integer; the groups are added in f32, in order.
//
// Without VNNI, x86 multiplies bytes in pairs, saturating at 16 bits, and widening every product
// halves its speed. So there each lane sums a whole group in two 16-bit halves, of 16 products
// each, and the scales are chosen so that neither can overflow:
//   - a pair of inputs sums to at most 128 in size, and 255 * 128 < 2^15;
//   - the 16 weights of a half, and its 16 inputs, have a length of at most 181, and so by
//     Cauchy-Schwarz their dot product is at most 181^2 < 2^15.
// The partial sums may wrap around, and do, because of kWeightBias. The whole sum does not.
#pragma once

#include "kernels/panel.h"

namespace tokenmill {
namespace {

inline constexpr int kGroup = 32;
inline constexpr int kBlockGroups = kBlock / kGroup;
inline constexpr int kGroupQuads = kGroup / 4;  // a lane takes four columns at a time
inline constexpr float kMaxCode = 127;
// Rounding 16 values can lengthen them by 2.
inline constexpr float kMaxHalfLength = 181 - 2;

// One vector of rows, by column.
using GroupColumns = F32[kGroup];
using GroupCodes = I32[kGroup];

constexpr int half_of(int column) { return column / 2 % 2; }

// Multiplies by the Hadamard matrix of order kCount, across vectors.
template <int kCount>
TOKENMILL_INLINE void hadamard(F32* values, int stride) {
  TOKENMILL_UNROLL
  for (int distance = 1; distance < kCount; distance *= 2) {
    TOKENMILL_UNROLL
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int low = pair / distance * 2 * distance + pair % distance;
      const F32 a = values[low * stride], b = values[(low + distance) * stride];
      values[low * stride] = a + b;
      values[(low + distance) * stride] = a - b;
    }
  }
}

template <int kDistance = 1>
TOKENMILL_INLINE F32 hadamard_of_lanes(F32 v) {
  if constexpr (kDistance < kLanes) {
    const F32 signs = from_lanes<F32>([](int lane) { return lane & kDistance ? -1.0f : 1.0f; });
    return hadamard_of_lanes<2 * kDistance>(multiply_add(v, signs, swap_lanes<kDistance>(v)));
  } else {
    return v;
  }
}

// The inverse of the rotation that weights get, so the products are unchanged.
TOKENMILL_INLINE void rotate_row(RowBlock& block) {
  TOKENMILL_UNROLL
  for (F32& v : block) v = hadamard_of_lanes(v * (1.0f / kBlock));
  hadamard<kBlockVectors>(block, 1);
}

TOKENMILL_INLINE F32 reciprocal_or_zero(F32 v) { return abs(v) > 0x1p-120f ? 1.0f / v : F32{}; }

// The weight that a stored byte of each lane stands for.
TOKENMILL_INLINE I32 signed_byte(U32 bytes, int index) {
  return bits_as<I32>((bytes ^ kWeightBias * 0x01010101u) << (24 - 8 * index)) >> 24;
}

// Each block is rotated first, which spreads an outlier over 64 columns.
struct Int8Codes {
  static constexpr bool kIsRotated = true;
  static constexpr Index kGroupBytes = kGroupQuads * kPanelVectors * kVectorBytes;

  static U16 quantize(const GroupColumns& weights, GroupCodes& codes) {
    F32 peak{}, squares[2] = {};
    TOKENMILL_UNROLL
    for (int c = 0; c < kGroup; ++c) {
      peak = max(abs(weights[c]), peak);
      squares[half_of(c)] = multiply_add(weights[c], weights[c], squares[half_of(c)]);
    }
    F32 least = peak / kMaxCode;
    if (kHalfWidthSums) least = max(sqrt(max(squares[0], squares[1])) / kMaxHalfLength, least);
    // Rounded up, or the codes would pass their limits.
    U16 scale = narrow_to_f16(least);
    scale -= __builtin_convertvector(widen_f16(scale) < least, U16);
    const F32 factor = reciprocal_or_zero(widen_f16(scale));
    for (int c = 0; c < kGroup; ++c) codes[c] = round_to_int(weights[c] * factor) + kWeightBias;
    return scale;
  }

  static constexpr Index offset(int quad, int v) {
    return (quad * kPanelVectors + v) * kVectorBytes;
  }

  static void write(std::byte* group, int v, const U32 (&quads)[kGroupQuads]) {
    for (int quad = 0; quad < kGroupQuads; ++quad) store(group + offset(quad, v), quads[quad]);
  }

  TOKENMILL_INLINE static U32 read(const std::byte* group, int quad, int v) {
    return load<U32>(group + offset(quad, v));
  }
};

// Sixteen levels, closer together near zero. They are a least-squares fit to groups of normal
// values whose largest is mapped near the first level; a negative scale mirrors them. None passes
// 45 in size, so 16 of them are never longer than 181.
inline constexpr int kLevels[16] = {-45, -36, -28, -22, -17, -12, -8, -4,
                                    0,   4,   8,   13,  17,  22,  28, 36};

struct Int4Codes {
  static constexpr bool kIsRotated = false;
  static constexpr Index kGroupBytes = Int8Codes::kGroupBytes / 2;

  struct Table {
    uint8_t bytes[16];
  };
  static constexpr Table kLevelBytes = [] {
    Table table{};
    for (int i = 0; i < 16; ++i) table.bytes[i] = uint8_t(kLevels[i] + kWeightBias);
    return table;
  }();

  // Counts the midpoints that lie below each value, for four columns at once, in half steps.
  TOKENMILL_INLINE static U32 nearest_indices(const F32* weights, F32 factor) {
    using Bytes = int8_t __attribute__((vector_size(kVectorBytes)));
    U32 doubled{};
    TOKENMILL_UNROLL
    for (int c = 0; c < 4; ++c) {
      const F32 value = min(max(weights[c] * factor, splat(-60.0f)), splat(60.0f));
      const F32 floored = multiply_add(value, splat(2.0f), splat(-0.5f)) + kRoundingShift;
      doubled |= (bits_as<U32>(floored) & 0xffu) << 8 * c;
    }
    Bytes indices{};
    TOKENMILL_UNROLL
    for (int i = 1; i < 16; ++i) {
      indices -= bits_as<Bytes>(doubled) >= int8_t(kLevels[i - 1] + kLevels[i]);
    }
    return bits_as<U32>(indices);
  }

  // Tries several scales. For each one's codes the best scale has a closed form, as has its error.
  static U16 quantize(const GroupColumns& weights, GroupCodes& codes) {
    F32 highest{}, lowest{};
    for (const F32& weight : weights) highest = max(weight, highest), lowest = min(weight, lowest);
    const F32 unit = reciprocal_or_zero(highest > -lowest ? highest : lowest) * float{kLevels[0]};
    F32 best_scale{}, best_gain{};
    for (const float stretch : {0.88f, 0.94f, 1.0f, 1.06f, 1.12f}) {
      F32 products{}, squares{};
      for (int quad = 0; quad < kGroupQuads; ++quad) {
        const F32* columns = weights + 4 * quad;
        const U32 bytes =
            look_up_bytes(kLevelBytes.bytes, nearest_indices(columns, unit * stretch));
        TOKENMILL_UNROLL
        for (int c = 0; c < 4; ++c) {
          const F32 level = to_float(signed_byte(bytes, c));
          products = multiply_add(level, columns[c], products);
          squares = multiply_add(level, level, squares);
        }
      }
      const F32 scale = products * reciprocal_or_zero(squares);
      best_scale = scale * products > best_gain ? scale : best_scale;
      best_gain = max(scale * products, best_gain);
    }
    const U16 scale = narrow_to_f16(best_scale);
    const F32 factor = reciprocal_or_zero(widen_f16(scale));
    for (int c = 0; c < kGroup; c += 4) {
      const U32 indices = nearest_indices(weights + c, factor);
      for (int i = 0; i < 4; ++i) codes[c + i] = bits_as<I32>(indices >> 8 * i);
    }
    return scale;
  }

  // A byte holds one column of an even quad in its low nibble, and of the next in its high one.
  static void write(std::byte* group, int v, const U32 (&quads)[kGroupQuads]) {
    for (int quad = 0; quad < kGroupQuads; quad += 2) {
      store(group + Int8Codes::offset(quad / 2, v), quads[quad] | quads[quad + 1] << 4);
    }
  }

  TOKENMILL_INLINE static U32 read(const std::byte* group, int quad, int v) {
    const U32 nibbles = Int8Codes::read(group, quad / 2, v) >> quad % 2 * 4;
    return look_up_bytes(kLevelBytes.bytes, nibbles & 0x0f0f0f0fu);
  }
};

struct InputGroup {
  int8_t codes[kGroup];
  float scale;
  int32_t start;  // cancels kWeightBias, in the form that dot_bytes accumulates
};

// A block is the f16 scales, [group][row], then the codes, [group][quad][row][4].
template <class Codes>
struct IntegerFormat {
  static constexpr Index kScaleBytes = kBlockGroups * kPanelWidth * sizeof(uint16_t);
  static constexpr Index kWeightBlockBytes = kScaleBytes + kBlockGroups * Codes::kGroupBytes;
  static constexpr Index kInputBlockBytes = kBlockGroups * sizeof(InputGroup);

  static constexpr Index scale_offset(int group, int v) {
    return (group * kPanelVectors + v) * Index{sizeof(U16)};
  }
  static constexpr Index codes_offset(int group) {
    return kScaleBytes + group * Codes::kGroupBytes;
  }

  static void pack_block(PanelBlock& block, std::byte* output) {
    for (int v = 0; v < kPanelVectors; ++v) {
      if constexpr (Codes::kIsRotated) {  // 64 = 8 x 8, and eight vectors fit in registers
        for (int i = 0; i < 8; ++i) hadamard<8>(&block[8 * i][v], kPanelVectors);
        for (int i = 0; i < 8; ++i) hadamard<8>(&block[i][v], 8 * kPanelVectors);
      }
      for (int group = 0; group < kBlockGroups; ++group) {
        GroupColumns weights;
        I32 is_finite = splat(-1);
        for (int c = 0; c < kGroup; ++c) {
          weights[c] = block[group * kGroup + c][v];
          is_finite &= abs(weights[c]) < kInfinity;
        }
        GroupCodes codes;
        // A damaged weight makes the scale NaN, so that it is not rounded into a plausible one.
        store(output + scale_offset(group, v),
              Codes::quantize(weights, codes) | __builtin_convertvector(~is_finite, U16));
        U32 quads[kGroupQuads] = {};
        TOKENMILL_UNROLL
        for (int c = 0; c < kGroup; ++c)
          quads[c / 4] |= (bits_as<U32>(codes[c]) & 0xffu) << c % 4 * 8;
        Codes::write(output + codes_offset(group), v, quads);
      }
    }
  }

  static void unpack_block(const std::byte* block, Index row, float* output) {
    const int v = int(row / kLanes), lane = int(row % kLanes);
    for (int c = 0; c < kBlock; ++c) {
      const int group = c / kGroup;
      const U32 bytes = Codes::read(block + codes_offset(group), c % kGroup / 4, v);
      const F32 scale = widen_f16(load<U16>(block + scale_offset(group, v)));
      output[c] = (to_float(signed_byte(bytes, c % 4)) * scale)[lane];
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
      quantize_input(values + group * (kGroup / kLanes),
                     output + group * Index{sizeof(InputGroup)});
    }
  }

  TOKENMILL_INLINE static void quantize_input(const F32* values, std::byte* output) {
    // Leaves each half's fold in that half's lanes.
    const auto fold_halves = [](auto v) { return fold_lanes<4>(v + swap_lanes<1>(v), add); };
    F32 peak{}, squares{};
    TOKENMILL_UNROLL
    for (int v = 0; v < kGroup / kLanes; ++v) {
      peak = max(abs(values[v]), peak);
      if (kHalfWidthSums) peak = max(abs(values[v] + swap_lanes<1>(values[v])), peak);
      squares = multiply_add(values[v], values[v], squares);
    }
    const F32 length = sqrt(fold_halves(squares));
    F32 least = peak * (1 / kMaxCode);
    if (kHalfWidthSums) least = max(length * (1 / kMaxHalfLength), least);
    const F32 scale = fold_lanes(least, max), factor = reciprocal_or_zero(scale);
    I32 sums{};
    TOKENMILL_UNROLL
    for (int v = 0; v < kGroup / kLanes; ++v) {
      const I32 codes = round_to_int(values[v] * factor);
      store_low_bytes(output + v * kLanes, codes);
      sums += bits_as<I32>(bits_as<U32>(codes) << 24) >> 24;
    }
    const U32 halves = bits_as<U32>(fold_halves(sums) * -kWeightBias);
    // The maximum skips a NaN, so the length carries one into the scale.
    store(output + offsetof(InputGroup, scale), scale[0] + 0 * (length[0] + length[2]));
    store(output + offsetof(InputGroup, start),
          kHalfWidthSums ? (halves[0] & 0xffffu) | halves[2] << 16 : halves[0] + halves[2]);
  }

  template <int kRows>
  TOKENMILL_INLINE static void add_group(const std::byte* block, int group, const std::byte* input,
                                         Prefetcher& prefetcher, TileSums& totals) {
    const auto field = [&](int row, size_t offset) {
      return input + row * kInputBlockBytes + offset;
    };
    I32 sums[kRows][kPanelVectors];
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const I32 start = splat(load<int32_t>(field(r, offsetof(InputGroup, start))));
      TOKENMILL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = kWeightBias ? start : I32{};
    }
    TOKENMILL_UNROLL
    for (int quad = 0; quad < kGroupQuads; ++quad) {
      if (quad % 4 == 0) prefetcher.advance(Codes::kGroupBytes / 2);
      U32 weights[kPanelVectors];
      TOKENMILL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        weights[v] = Codes::read(block + codes_offset(group), quad, v);
      }
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const I32 inputs = splat(load<int32_t>(field(r, size_t(4 * quad))));
        TOKENMILL_UNROLL
        for (int v = 0; v < kPanelVectors; ++v)
          sums[r][v] = pinned(dot_bytes(sums[r][v], weights[v], inputs));
      }
    }
    TOKENMILL_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const F32 weight_scale = widen_f16(load<U16>(block + scale_offset(group, v)));
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F32 scale = weight_scale * load<float>(field(r, offsetof(InputGroup, scale)));
        totals[r][v] = multiply_add(to_float(finish_dot(sums[r][v])), scale, totals[r][v]);
      }
    }
  }

  template <int kRows>
  static void multiply_tile(const Tile& tile, TileSums& totals) {
    std::memset(totals, 0, kRows * sizeof totals[0]);
    Prefetcher prefetcher = tile.prefetcher;
    const std::byte* input = tile.input;
    const std::byte* const end = tile.panel + tile.num_blocks * kWeightBlockBytes;
    for (const std::byte* block = tile.panel; block < end; block += kWeightBlockBytes) {
      prefetcher.advance(kScaleBytes);
      _Pragma("GCC unroll 1") for (int group = 0; group < kBlockGroups; ++group) {
        add_group<kRows>(block, group, input + group * Index{sizeof(InputGroup)}, prefetcher,
                         totals);
      }
      input += kRows * kInputBlockBytes;
    }
  }
};

}  // namespace
}  // namespace tokenmill
