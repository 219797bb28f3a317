// How keys and values are stored, and how queries and softmax weights are rounded to meet them.
//
// A word is what a lane multiplies at once: one float, or a pair of integers. A head's slot in a
// page holds:
//
//   key scales, value scales   [kPageTokens] floats each
//   keys                       [word of the head][token][kWordCodes]
//   values                     [word of tokens][column][kWordCodes]
//
// Integer sums are exact. The scales keep them inside 32 bits, and still leave a 16-bit cache finer
// than float16.
#pragma once

#include "kernels/rotation.h"

namespace tokenmill {
namespace {

inline constexpr float kMaxFloat = 0x1.fffffep127f;

// A NaN becomes a bound too.
TOKENMILL_INLINE F32 made_finite(F32 v) { return min(max(v, splat(-kMaxFloat)), splat(kMaxFloat)); }

struct FloatCache {
  using Code = float;     // as stored
  using Operand = float;  // of a query or a softmax weight
  using Words = F32;
  static constexpr bool kIsScaled = false, kIsRotated = false;
  static constexpr Index kWordCodes = 1;
  static constexpr float kMaxOperand = kMaxFloat, kMaxKey = kMaxFloat, kMaxValue = kMaxFloat;

  TOKENMILL_INLINE static Words read_keys(const Code* codes) { return load<F32>(codes); }
  // A stale entry has a weight of zero, and zero times NaN is NaN.
  TOKENMILL_INLINE static Words read_values(const Code* codes) {
    return made_finite(load<F32>(codes));
  }
  TOKENMILL_INLINE static Words read_word(const Operand* word) { return splat(*word); }
  TOKENMILL_INLINE static Words dot(Words sums, Words a, Words b) {
    return multiply_add(a, b, sums);
  }
  TOKENMILL_INLINE static F32 to_floats(Words sums) { return sums; }
  TOKENMILL_INLINE static void write(float* output, F32 values, F32) { store(output, values); }
};

template <class Integer>
struct IntegerCache {
  using Code = Integer;
  using Operand = int16_t;
  using Words = I32;
  static constexpr bool kIsScaled = true;
  // Keys have outlying columns, which would take most of eight bits.
  static constexpr bool kIsRotated = sizeof(Code) == 1;
  static constexpr Index kWordCodes = 2;

  // By Cauchy-Schwarz, a query and a key no longer than this have a product under 2^31. The margin
  // is for rounding.
  static constexpr float kMaxLength = 46000;
  static constexpr float kMaxOperand = 32700;
  static constexpr float kMaxKey = sizeof(Code) == 1 ? 127 : kMaxOperand;
  // In each of at most 16 lanes, a span's weights sum to kMaxOperand: 16 * 32700 * 4095 < 2^31.
  static constexpr float kMaxValue = sizeof(Code) == 1 ? 127 : 4095;

  TOKENMILL_INLINE static Words read_keys(const Code* codes) {
    return sizeof(Code) == 1 ? widen_bytes(codes) : load<I32>(codes);
  }
  TOKENMILL_INLINE static Words read_values(const Code* codes) { return read_keys(codes); }
  TOKENMILL_INLINE static Words read_word(const Operand* word) {
    return splat(load<int32_t>(word));
  }
  TOKENMILL_INLINE static Words dot(Words sums, Words a, Words b) { return dot_halves(sums, a, b); }
  TOKENMILL_INLINE static F32 to_floats(Words sums) { return to_float(sums); }

  // Rounds values * factor.
  template <class Output>
  TOKENMILL_INLINE static void write(Output* output, F32 values, F32 factor) {
    const I32 codes = bits_as<I32>(multiply_add(values, factor, splat(kRoundingShift)));
    if constexpr (sizeof(Output) == 1) {
      store_low_bytes(output, codes);
    } else {
      store(output, __builtin_convertvector(codes, U16));
    }
  }
};

// One block of a head, with zeros past its end.
TOKENMILL_INLINE void read_head_block(const float* values, Index count, RowBlock& block) {
  if (count >= kBlock) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) block[v] = load<F32>(values + v * kLanes);
  } else {
    std::memset(block, 0, sizeof block);
    std::memcpy(block, values, size_t(count) * sizeof(float));
  }
}

// Keeps lengths, and is its own inverse.
[[gnu::noinline]] void rotate_head_block(RowBlock& block) {
  rotate_row(block);
  for (F32& values : block) values *= 8;
}

// A query, key or value on its way to being codes.
template <class Cache>
struct Head {
  const float* values;
  Index size, width;

  // Calls function(column, vector) up to the width. Only whole blocks are rotated.
  template <class Function>
  TOKENMILL_INLINE void for_each_vector(Function function) const {
    for (Index first = 0; first < width; first += kBlock) {
      RowBlock block;
      read_head_block(values + first, size - first, block);
      if (Cache::kIsRotated && first + kBlock <= width) rotate_head_block(block);
      for (Index at = first; at < min(first + kBlock, width); at += kLanes) {
        function(at, block[(at - first) / kLanes]);
      }
    }
  }

  // Calls put(column, codes) for each vector of codes, and returns their scale. That is NaN if any
  // value is not finite.
  template <class Code, class Function>
  TOKENMILL_INLINE float encode(float max_code, Function put) const {
    F32 peaks{}, squares{};
    for_each_vector([&](Index, F32 v) {
      peaks = max(abs(v), peaks);
      squares = multiply_add(v, v, squares);
    });
    const float length = __builtin_sqrtf(sum_of_lanes(squares));
    float scale = 1;
    if constexpr (Cache::kIsScaled) {
      scale = max(max(max_of_lanes(peaks) / max_code, length / Cache::kMaxLength), 0x1p-60f);
    }
    const F32 factor = splat(1 / scale);
    for_each_vector([&](Index column, F32 v) {
      Code codes[kLanes];
      Cache::write(codes, v, factor);
      put(column, codes);
    });
    return scale + 0 * length;
  }
};

template <class Cache>
struct CacheSlot {
  using Code = typename Cache::Code;
  using Operand = typename Cache::Operand;
  static constexpr Index kWordCodes = Cache::kWordCodes;

  float* key_scales;

  CacheSlot(const HeadCache& cache, Index page)
      : key_scales(reinterpret_cast<float*>(cache.first_slot +
                                            cache.page_ids[page] * cache.page_stride_bytes)) {}

  float* value_scales() const { return key_scales + kPageTokens; }
  Code* keys() const { return reinterpret_cast<Code*>(key_scales + 2 * kPageTokens); }
  Code* values(const HeadCache& cache) const { return keys() + cache.key_width * kPageTokens; }

  static Index key_offset(Index token, Index column) {
    return (column / kWordCodes * kPageTokens + token) * kWordCodes + column % kWordCodes;
  }
  static Index value_offset(const HeadCache& cache, Index token, Index column) {
    return (token / kWordCodes * cache.value_width + column) * kWordCodes + token % kWordCodes;
  }

  // A value that is not finite spoils its key's scale, so the values' side needs no care for NaN.
  static void store_token(const HeadCache& cache, Index position, const float* key,
                          const float* value) {
    const CacheSlot slot(cache, position / kPageTokens);
    const Index token = position % kPageTokens;
    const float key_scale = Head<Cache>{key, cache.key_size, cache.key_width}.template encode<Code>(
        cache.values_are_keys ? Cache::kMaxValue : Cache::kMaxKey,
        [&](Index column, const Code* codes) {
          Code* first = slot.keys() + key_offset(token, column);
          TOKENMILL_UNROLL
          for (Index i = 0; i < kLanes; i += kWordCodes) {
            std::memcpy(first + i * kPageTokens, codes + i, kWordCodes * sizeof(Code));
          }
        });
    float value_scale = key_scale;
    if (!cache.values_are_keys) {
      value_scale = Head<Cache>{value, cache.value_size, cache.value_width}.template encode<Code>(
          Cache::kMaxValue, [&](Index column, const Code* codes) {
            Code* first = slot.values(cache) + value_offset(cache, token, column);
            TOKENMILL_UNROLL
            for (Index i = 0; i < kLanes; ++i) first[i * kWordCodes] = codes[i];
          });
    }
    slot.key_scales[token] = key_scale + 0 * value_scale;
    slot.value_scales()[token] = value_scale;
  }

  // Lays the start of each key out as a value.
  void copy_keys_as_values(const HeadCache& cache, Code* output) const {
    for (Index column = 0; column < cache.value_width; column += kWordCodes) {
      TOKENMILL_UNROLL
      for (Index token = 0; token < kPageTokens; token += kWordCodes) {
        const Code* from = keys() + key_offset(token, column);
        Code* to = output + value_offset(cache, token, column);
        if constexpr (kWordCodes == 1) {
          *to = *from;
        } else {
          typedef Code Square __attribute__((vector_size(4 * sizeof(Code))));
          const Square square = load<Square>(from);
          store(to, Square{square[0], square[2], square[1], square[3]});
        }
      }
    }
  }

  // The query's scale, padded to kStateHeader floats, then its codes.
  static void prepare_query(const HeadCache& cache, const float* query, float scale,
                            std::byte* output) {
    auto* operands = reinterpret_cast<Operand*>(output + kStateHeader * sizeof(float));
    const float own_scale =
        Head<Cache>{query, cache.key_size, cache.key_width}.template encode<Operand>(
            Cache::kMaxOperand, [&](Index column, const Operand* codes) {
              std::memcpy(operands + column, codes, kLanes * sizeof(Operand));
            });
    store(output, own_scale * scale * kLog2E);
  }

  static void finish(const HeadCache& cache, const float* state, float* output) {
    const float reciprocal = 1 / state[1];
    Head<Cache>{state + kStateHeader, cache.value_width, cache.value_width}.for_each_vector(
        [&](Index column, F32 sums) {
          const F32 values = sums * reciprocal;
          if (column + kLanes <= cache.value_size) return store(output + column, values);
          for (Index at = column; at < cache.value_size; ++at) output[at] = values[at - column];
        });
  }
};

}  // namespace
}  // namespace tokenmill
