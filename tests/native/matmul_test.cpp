#include <algorithm>
#include <numeric>

#include "check.h"
#include "kernels/dispatch.h"

namespace tokenmill {
namespace {

struct Case {
  Format format;
  double max_error;  // root mean square, as a share of the result's
};
constexpr Case kCases[] = {{Format::f32, 1e-6},
                           {Format::f16, 1e-6},
                           {Format::bf16, 1e-6},
                           {Format::int8, 0.016},
                           {Format::int4, 0.13}};

double slow_activation(Activation activation, double x) {
  switch (activation) {
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case Activation::relu:
      return std::max(x, 0.0);
    case Activation::gelu:
      return x / 2 * (1 + std::erf(x / std::sqrt(2)));
    case Activation::tanh:
      return std::tanh(x);
    case Activation::relu2:
      return x > 0 ? x * x : 0;
    case Activation::sigmoid:
      return 1 / (1 + std::exp(-x));
    case Activation::quick_gelu:
      return x / (1 + std::exp(-1.702 * x));
    case Activation::clamped_swiglu:
      return slow_activation(Activation::quick_gelu, std::min(x, 7.0));
    case Activation::none:
      break;
  }
  return x;
}

double slow_dot(const float* a, const float* b, Index count) {
  return std::inner_product(a, a + count, b, 0.0, std::plus{}, std::multiplies<double>{});
}

void check_product(Machine& machine, const Case& c, Activation activation, bool is_gated) {
  constexpr Index kRows = 203, kInputs = 150, kOutputs = 70;
  const Index num_stacked = is_gated ? 2 * kOutputs : kOutputs;
  const std::string name = "format " + std::to_string(int(c.format));
  const Floats weights = random_floats(num_stacked * kInputs, 1),
               bias = random_floats(num_stacked, 2);
  PaddedRows input(random_floats(kRows * kInputs, 3), kInputs);
  PaddedRows residual(random_floats(kRows * kOutputs, 4), kOutputs);
  PaddedRows output(Floats(kRows * kOutputs), kOutputs);
  const SourceTensor tensor = as_tensor(weights, kInputs);
  Arena arena;
  MatmulScratch scratch;
  const Matrix matrix(machine, arena, {{&tensor, 1}, bias, {}, is_gated}, c.format);
  matrix.multiply(machine, scratch, input.all(), activation, residual.data.data(), output.all());

  double errors = 0, squares = 0;
  for (Index row = 0; row < kRows; ++row) {
    const auto biased = [&](Index n) {
      return slow_dot(input.all()[row], &weights[size_t(n * kInputs)], kInputs) + bias[size_t(n)];
    };
    for (Index n = 0; n < kOutputs; ++n) {
      double gated = is_gated ? biased(kOutputs + n) : 1;
      if (activation == Activation::clamped_swiglu) gated = std::clamp(gated, -7.0, 7.0) + 1;
      const double expected =
          slow_activation(activation, biased(n)) * gated + residual.all()[row][n];
      errors += std::pow(output.all()[row][n] - expected, 2);
      squares += expected * expected;
    }
    check(output.all()[row][kOutputs] == 0, name + ": the padding is not zero");
  }
  check(std::sqrt(errors / squares) < c.max_error, name + ": the product is off");

  for (Index count = 1; count <= kTileRows + 1; ++count) {
    PaddedRows part = output;
    std::fill(part.all()[5], part.all()[5 + count], NAN);
    matrix.multiply(machine, scratch, input.rows(5, count), activation, residual.all()[5],
                    part.rows(5, count));
    check(part.data == output.data, name + ": a row depends on its batch");
  }
}

}  // namespace

void test_products_match_the_slow_twin(const std::string& kernel_set) {
  Machine machine{find_kernel_set(kernel_set), ThreadPool(3)};
  for (const Case& c : kCases) {
    check_product(machine, c, Activation::none, false);
    check_product(machine, c, Activation::silu, true);
  }
  using enum Activation;
  for (const Activation activation : {gelu_tanh, relu, gelu, tanh, relu2, sigmoid, quick_gelu}) {
    check_product(machine, kCases[0], activation, false);
  }
  check_product(machine, kCases[0], clamped_swiglu, true);
}

// A sum is largest when an input is parallel to the weights. Each row here is multiplied with
// itself and its negative: flat, single columns, pairs, and whatever rotates into those.
void test_integer_sums_do_not_overflow(const std::string& kernel_set) {
  const KernelSet& kernels = find_kernel_set(kernel_set);
  std::vector<Floats> patterns;
  for (const unsigned count : {1u, 2u, 3u, 4u, 8u, 32u, 64u}) {
    Floats plain(kBlock), rotated(kBlock);
    for (unsigned i = 0; i < count; ++i) {
      plain[i] = 1;
      for (unsigned j = 0; j < kBlock; ++j) rotated[j] += std::popcount(i & j) % 2 ? -1.0f : 1.0f;
    }
    patterns.insert(patterns.end(), {plain, rotated, random_floats(kBlock, count)});
  }
  for (const Format format : {Format::int8, Format::int4}) {
    const MatmulKernels& matmul = kernels.matmul[int(format)];
    std::vector<std::byte> panel(size_t(matmul.weight_block_bytes));
    std::vector<std::byte> input(size_t(matmul.input_block_bytes));
    for (const Floats& pattern : patterns) {
      const std::vector rows(size_t(kernels.panel_width), as_tensor(pattern, kBlock).data);
      matmul.pack_panel({Format::f32, rows.data(), 4, kBlock}, nullptr, panel.data());
      Floats stored(kBlock), output(kBlock);
      matmul.unpack_row(nullptr, panel.data(), kernels.panel_width - 1, 1, stored.data());
      for (const float sign : {1.0f, -1.0f}) {
        const Index tile_starts[] = {0, 1};
        matmul.prepare_row(pattern.data(), Floats(kBlock, sign).data(), 1, input.data(), 0);
        matmul.multiply({panel.data(), input.data(), 1, matmul.weight_block_bytes, nullptr,
                         tile_starts, 1, 0, 1, 0, nullptr, Activation::none, false, nullptr,
                         output.data(), kBlock, nullptr});
        const double expected = sign * slow_dot(pattern.data(), stored.data(), kBlock);
        const double exact = sign * slow_dot(pattern.data(), pattern.data(), kBlock);
        check(std::abs(output[0] / expected - 1) < 0.015 && std::abs(expected / exact - 1) < 0.05,
              "an integer sum overflows");
      }
    }
  }
}

void test_16_bit_sources_are_read_exactly(const std::string& kernel_set) {
  Machine machine{find_kernel_set(kernel_set), ThreadPool(1)};
  std::vector<uint16_t> bits;  // every finite f16; as bf16 they are finite too
  for (unsigned value = 0; value < 0x10000; ++value) {
    if ((value & 0x7c00) != 0x7c00) bits.push_back(uint16_t(value));
  }
  const auto slow_f16 = [](int value) {
    const int exponent = value >> 10 & 31, fraction = value & 1023;
    return std::ldexp(float(fraction + (exponent ? 1024 : 0)), std::max(exponent, 1) - 25) *
           (value >> 15 ? -1.0f : 1.0f);
  };
  constexpr Index kColumns = 124, kRows = 512;
  const auto* data = reinterpret_cast<const std::byte*>(bits.data());
  for (const Format format : {Format::f16, Format::bf16}) {
    for (const auto& [row_stride, column_stride] :
         {std::pair<Index, Index>{kColumns, 1}, {1, kRows}}) {
      const SourceTensor tensor{format, data, kRows, kColumns, 2 * row_stride, 2 * column_stride};
      Arena arena;
      const Matrix matrix(machine, arena, {{&tensor, 1}, {}, {}, false}, format);
      Floats values(2 * kBlock);
      for (Index row = 0; row < kRows; ++row) {
        matrix.read_row(row, values.data());
        for (Index c = 0; c < kColumns; ++c) {
          const uint32_t value = bits[size_t(row * row_stride + c * column_stride)];
          const float expected =
              format == Format::f16 ? slow_f16(int(value)) : std::bit_cast<float>(value << 16);
          check(values[size_t(c)] == expected, "a 16-bit weight changed");
        }
      }
    }
  }
}

}  // namespace tokenmill
