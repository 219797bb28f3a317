#include <algorithm>

#include "check.h"
#include "kernels/dispatch.h"

namespace tokenmill {
namespace {

using Bytes = std::vector<uint8_t>;

struct Layout {
  Format format;
  Index item_columns, item_bytes;
};
constexpr Layout kLayouts[] = {
    {Format::q8_0, 32, 34}, {Format::q4_0, 32, 18}, {Format::q4_k, 256, 144}};

// Of a normal f16.
float slow_unit(const uint8_t* bytes) {
  const int bits = bytes[0] | bytes[1] << 8;
  return std::ldexp(float(1024 + (bits & 1023)), (bits >> 10 & 31) - 25) *
         (bits >> 15 ? -1.0f : 1.0f);
}

float slow_weight(Format format, const uint8_t* item, int c) {
  if (format == Format::q8_0) return slow_unit(item) * float(int8_t(item[2 + c]));
  if (format == Format::q4_0)
    return slow_unit(item) * float((item[2 + c % 16] >> c / 16 * 4 & 15) - 8);
  const uint8_t* packed = item + 4;
  const int g = c / 32, code = item[16 + c / 64 * 32 + c % 32] >> g % 2 * 4 & 15;
  const int scale = g < 4 ? packed[g] & 63 : (packed[g + 4] & 15) | packed[g - 4] >> 6 << 4;
  const int minimum = g < 4 ? packed[g + 4] & 63 : packed[g + 4] >> 4 | packed[g] >> 6 << 4;
  return slow_unit(item) * float(scale) * float(code) - slow_unit(item + 2) * float(minimum);
}

// Random codes; but the first rows are all one extreme code, which gives the largest sums.
struct Stored {
  Stored(const Layout& layout, Index num_rows, Index num_columns) {
    const Index row_bytes = num_columns / layout.item_columns * layout.item_bytes;
    std::mt19937 generator(7);
    constexpr uint8_t kExtremes[] = {0x00, 0x7f, 0x80, 0xff};
    for (Index at = 0; at < num_rows * row_bytes; ++at) {
      bytes.push_back(at / row_bytes < 4 ? kExtremes[at / row_bytes] : uint8_t(generator()));
    }
    for (uint8_t* item = bytes.data(); item < bytes.data() + bytes.size();
         item += layout.item_bytes) {
      item[1] = uint8_t((item[1] & 0x83) | 0x20);
      if (layout.format == Format::q4_k) item[3] = uint8_t((item[3] & 0x83) | 0x20);
      for (int c = 0; c < layout.item_columns; ++c)
        values.push_back(slow_weight(layout.format, item, c));
    }
    tensor = {layout.format, reinterpret_cast<const std::byte*>(bytes.data()),
              num_rows,      num_columns,
              row_bytes,     1};
  }

  Bytes bytes;
  Floats values;
  SourceTensor tensor;
};

void check_stack(Machine& machine, const std::vector<SourceTensor>& parts, const Floats& weights) {
  const Index width = parts[0].num_columns, num_outputs = std::ssize(weights) / width;
  const Floats bias = random_floats(num_outputs, 1);
  Arena arena;
  const Matrix matrix(machine, arena, {parts, bias, {}, false}, Format::f32);
  Floats row(size_t(round_up(width, kBlock)));
  for (Index n = 0; n < num_outputs; ++n) {
    matrix.read_row(n, row.data());
    check(std::equal(row.begin(), row.begin() + width, weights.begin() + n * width),
          "a weight changed");
  }

  // Inputs that int8 holds exactly, so that only an error of the kernel's own would show.
  constexpr Index kRows = 8;
  Floats inputs = random_floats(kRows * width, 2);
  for (Index at = 0; at < kRows * width; ++at) {
    const float small = at < width ? 63 : std::round(inputs[size_t(at)] * 10);
    inputs[size_t(at)] = at % 32 == 0 ? 127 : at % 32 == 1 ? 0 : small;
  }
  PaddedRows input(inputs, width), residual(random_floats(kRows * num_outputs, 3), num_outputs);
  PaddedRows output(Floats(size_t(kRows * num_outputs)), num_outputs);
  MatmulScratch scratch;
  const Product products[] = {{&matrix, input.rows(0, 1), residual.all()[0], output.rows(0, 1)},
                              {&matrix, input.rows(1, 7), residual.all()[1], output.rows(1, 7)}};
  Matrix::multiply_all(machine, scratch, products, Activation::none);
  for (Index r = 0; r < kRows; ++r) {
    for (Index n = 0; n < num_outputs; ++n) {
      double expected = bias[size_t(n)] + residual.all()[r][n], size = 1;
      for (Index c = 0; c < width; ++c) {
        const double term = double{input.all()[r][c]} * weights[size_t(n * width + c)];
        expected += term, size += std::abs(term);
      }
      check(std::abs(output.all()[r][n] - expected) < 1e-5 * size, "a product is off");
    }
  }
}

}  // namespace

void test_gguf_formats_keep_their_values(const std::string& kernel_set) {
  Machine machine{find_kernel_set(kernel_set), ThreadPool(2)};
  std::vector<Stored> stack;
  std::vector<SourceTensor> parts;
  Floats weights;
  for (const Layout& layout : kLayouts) {
    const Stored alone(layout, 70, 3 * layout.item_columns);
    check_stack(machine, {alone.tensor}, alone.values);
    const Stored& part = stack.emplace_back(layout, kBlock, 256);
    parts.push_back(part.tensor);
    weights.insert(weights.end(), part.values.begin(), part.values.end());
  }
  const Floats floats = random_floats(5 * 256, 4);
  parts.push_back(as_tensor(floats, 256));
  weights.insert(weights.end(), floats.begin(), floats.end());
  check_stack(machine, parts, weights);
}

}  // namespace tokenmill
