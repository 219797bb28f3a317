// A made-up block type for each kind of code. The real ones are checked from Python.
#include <algorithm>
#include <deque>
#include <numeric>

#include "check.h"
#include "kernels/dispatch.h"

namespace tokenmill {
namespace {

struct Recipe {
  int code_bits;
  int span;
  Number unit, multiple;
  bool has_minimums = false;
  Floats levels{};  // evenly spaced, if none
};

float slow_number(Number number, uint32_t bits) {
  const auto small_float = [bits](int exponent_bits, int mantissa_bits) {
    const int exponent = int(bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
    const uint32_t mantissa = (bits & ((1u << mantissa_bits) - 1)) | (exponent > 0)
                                                                         << mantissa_bits;
    const int power = std::max(exponent, 1) - (1 << (exponent_bits - 1)) + 1 - mantissa_bits;
    return std::ldexp(float(mantissa), power) * (bits >> (exponent_bits + mantissa_bits) ? -1 : 1);
  };
  if (number == Number::integer) return float(bits);
  if (number == Number::e8m0) return std::ldexp(1.0f, int(bits) - 127);
  if (number == Number::e4m3) return small_float(4, 3);
  if (number == Number::f16) return small_float(5, 10);
  return small_float(8, number == Number::bf16 ? 7 : 23);
}

// Its bits are shuffled all over the block, which is 128 columns.
BlockType make_type(const Recipe& recipe, std::mt19937& generator) {
  constexpr int kColumns = 128, kBytes = 171;
  std::vector<int> free_bits(8 * kBytes);
  std::iota(free_bits.begin(), free_bits.end(), 0);
  std::ranges::shuffle(free_bits, generator);
  const auto make_field = [&](Number number, int span, int integer_bits, float bias) {
    constexpr int kBitsByNumber[] = {0, 0, 32, 16, 16, 8, 8};
    const int num_bits = number == Number::integer ? integer_bits : kBitsByNumber[int(number)];
    BlockField field{number, {}, uint32_t(generator() % 16), number == Number::integer ? bias : 0};
    for (int item = 0; num_bits && item < kColumns / span; ++item) {
      field.positions.emplace_back(free_bits.end() - num_bits, free_bits.end());
      free_bits.resize(free_bits.size() - size_t(num_bits));
    }
    return field;
  };
  const bool is_e4m3 = recipe.levels.size() == 256;
  const int unit_span = recipe.multiple == Number::none ? recipe.span : kColumns;
  BlockType type{kColumns,
                 kBytes,
                 make_field(is_e4m3 ? Number::e4m3 : Number::integer, 1, recipe.code_bits, 0),
                 recipe.levels,
                 make_field(recipe.unit, unit_span, 0, 0),
                 make_field(recipe.multiple, recipe.span, 6, 32),
                 {},
                 {}};
  type.scale_unit.flip = 0;  // padding relies on it
  if (recipe.has_minimums) {
    type.minimum_unit = type.scale_unit;
    type.minimum_multiple = make_field(Number::integer, recipe.span, 6, 0);
  }
  for (int code = 0; recipe.levels.empty() && code < 1 << recipe.code_bits; ++code) {
    type.levels.push_back(float(code - (recipe.has_minimums ? 0 : 1 << (recipe.code_bits - 1))));
  }
  return type;
}

// Random codes; but the first rows are all one extreme code, which gives the largest sums.
struct Stored {
  Stored(const Recipe& recipe, Index num_rows, Index num_columns)
      : type(make_type(recipe, generator)) {
    const Index row_blocks = divide_up(num_columns, type.num_columns);
    bytes.resize(size_t(num_rows * row_blocks * type.num_bytes));
    const auto [lowest, highest] = std::ranges::minmax_element(type.levels);
    for (Index block = 0; block < num_rows * row_blocks; ++block) {
      uint8_t* own = &bytes[size_t(block * type.num_bytes)];
      const Floats units = fill(own, type.scale_unit), multiples = fill(own, type.scale_multiple),
                   minimums = fill(own, type.minimum_multiple);
      const Index row = block / row_blocks, first = block % row_blocks * type.num_columns;
      for (size_t c = 0; c < units.size() && first + Index(c) < num_columns; ++c) {
        const auto extreme = size_t((row ? highest : lowest) - type.levels.begin());
        const size_t code = row < 2 ? extreme : generator() % type.levels.size();
        write(own, type.codes, c, uint32_t(code));
        values.push_back(units[c] * multiples[c] * type.levels[code] -
                         (recipe.has_minimums ? units[c] * minimums[c] : 0));
      }
    }
    tensor = {Format::f32,
              reinterpret_cast<const std::byte*>(bytes.data()),
              num_rows,
              num_columns,
              row_blocks * type.num_bytes,
              1,
              &type};
  }

  static void write(uint8_t* block, const BlockField& field, size_t item, uint32_t bits) {
    bits ^= field.flip;
    for (const int position : field.positions[item]) {
      block[position / 8] |= uint8_t((bits & 1) << position % 8);
      bits >>= 1;
    }
  }

  // With random numbers of a usual size. Returns each column's, or ones if there is no such field.
  Floats fill(uint8_t* block, const BlockField& field) {
    constexpr uint32_t kLeast[] = {0, 0, 0x3c000000, 0, 0x3c00, 0, 115};
    constexpr uint32_t kRange[] = {0, 64, 1 << 24, 0x2400, 0x100, 127, 8};
    Floats columns;
    for (size_t item = 0; item < field.positions.size(); ++item) {
      const auto bits =
          uint32_t(kLeast[int(field.number)] + generator() % kRange[int(field.number)]);
      write(block, field, item, bits);
      columns.insert(columns.end(), size_t(type.num_columns) / field.positions.size(),
                     slow_number(field.number, bits) - field.bias);
    }
    columns.resize(size_t(type.num_columns), 1);
    return columns;
  }

  std::mt19937 generator{7};
  BlockType type;
  std::vector<uint8_t> bytes;
  Floats values;
  SourceTensor tensor;
};

void check_stack(Machine& machine, const std::vector<SourceTensor>& parts, const Floats& weights,
                 bool is_gated = false) {
  const Index width = parts[0].num_columns, num_rows = std::ssize(weights) / width;
  const Index num_outputs = num_rows >> is_gated;
  const Floats bias = random_floats(num_rows, 1);
  Arena arena;
  const Matrix matrix(machine, arena, {parts, bias, {}, is_gated}, Format::f32);
  Floats row(size_t(round_up(width, kBlock)));
  for (Index n = 0; !is_gated && n < num_outputs; ++n) {
    matrix.read_row(n, row.data());
    check(std::equal(row.begin(), row.begin() + width, weights.begin() + n * width),
          "a weight changed");
  }

  // Inputs that int8 holds exactly, so that only an error of the kernel's own would show.
  constexpr Index kRows = 8;
  Floats inputs = random_floats(kRows * width, 2);
  const std::span order = parts[0].column_order;
  const Floats noise = inputs;
  for (Index at = 0; at < kRows * width; ++at) {
    const float small = at < width ? 63 : std::round(noise[size_t(at)] * 10);
    const Index place = order.empty() ? at : at - at % width + order[size_t(at % width)];
    inputs[size_t(place)] = at % 16 == 0 ? 127 : at % 16 == 1 ? 0 : small;
  }
  PaddedRows input(inputs, width), output(Floats(size_t(kRows * num_outputs)), num_outputs);
  PaddedRows residual =
      is_gated ? output : PaddedRows(random_floats(kRows * num_outputs, 3), num_outputs);
  MatmulScratch scratch;
  const auto rows_from = [&](Index first, Index count) {
    return Product{&matrix, input.rows(first, count), is_gated ? nullptr : residual.all()[first],
                   output.rows(first, count)};
  };
  const Product products[] = {rows_from(0, 1), rows_from(1, 7)};
  Matrix::multiply_all(machine, scratch, products, is_gated ? Activation::relu : Activation::none);
  const auto slow_sum = [&](Index r, Index n) {  // and the size of its terms
    double sum = bias[size_t(n)], size = 1;
    for (Index c = 0; c < width; ++c) {
      const double term = double{input.all()[r][c]} * weights[size_t(n * width + c)];
      sum += term, size += std::abs(term);
    }
    return std::pair(sum, size);
  };
  for (Index r = 0; r < kRows; ++r) {
    for (Index n = 0; n < num_outputs; ++n) {
      auto [expected, size] = slow_sum(r, n);
      if (is_gated) {
        const auto [value, value_size] = slow_sum(r, num_outputs + n);
        expected = std::max(expected, 0.0) * value, size *= value_size;
      }
      check(std::abs(output.all()[r][n] - residual.all()[r][n] - expected) < 1e-5 * size,
            "a product is off");
    }
  }
}

std::vector<Recipe> list_recipes() {
  const Floats halves = {0, 0.5, 1, 1.5, 2, 3, 4, 7.5, -0.0, -0.5, -1, -1.5, -2, -3, -4, -7.5};
  const Floats large = {-127, -100, -80, -60, -40, -30, -20, -9, 1, 9, 20, 30, 50, 70, 90, 127};
  Floats e4m3;
  for (uint32_t code = 0; code < 256; ++code) e4m3.push_back(slow_number(Number::e4m3, code));
  return {{4, 32, Number::f16, Number::none},
          {4, 32, Number::f16, Number::integer, true},
          {5, 32, Number::f16, Number::integer, true},
          {5, 64, Number::bf16, Number::none},
          {6, 16, Number::f16, Number::integer},
          {8, 128, Number::f32, Number::none},
          {8, 32, Number::bf16, Number::none, true},
          {2, 16, Number::f16, Number::integer, true},
          {4, 32, Number::e8m0, Number::none, false, halves},
          {4, 16, Number::f32, Number::e4m3, false, halves},
          {4, 32, Number::f16, Number::integer, false, large},
          {8, 128, Number::f32, Number::none, false, e4m3}};
}

}  // namespace

void test_stored_types_keep_their_values(const std::string& kernel_set) {
  constexpr Index kWidth = 352;  // a superblock, a block and a half of one
  Machine machine{find_kernel_set(kernel_set), ThreadPool(2)};
  std::deque<Stored> stored;
  for (const Recipe& recipe : list_recipes()) {
    const Stored& alone = stored.emplace_back(recipe, 70, kWidth);
    check_stack(machine, {alone.tensor}, alone.values);
  }

  Floats weights = stored[1].values;
  weights.insert(weights.end(), stored[4].values.begin(), stored[4].values.end());
  check_stack(machine, {stored[1].tensor, stored[4].tensor}, weights, true);

  const Floats floats = random_floats(5 * kWidth, 4);
  weights.erase(weights.begin() + kBlock * kWidth, weights.begin() + 70 * kWidth);
  weights.resize(2 * kBlock * kWidth);
  weights.insert(weights.end(), floats.begin(), floats.end());
  stored[1].tensor.num_rows = stored[4].tensor.num_rows = kBlock;
  check_stack(machine, {stored[1].tensor, stored[4].tensor, as_tensor(floats, kWidth)}, weights);

  std::vector<int32_t> order(kWidth);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, stored[0].generator);
  stored[0].tensor.column_order = order;
  weights = stored[0].values;
  for (size_t at = 0; at < weights.size(); ++at) {
    weights[at - at % kWidth + size_t(order[at % kWidth])] = stored[0].values[at];
  }
  check_stack(machine, {stored[0].tensor}, weights);
}

}  // namespace tokenmill
