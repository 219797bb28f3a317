// Our own int8 and int4: how floats are rounded into codes while a model loads.
#pragma once

#include "kernels/integer_tile.h"

namespace tokenmill {
namespace {

// Rotated blocks need few scales. Where sums have 32 bits, one per block saves a sixth of the time.
struct Int8Codes : ScaledCodes<8, kHalfWidthSums ? 32 : 64> {
  static constexpr Guard kGuard = Guard::lengths;
  static constexpr bool kIsRotated = true;

  // Scales half a percent apart round the same weights quite differently. On AVX2, the best of
  // eight takes a tenth off SmolLM2-135M's error in logprobs.
  static U16 luckiest_scale(const F32 (&weights)[kGroup], U16 finest) {
    constexpr int kNumScales = 8, kStepUlps = 7;
    F32 best = widen_f16(finest), least_error = splat(kInfinity);
    for (int i = 0; i < kNumScales; ++i) {
      const F32 scale = widen_f16(finest + uint16_t(i * kStepUlps));
      const F32 factor = reciprocal_or_zero(scale);
      F32 squares[4] = {};
      for (int quad = 0; quad < kGroup; quad += 4) {
        TOKENMILL_UNROLL
        for (int c = 0; c < 4; ++c) {
          const F32 weight = weights[quad + c];
          const F32 code = multiply_add(weight, factor, splat(kRoundingShift)) - kRoundingShift;
          const F32 miss = multiply_add(code, -scale, weight);
          squares[c] = multiply_add(miss, miss, squares[c]);
        }
      }
      const F32 error = (squares[0] + squares[1]) + (squares[2] + squares[3]);
      best = error < least_error ? scale : best;
      least_error = error < least_error ? error : least_error;
    }
    return narrow_to_f16(best);
  }

  static U16 quantize(const F32 (&weights)[kGroup], I32 (&codes)[kGroup]) {
    F32 peak{}, squares[2] = {};
    TOKENMILL_UNROLL
    for (int c = 0; c < kGroup; ++c) {
      peak = max(abs(weights[c]), peak);
      squares[half_of(c)] = multiply_add(weights[c], weights[c], squares[half_of(c)]);
    }
    F32 least = peak / kMaxCode;
    if (kHalfWidthSums) least = max(sqrt(max(squares[0], squares[1])) / kMaxHalfLength, least);
    // Rounded up, or the codes would pass their limits.
    U16 finest = narrow_to_f16(least);
    finest -= __builtin_convertvector(widen_f16(finest) < least, U16);
    const U16 scale = luckiest_scale(weights, finest);
    const F32 factor = reciprocal_or_zero(widen_f16(scale));
    for (int c = 0; c < kGroup; ++c) codes[c] = round_to_int(weights[c] * factor) + kBias;
    return scale;
  }
};

// Sixteen levels, closer together near zero. They are a least-squares fit to groups of normal
// values whose largest is mapped near the first level; a negative scale mirrors them. None passes
// 45 in size, so 16 of them are never longer than 181.
inline constexpr int kLevels[16] = {-45, -36, -28, -22, -17, -12, -8, -4,
                                    0,   4,   8,   13,  17,  22,  28, 36};

struct Int4Codes : ScaledCodes<4, 32> {
  static constexpr Guard kGuard = Guard::lengths;

  struct Table {
    uint8_t bytes[16];
  };
  static constexpr Table kLevelBytes = [] {
    Table table{};
    for (int i = 0; i < 16; ++i) table.bytes[i] = uint8_t(kLevels[i] + kBias);
    return table;
  }();

  TOKENMILL_INLINE static U32 decode(U32 codes) { return look_up_bytes(kLevelBytes.bytes, codes); }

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
  static U16 quantize(const F32 (&weights)[kGroup], I32 (&codes)[kGroup]) {
    F32 highest{}, lowest{};
    for (const F32& weight : weights) highest = max(weight, highest), lowest = min(weight, lowest);
    const F32 unit = reciprocal_or_zero(highest > -lowest ? highest : lowest) * float{kLevels[0]};
    F32 best_scale{}, best_gain{};
    for (const float stretch : {0.88f, 0.94f, 1.0f, 1.06f, 1.12f}) {
      F32 products{}, squares{};
      for (int quad = 0; quad < kGroup / 4; ++quad) {
        const F32* columns = weights + 4 * quad;
        const U32 bytes = decode(nearest_indices(columns, unit * stretch));
        TOKENMILL_UNROLL
        for (int c = 0; c < 4; ++c) {
          const F32 level = to_float(weight_of<kBias>(bytes, c));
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
};

template <class Codes>
struct IntegerFormat : IntegerTile<Codes> {
  static void pack_block(PanelBlock& block, std::byte* output) {
    constexpr int kGroup = Codes::kGroup;
    for (int v = 0; v < kPanelVectors; ++v) {
      if (Codes::kIsRotated) rotate_weights(block, v);
      for (int group = 0; group < kBlock / kGroup; ++group) {
        F32 weights[kGroup];
        I32 is_finite = splat(-1);
        for (int c = 0; c < kGroup; ++c) {
          weights[c] = block[group * kGroup + c][v];
          is_finite &= abs(weights[c]) < kInfinity;
        }
        I32 codes[kGroup];
        // A damaged weight makes the scale NaN, so that it is not rounded into a plausible one.
        store(output + Codes::scale_offset(group, v),
              Codes::quantize(weights, codes) | __builtin_convertvector(~is_finite, U16));
        U32 quads[kGroup / 4] = {};
        TOKENMILL_UNROLL
        for (int c = 0; c < kGroup; ++c)
          quads[c / 4] |= (bits_as<U32>(codes[c]) & 0xffu) << c % 4 * 8;
        IntegerTile<Codes>::write_codes(output, group, v, quads);
      }
    }
  }
};

}  // namespace
}  // namespace tokenmill
