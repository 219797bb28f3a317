#include "runtime/experts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace tokenmill {
namespace {

using Floats = std::span<float>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

Rows reserve_rows(Scratch<float>& scratch, Index count, Index width) {
  const Index stride = round_up(width, kBlock);
  return {scratch.reserve(count * stride), count, stride};
}

void score_experts(const float* logits, bool is_sigmoid, Floats scores) {
  const float* end = logits + scores.size();
  if (is_sigmoid) {
    std::transform(logits, end, scores.begin(), [](float x) { return 1 / (1 + std::exp(-x)); });
    return;
  }
  const float peak = *std::max_element(logits, end);
  std::transform(logits, end, scores.begin(), [peak](float x) { return std::exp(x - peak); });
  const float total = std::accumulate(scores.begin(), scores.end(), 0.0f);
  for (float& score : scores) score /= total;
}

// The highest merit's index, the lowest of equals. It is struck out.
size_t take_best(Floats merits) {
  const auto best = std::ranges::max_element(merits);
  *best = -kInfinity;
  return size_t(best - merits.begin());
}

// A group's merit is the sum of its best two experts'.
void strike_out_lesser_groups(Index num_chosen_groups, Floats merits, Floats group_merits) {
  const size_t size = merits.size() / group_merits.size();
  for (size_t group = 0; group < group_merits.size(); ++group) {
    float best = -kInfinity, second = -kInfinity;
    for (const float merit : merits.subspan(group * size, size)) {
      second = std::max(second, std::min(best, merit));
      best = std::max(best, merit);
    }
    group_merits[group] = best + second;
  }
  for (Index i = 0; i < num_chosen_groups; ++i) take_best(group_merits);
  for (size_t expert = 0; expert < merits.size(); ++expert) {
    if (group_merits[expert / size] != -kInfinity) merits[expert] = -kInfinity;
  }
}

}  // namespace

void ExpertsRunner::run(const ExpertsLayer& layer, Rows input, Rows logits, Rows residual,
                        Rows output, RowAdapters adapters) {
  const Index num_experts = std::ssize(layer.inputs), num_chosen = layer.routing.num_chosen;
  route(layer.routing, num_experts, logits);
  group_by_expert(num_experts);
  const auto choices_of = [&](Index row) {
    return std::span(choices_).subspan(size_t(row * num_chosen), size_t(num_chosen));
  };

  const Rows grouped = reserve_rows(grouped_, std::ssize(choices_), input.stride);
  const Rows expanded = reserve_rows(expanded_, grouped.count, layer.inputs[0]->num_outputs());
  grouped_adapters_.resize(adapters.empty() ? 0 : choices_.size());
  for_each_row(machine_, input.count, [&](Index row) {
    for (const Choice& choice : choices_of(row)) {
      std::copy_n(input[row], input.stride, grouped[choice.slot]);
      if (!adapters.empty()) grouped_adapters_[size_t(choice.slot)] = adapters[size_t(row)];
    }
  });
  multiply(layer.inputs, grouped, layer.activation, expanded);
  multiply(layer.outputs, expanded, Activation::none, grouped);
  for_each_row(machine_, input.count, [&](Index row) {
    if (residual.data) {
      std::copy_n(residual[row], output.stride, output[row]);
    } else {
      std::fill_n(output[row], output.stride, 0.0f);
    }
    for (const Choice& choice : choices_of(row)) {
      std::transform(output[row], output[row + 1], grouped[choice.slot], output[row],
                     [weight = choice.weight](float sum, float x) { return sum + weight * x; });
    }
  });
}

void ExpertsRunner::route(const RouterConfig& routing, Index num_experts, Rows logits) {
  choices_.resize(size_t(logits.count * routing.num_chosen));
  const Rows scratch = reserve_rows(routing_, logits.count, 2 * num_experts + routing.num_groups);
  for_each_row(machine_, logits.count, [&](Index row) {
    const Floats scores(scratch[row], size_t(num_experts));
    const Floats merits(scratch[row] + num_experts, size_t(num_experts));
    score_experts(logits[row], routing.is_sigmoid, scores);
    for (size_t expert = 0; expert < scores.size(); ++expert) {
      const float bias = routing.selection_bias.empty() ? 0 : routing.selection_bias[expert];
      // A NaN is chosen, so that it reaches the logits and fails its request.
      merits[expert] = std::isnan(scores[expert] + bias) ? kInfinity : scores[expert] + bias;
    }
    if (routing.num_chosen_groups < routing.num_groups) {
      strike_out_lesser_groups(routing.num_chosen_groups, merits,
                               {scratch[row] + 2 * num_experts, size_t(routing.num_groups)});
    }
    const std::span chosen(&choices_[size_t(row * routing.num_chosen)], size_t(routing.num_chosen));
    float total = std::numeric_limits<float>::min();
    for (Choice& choice : chosen) {
      const size_t expert = take_best(merits);
      choice = {Index(expert), scores[expert], 0};
      total += choice.weight;
    }
    for (Choice& choice : chosen) {
      choice.weight = choice.weight / (routing.is_normalized ? total : 1) * routing.scale;
      if (routing.expert_scales.empty()) continue;
      choice.weight *= routing.expert_scales[size_t(choice.expert)];
    }
  });
}

void ExpertsRunner::group_by_expert(Index num_experts) {
  first_slots_.assign(size_t(num_experts + 1), 0);
  for (Choice& choice : choices_) choice.slot = first_slots_[size_t(choice.expert + 1)]++;
  std::partial_sum(first_slots_.begin(), first_slots_.end(), first_slots_.begin());
  for (Choice& choice : choices_) choice.slot += first_slots_[size_t(choice.expert)];
}

void ExpertsRunner::multiply(const std::vector<const Matrix*>& matrices, Rows input,
                             Activation activation, Rows output) {
  products_.clear();
  for (size_t expert = 0; expert < matrices.size(); ++expert) {
    const Index first = first_slots_[expert], count = first_slots_[expert + 1] - first;
    if (count == 0) continue;
    products_.push_back({matrices[expert],
                         {input[first], count, input.stride},
                         nullptr,
                         {output[first], count, output.stride}});
  }
  adapter_runner_.set_addends(products_, grouped_adapters_);
  Matrix::multiply_all(machine_, matmul_scratch_, products_, activation);
}

}  // namespace tokenmill
