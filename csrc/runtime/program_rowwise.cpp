// The program's operations that move, scale or normalize a row's values.
#include <algorithm>

#include "runtime/program.h"

namespace tokenmill {
namespace {

void add_row(Rows addends, Rows output, Index row) {
  std::transform(output[row], output[row + 1], addends[row], output[row], std::plus{});
}

}  // namespace

Value Program::scale(Value input, float factor, std::optional<Value> residual) {
  const Index width = info(input).width;
  const bool is_sampled = info(input).is_sampled;
  require(!residual || has_shape(*residual, width, is_sampled), "the residual does not fit");
  return record(width, is_sampled, {input, residual}, [=, this](Rows output) {
    for_each_row(machine_, output.count, [&](Index row) {
      std::transform(rows(input)[row], rows(input)[row + 1], output[row],
                     [factor](float value) { return value * factor; });
      if (residual) add_row(rows(*residual), output, row);
    });
  });
}

Value Program::multiply(Value input, Value factors, Activation activation,
                        std::optional<Value> residual) {
  const Index width = info(input).width;
  const bool is_sampled = info(input).is_sampled, is_broadcast = info(factors).width == 1;
  require(has_shape(factors, is_broadcast ? 1 : width, is_sampled), "the factors do not fit");
  require(!residual || has_shape(*residual, width, is_sampled), "the residual does not fit");
  return record(width, is_sampled, {input, factors, residual}, [=, this](Rows output) {
    for_each_row(machine_, output.count, [&](Index row) {
      const float* gates = rows(factors)[row];
      if (is_broadcast) std::fill(output[row], output[row + 1], *gates);
      machine_.kernels.apply_gates(activation, is_broadcast ? output[row] : gates, rows(input)[row],
                                   output.stride / kBlock, output[row]);
      if (residual) add_row(rows(*residual), output, row);
    });
  });
}

Value Program::slice(Value input, Index start, Index stop) {
  return select(input, {start}, {stop});
}

Value Program::select(Value input, std::vector<Index> starts, std::vector<Index> stops) {
  require(!starts.empty() && starts.size() == stops.size(), "each slice needs its two ends");
  Index width = 0;
  for (size_t i = 0; i < starts.size(); ++i) {
    require(starts[i] < stops[i] && is_range(starts[i], stops[i], info(input).width),
            "the slice is outside its row");
    width += stops[i] - starts[i];
  }
  return record(width, info(input).is_sampled, {input}, [=, this](Rows output) {
    for_each_row(machine_, output.count, [&](Index row) {
      float* end = output[row];
      for (size_t i = 0; i < starts.size(); ++i) {
        end = std::copy(rows(input)[row] + starts[i], rows(input)[row] + stops[i], end);
      }
      std::fill(end, output[row + 1], 0.0f);
    });
  });
}

Value Program::concat(Value left, Value right) {
  const Index left_width = info(left).width, right_width = info(right).width;
  const bool is_sampled = info(left).is_sampled;
  require(info(right).is_sampled == is_sampled, "the two sides have different rows");
  return record(left_width + right_width, is_sampled, {left, right}, [=, this](Rows output) {
    for_each_row(machine_, output.count, [&](Index row) {
      float* middle = std::copy_n(rows(left)[row], left_width, output[row]);
      std::fill(std::copy_n(rows(right)[row], right_width, middle), output[row + 1], 0.0f);
    });
  });
}

Value Program::normalize(Value input, std::vector<float> weight, std::vector<float> bias,
                         float epsilon, bool subtracts_mean) {
  const Index width = info(input).width, size = std::ssize(weight), padded = round_up(size, kBlock);
  require(size > 0 && width % size == 0 && (bias.empty() || std::ssize(bias) == size),
          "the norm does not fit its input");
  weight.resize(size_t(padded));
  if (!bias.empty()) bias.resize(weight.size());
  return record(width, info(input).is_sampled, {input}, [=, this](Rows output) {
    const NormTask task{weight.data(), bias.empty() ? nullptr : bias.data(), size, epsilon,
                        subtracts_mean};
    // The kernel takes whole blocks, so a head that has none passes through a buffer.
    const bool is_aligned = size == width || size == padded;
    float* buffers = padded_heads_.reserve(is_aligned ? 0 : output.count * padded);
    for_each_row(machine_, output.count, [&](Index row) {
      for (Index at = 0; at < width; at += size) {
        if (is_aligned) {
          machine_.kernels.normalize(task, rows(input)[row] + at, output[row] + at);
          continue;
        }
        float* head = buffers + row * padded;
        std::fill(std::copy_n(rows(input)[row] + at, size, head), head + padded, 0.0f);
        machine_.kernels.normalize(task, head, head);
        std::copy_n(head, size, output[row] + at);
      }
      std::fill(output[row] + width, output[row + 1], 0.0f);
    });
  });
}

}  // namespace tokenmill
