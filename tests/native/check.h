// The little that the native tests need. They run where Python cannot: on emulated processors.
#pragma once

#include <bit>
#include <cmath>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/matrix.h"

namespace tokenmill {

using Floats = std::vector<float>;

inline void check(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what);
}

// With eight significant bits and no tiny values, so that every float format holds them exactly.
inline Floats random_floats(Index count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Floats values;
  while (std::ssize(values) < count) {
    const float value =
        std::bit_cast<float>(std::bit_cast<uint32_t>(normal(generator)) >> 16 << 16);
    if (std::abs(value) > 1e-3f) values.push_back(value);
  }
  return values;
}

inline SourceTensor as_tensor(const Floats& values, Index num_columns) {
  return {Format::f32,
          reinterpret_cast<const std::byte*>(values.data()),
          std::ssize(values) / num_columns,
          num_columns,
          num_columns * 4,
          4};
}

// Rows of `width` values, padded as the kernels expect.
struct PaddedRows {
  PaddedRows(const Floats& values, Index width) : stride(round_up(width, kBlock)) {
    for (auto row = values.begin(); row != values.end(); row += width) {
      data.insert(data.end(), row, row + width);
      data.resize(data.size() + size_t(stride - width));
    }
  }
  Rows rows(Index first, Index count) { return {data.data() + first * stride, count, stride}; }
  Rows all() { return rows(0, std::ssize(data) / stride); }

  Index stride;
  Floats data;
};

void test_products_match_the_slow_twin(const std::string& kernel_set);
void test_integer_sums_do_not_overflow(const std::string& kernel_set);
void test_16_bit_sources_are_read_exactly(const std::string& kernel_set);
void test_stored_types_keep_their_values(const std::string& kernel_set);
void test_attention_matches_the_slow_twin(const std::string& kernel_set);
void test_attention_sums_do_not_overflow(const std::string& kernel_set);
void test_scans_match_the_slow_twin(const std::string& kernel_set);
void test_row_kernels_match_their_slow_twins(const std::string& kernel_set);
void test_rows_get_the_experts_they_choose(const std::string& kernel_set);
void test_a_whole_step_is_the_same_however_it_is_split(const std::string& kernel_set);

}  // namespace tokenmill
