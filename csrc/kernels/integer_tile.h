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

struct GroupPlace {
  const std::byte *codes, *scales, *input;
};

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

  template <int kRows, int kVectors, Index kRowBytes, Index kReadBytes>
  TOKENMILL_INLINE static void add_group(GroupPlace place, auto codes_at, auto scale_at,
                                         Prefetcher& prefetcher, auto& totals) {
    // A short tile waits for memory, and gets a fifth more of it by fetching only four lines at a
    // time. A tall one has no instructions to spare.
    constexpr bool kIsShort = kRows * kPanelVectors <= 12;
    constexpr Index kStepBytes = kIsShort ? 256 : 256 * kVectors;
    constexpr Index kQuadBytes = kVectors * kVectorBytes / (Codes::kBits == 8 ? 1 : 2);
    constexpr unsigned kStepQuads = min(kStepBytes / kQuadBytes, Index{kGroupQuads});
    constexpr unsigned kNumSteps = kGroupQuads / kStepQuads;
    const auto field = [&](int row, size_t offset) {
      return place.input + row * kRowBytes + offset;
    };
    I32 sums[kRows][kVectors];
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const I32 start = splat(load<int32_t>(field(r, offsetof(InputGroup, start))));
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Codes::kBias ? start : I32{};
    }
    const auto add_step = [&](unsigned step) __attribute__((always_inline)) {
      prefetcher.advance<kReadBytes / kNumSteps>();
      TOKENMILL_UNROLL
      for (unsigned i = 0; i < kStepQuads; ++i) {
        const size_t quad = size_t{step} * kStepQuads + i;
        U32 weights[kVectors];
        TOKENMILL_UNROLL
        for (int v = 0; v < kVectors; ++v) weights[v] = codes_at(place.codes, quad, v);
        TOKENMILL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const I32 inputs = splat(load<int32_t>(field(r, 4 * quad)));
          TOKENMILL_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[r][v] = pinned(accumulate(sums[r][v], weights[v], inputs));
          }
        }
      }
    };
    if constexpr (kVectorBytes == kCacheLineBytes && Codes::kBits % 4 == 0 && kIsShort) {
      // The processor's own prefetcher follows a load instruction that takes short strides.
      _Pragma("GCC unroll 1") for (unsigned step = 0; step < kNumSteps; ++step) add_step(step);
    } else {
      TOKENMILL_UNROLL
      for (unsigned step = 0; step < kNumSteps; ++step) add_step(step);
    }
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const F32 weight_scale = scale_at(place.scales, v);
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F32 scale = weight_scale * load<float>(field(r, offsetof(InputGroup, scale)));
        const F32 sum = to_float(kSumsInHalves ? finish_dot(sums[r][v]) : sums[r][v]);
        totals[r][v] = multiply_add(sum, scale, totals[r][v]);
      }
    }
  }

  // With short groups, a tall tile takes a wide panel in two halves. Then its totals fit in
  // registers beside its sums, and need not be stored after each group.
  static constexpr int vectors_at_once(int num_rows) {
    return kPanelVectors / (num_rows * kPanelVectors > 12 && kGroup < 64 ? 2 : 1);
  }

  // Adds groups [first, end), each of which takes kGroupBytes of weights. find(group, v) gives its
  // GroupPlace from vector v of the panel on. codes_at(codes, quad, v) and scale_at(scales, v) read
  // from there. The inputs of successive rows lie kRowBytes apart.
  template <int kRows, Index kRowBytes, Index kGroupBytes>
  TOKENMILL_INLINE static void add_groups(size_t first, size_t end, auto find, auto codes_at,
                                          auto scale_at, Stream& stream) {
    constexpr int kVectors = vectors_at_once(kRows);
    Prefetcher prefetcher = stream.prefetcher;
    const auto add_from = [&](Index first_vector, auto& totals) __attribute__((always_inline)) {
      _Pragma("GCC unroll 1") for (size_t group = first; group < end; ++group) {
        GroupPlace place = find(group, first_vector);
        // Or what is derived from these is hoisted, and then spilled.
        asm volatile("" : "+r"(place.codes), "+r"(place.scales), "+r"(place.input));
        if constexpr (kNumStreams > 1) asm volatile("" : "+m"(totals));
        add_group<kRows, kVectors, kRowBytes, kGroupBytes * kVectors / kPanelVectors>(
            place, codes_at, scale_at, prefetcher, totals);
      }
    };
    if constexpr (kNumStreams > 1) {  // AVX2 has no registers for the totals
      add_from(0, stream.sums);
    } else {
      _Pragma("GCC unroll 1") for (Index at = 0; at < kPanelVectors; at += kVectors) {
        F32 totals[kRows][kVectors];
        for_each_sum<kRows, kVectors>([&](int r, int v) { totals[r][v] = stream.sums[r][at + v]; });
        add_from(at, totals);
        for_each_sum<kRows, kVectors>([&](int r, int v) { stream.sums[r][at + v] = totals[r][v]; });
      }
    }
    stream.prefetcher = prefetcher;
  }

  // Calls function(first, end, stream) for each turn. Several streams take turns group by group. A
  // lone one goes on for a superblock, which stays in the first-level cache for its second half.
  template <int kRows>
  TOKENMILL_INLINE static void for_each_turn(Tile& tile, size_t num_groups, auto function) {
    // Tiles of few rows are seldom alone, and run faster if their turn is a constant.
    const bool is_short = (kNumStreams > 1 && kRows < 4) || tile.num_streams() > 1;
    for (size_t first = 0, end; first < num_groups; first = end) {
      end = is_short ? first + 1 : min(first + kSuperblock / kGroup, num_groups);
      tile.for_each_stream<kRows>(
          [&](Stream& stream) __attribute__((always_inline)) { function(first, end, stream); });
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

  static constexpr Index scale_offset(Index group, Index v) {
    return (group * kPanelVectors + v) * Index{sizeof(U16)};
  }
  TOKENMILL_INLINE static F32 scale(const std::byte* block, Index group, Index v) {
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

  static constexpr Index codes_offset(Index group, size_t quad, Index v) {
    const Index word = group * (kGroupQuads / kQuadsPerWord) + Index(quad / kQuadsPerWord);
    return Codes::kHeaderBytes + (word * kPanelVectors + v) * kVectorBytes;
  }

  static void write_codes(std::byte* block, int group, int v, const U32* quads) {
    for (int quad = 0; quad < kGroupQuads; quad += kQuadsPerWord) {
      store(block + codes_offset(group, quad, v),
            kQuadsPerWord == 1 ? quads[quad] : quads[quad] | quads[quad + 1] << 4);
    }
  }

  // `codes` is the start of a group's.
  TOKENMILL_INLINE static U32 read_codes(const std::byte* codes, size_t quad, int v) {
    const U32 word = load<U32>(codes + (codes_offset(0, quad, v) - Codes::kHeaderBytes));
    return Codes::decode(kQuadsPerWord == 1 ? word : word >> quad % 2 * 4 & 0x0f0f0f0fu);
  }

  static void unpack_block(const std::byte* block, Index row, float* output) {
    const int v = int(row / kLanes), lane = int(row % kLanes);
    for (int c = 0; c < kBlock; ++c) {
      const int group = c / kGroup;
      const U32 bytes = read_codes(block + codes_offset(group, 0, 0), c % kGroup / 4, v);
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
    const size_t num_groups = size_t(tile.num_blocks) * kBlockGroups;
    const std::byte* inputs = tile.input;
    const auto add_turn = [&](size_t first, size_t end,
                              Stream& stream) __attribute__((always_inline)) {
      Products::template add_groups<kRows, kInputBlockBytes, kWeightBlockBytes / kBlockGroups>(
          first, end,
          [&, panel = stream.panel](size_t number, Index v) __attribute__((always_inline)) {
            const auto block = Index(number / kBlockGroups), group = Index(number % kBlockGroups);
            const std::byte* own = panel + block * kWeightBlockBytes;
            return GroupPlace{
                own + codes_offset(group, 0, v), own + Codes::scale_offset(group, v),
                inputs + block * kRows * kInputBlockBytes + group * Index{sizeof(InputGroup)}};
          },
          [](const std::byte* codes, size_t quad, int v)
              __attribute__((always_inline)) { return read_codes(codes, quad, v); },
          [](const std::byte* scales, int v)
              __attribute__((always_inline)) { return Codes::scale(scales, 0, v); },
          stream);
    };
    Products::template for_each_turn<kRows>(tile, num_groups, add_turn);
  }
};

}  // namespace
}  // namespace tokenmill
