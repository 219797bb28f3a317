// The product of each head of a row with a matrix of its own.
#include <algorithm>

#include "runtime/program.h"

namespace tokenmill {

// A product takes rows of whole blocks, so the heads pass through buffers that are padded.
Value Program::matmul_heads(Value input, std::vector<const Matrix*> matrices, Index num_passed) {
  require(!matrices.empty() && num_passed >= 0, "there are no heads");
  const Index num_heads = std::ssize(matrices);
  const Index depth = matrices[0]->num_inputs(), size = matrices[0]->num_outputs();
  const auto fits = [&](const Matrix* matrix) {
    return matrix->num_inputs() == depth && matrix->num_outputs() == size;
  };
  require(
      info(input).width == num_heads * (depth + num_passed) && std::ranges::all_of(matrices, fits),
      "the matrices do not fit the heads");
  const Index width = num_heads * (size + num_passed);
  return record(width, info(input).is_sampled, {input}, [=, this](Rows output) {
    const auto reserve = [&](Scratch<float>& scratch, Index stride) {
      return Rows{scratch.reserve(num_heads * output.count * stride), output.count, stride};
    };
    const Rows heads = reserve(head_inputs_, round_up(depth, kBlock));
    const Rows products = reserve(head_outputs_, round_up(size, kBlock));
    const auto of_head = [](Rows all, Index head) {
      return Rows{all[head * all.count], all.count, all.stride};
    };
    const auto source = [&](Index row, Index head) {
      return rows(input)[row] + head * (depth + num_passed);
    };

    for_each_row(machine_, output.count, [&](Index row) {
      for (Index head = 0; head < num_heads; ++head) {
        const Rows own = of_head(heads, head);
        std::fill(std::copy_n(source(row, head), depth, own[row]), own[row + 1], 0.0f);
      }
    });
    head_products_.clear();
    for (Index head = 0; head < num_heads; ++head) {
      head_products_.push_back(
          {matrices[size_t(head)], of_head(heads, head), nullptr, of_head(products, head)});
    }
    Matrix::multiply_all(machine_, matmul_scratch_, head_products_, Activation::none);
    for_each_row(machine_, output.count, [&](Index row) {
      float* end = output[row];
      for (Index head = 0; head < num_heads; ++head) {
        end = std::copy_n(of_head(products, head)[row], size, end);
        end = std::copy_n(source(row, head) + depth, num_passed, end);
      }
      std::fill(end, output[row + 1], 0.0f);
    });
  });
}

}  // namespace tokenmill
