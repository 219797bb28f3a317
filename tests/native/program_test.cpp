#include "runtime/program.h"

#include <algorithm>
#include <numeric>

#include "check.h"
#include "kernels/dispatch.h"

namespace tokenmill {
namespace {

constexpr int32_t kVocab = 131, kWidth = 50, kLength = 60, kTop = 3;

struct Sampled {
  std::vector<int32_t> token_ids = std::vector<int32_t>(kLength), ranks = token_ids;
  std::vector<int32_t> top_ids = std::vector<int32_t>(kLength * kTop);
  Floats logprobs = Floats(kLength), top_logprobs = Floats(kLength * kTop);

  bool operator==(const Sampled&) const = default;
};

// Uses every operation and every option of the sampler, sampling after each token.
Sampled run_model(const std::string& kernel_set, Format format, int num_threads, int32_t chunk) {
  Program program(kernel_set, num_threads, CacheFormat::int16);
  const auto matrix = [&](Index num_rows, Index num_columns,
                          bool is_gated = false) -> const Matrix& {
    Floats weights = random_floats(num_rows * num_columns, unsigned(num_rows));
    for (float& weight : weights) weight /= 8;
    const SourceTensor tensor = as_tensor(weights, num_columns);
    return program.pack({{&tensor, 1}, {}, {}, is_gated}, format);
  };
  const Matrix& table = matrix(kVocab, kWidth);
  // A graph that is never run precedes the one that is, and shares its table.
  program.logits(program.sampled_rows(program.embed(Input::token_ids, table, 0, {})), table, 0);
  Value hidden = program.scale(program.embed(Input::token_ids, table, 0, {}), 3, {});
  hidden = program.embed(Input::positions, matrix(kLength + 2, kWidth), 2, hidden);
  hidden = program.normalize(hidden, Floats(kWidth, 1), Floats(kWidth, 0.1f), 1e-5f, true);
  const Value qkv = program.matmul(hidden, matrix(40, kWidth), Activation::none, {});
  const Value attended = program.paged_attention(
      qkv, program.rope_angles({1, 0.1f}, 1.1f),
      {.num_heads = 2, .num_kv_heads = 1, .head_size = 10, .has_adjacent_pairs = true});
  hidden = program.matmul(attended, matrix(2 * kWidth, 20, true), Activation::silu, hidden);
  const Matrix *up = &matrix(18, kWidth, true), *down = &matrix(kWidth, 9);
  const Value logits = program.matmul(hidden, matrix(3, kWidth), Activation::none, {});
  const RouterConfig routing{.num_chosen = 2};
  const ExpertsLayer experts{routing, {up, up, up}, {down, down, down}, Activation::silu};
  hidden = program.mix_experts(hidden, logits, experts, hidden);
  const size_t graph =
      program.logits(program.sampled_rows(program.scale(hidden, 0.5f, hidden)), table, 5);
  program.allocate_cache(5, 2, kLength);

  std::vector<int32_t> token_ids(kLength);
  std::iota(token_ids.rbegin(), token_ids.rend(), kVocab - kLength);
  const PageWrite writes[] = {{1, 0, 0, 3}, {1, 0, 1, 0}, {1, 0, 2, 4}, {1, 0, 3, 1}};
  const PageCopy copy{3, 2};
  const int32_t slot = 1, bias_id = 7;
  const float bias = 2;
  BatchSampler sampler(kernel_set, num_threads, kVocab, 2);
  sampler.reset_slot(slot, {&bias_id, 1}, {&bias, 1}, {token_ids.data(), 1});
  Sampled sampled;
  for (int32_t first = 0; first < kLength; first += chunk) {
    const int32_t row_starts[] = {0, chunk};
    std::vector<SampleRow> samples;
    for (int32_t row = 0, position = first + 1; row < chunk; ++row, ++position) {
      samples.push_back({.seed = 9,
                         .choice = 0,
                         .position = position,
                         .row = row,
                         .slot = slot,
                         .is_given = position % 7 == 0,
                         .given_id = kVocab - 1,
                         .wants_logprobs = 1,
                         .num_top = kTop,
                         .temperature = float(position % 3),
                         .top_p = 0.9f,
                         .min_p = 0.01f,
                         .typical_p = position % 5 ? 1 : 0.8f,
                         .top_k = 40,
                         .repetition_penalty = 1.2f,
                         .frequency_penalty = 0.1f,
                         .presence_penalty = 0.1f,
                         .drafts_start = first + 1,
                         .drafts_end = position,
                         .banned_start = 0,
                         .banned_end = 1,
                         .is_masked = 1});
    }
    const std::vector<uint32_t> masks(size_t(chunk * divide_up(kVocab, 32)), 0xfffffffe);
    const auto at = size_t(first);
    // A chunk's first token is counted as generated, and the rest as drafts.
    std::vector<GeneratedToken> generated;
    for (int32_t i = std::max(first - chunk + 1, 1); i <= first; ++i) {
      generated.push_back({slot, token_ids[size_t(i)]});
    }
    program.run(
        graph,
        {{&token_ids[at], size_t(chunk)}, row_starts, {&first, 1}, {&slot, 1}, writes, {&copy, 1}},
        sampler, {generated, samples, token_ids, masks},
        {&sampled.token_ids[at], &sampled.logprobs[at], &sampled.ranks[at],
         &sampled.top_ids[at * kTop], &sampled.top_logprobs[at * kTop], kTop});
  }
  return sampled;
}

// Expert e passes on only column e of a row of ones, so an output spells out the chosen weights.
Floats mix(Machine& machine, const RouterConfig& routing, const Floats& logits) {
  constexpr Index kExperts = 6;
  Arena arena;
  std::deque<Matrix> matrices;
  const auto matrix = [&](const Floats& weights) {
    const SourceTensor tensor = as_tensor(weights, kExperts);
    return &matrices.emplace_back(machine, arena, MatrixSource{{&tensor, 1}, {}, {}, false},
                                  Format::f32);
  };
  ExpertsLayer layer{routing, {}, {}, Activation::none};
  for (Index expert = 0; expert < kExperts; ++expert) {
    Floats keeps_one(kExperts * kExperts);
    keeps_one[size_t(expert * (kExperts + 1))] = 1;
    layer.inputs.push_back(matrix(keeps_one));
    layer.outputs.push_back(layer.inputs.back());
  }
  PaddedRows ones(Floats(logits.size(), 1), kExperts), zeros(Floats(logits.size()), kExperts);
  PaddedRows output = ones;
  ExpertsRunner(machine).run(layer, ones.all(), PaddedRows(logits, kExperts).all(), zeros.all(),
                             output.all(), {});
  return output.data;
}

}  // namespace

void test_rows_get_the_experts_they_choose(const std::string& kernel_set) {
  Machine machine{find_kernel_set(kernel_set), ThreadPool(2)};
  const auto expect = [&](const RouterConfig& routing, const Floats& logits,
                          const Floats& weights) {
    check(std::ranges::equal(mix(machine, routing, logits), PaddedRows(weights, 6).data,
                             [](float a, float b) { return std::abs(a - b) < 1e-6f; }),
          "the experts or their weights are off");
  };
  const float ln3 = std::log(3.0f);
  // In each row, a tie goes to the lower id.
  const Floats ties = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, ln3, 0};
  expect({.num_chosen = 2}, ties, {1 / 6.f, 1 / 6.f, 0, 0, 0, 0, 1 / 8.f, 0, 0, 0, 3 / 8.f, 0});
  expect({.num_chosen = 2, .is_normalized = true, .scale = 4}, ties,
         {2, 2, 0, 0, 0, 0, 1, 0, 0, 0, 3, 0});
  // The bias chooses but does not weigh, and the best expert is in the lesser group.
  expect({.num_chosen = 2,
          .is_sigmoid = true,
          .num_groups = 2,
          .selection_bias = {0, 0, 0, 0, 0, 0.3f}},
         {9, -9, -9, 0, ln3, 0}, {0, 0, 0, 0, 0.75f, 0.5f});
}

void test_a_whole_step_is_the_same_however_it_is_split(const std::string& kernel_set) {
  for (const Format format : {Format::f32, Format::f16, Format::bf16, Format::int8, Format::int4}) {
    const Sampled whole = run_model(kernel_set, format, 1, kLength);
    check(std::ranges::all_of(whole.logprobs, [](float p) { return p < 0; }), "a sample failed");
    check(run_model(kernel_set, format, 3, 4) == whole, "a step depends on chunks or threads");
  }
}

void test_row_kernels_match_their_slow_twins(const std::string& kernel_set) {
  const KernelSet& kernels = find_kernel_set(kernel_set);
  constexpr Index kCount = 100, kBlocks = 2;
  const PaddedRows input(random_floats(kCount, 1), kCount),
      weight(random_floats(kCount, 2), kCount);
  const Floats& values = input.data;
  Floats output(values.size()), sums(kBlocks);

  for (const bool subtracts_mean : {false, true}) {
    const float* bias = subtracts_mean ? weight.data.data() : nullptr;
    kernels.normalize({weight.data.data(), bias, kCount, 0.1f, subtracts_mean}, values.data(),
                      output.data());
    const double mean =
        subtracts_mean * std::accumulate(values.begin(), values.end(), 0.0) / kCount;
    double variance = 0.1;
    for (size_t i = 0; i < kCount; ++i) variance += std::pow(values[i] - mean, 2) / kCount;
    for (size_t i = 0; i < values.size(); ++i) {
      const double expected =
          ((values[i] - mean) / std::sqrt(variance) + subtracts_mean) * weight.data[i];
      check(std::abs(output[i] - expected) < 1e-5, "the norm is off");
    }
  }

  output = values;
  kernels.cap_softly(output.data(), kBlocks, 2);
  for (size_t i = 0; i < values.size(); ++i) {
    check(std::abs(output[i] - 2 * std::tanh(values[i] / 2.0)) < 1e-6, "the soft cap is off");
  }

  const Peak peak = kernels.find_peak(values.data(), kBlocks);
  check(peak.index == std::ranges::max_element(values) - values.begin() && !peak.saw_nan,
        "the peak is off");
  kernels.exponentiate(values.data(), kBlocks, 4, 8, -1, output.data(), sums.data());
  for (size_t i = 0; i < values.size(); ++i) {
    const double expected = values[i] < -1 ? 0 : std::exp(double((values[i] - 4) * 8));
    check(std::abs(output[i] - expected) <= 3e-7 * expected, "exp is off");
  }
  const double first_sum = std::accumulate(output.begin(), output.begin() + kBlock, 0.0);
  check(std::abs(sums[0] / first_sum - 1) < 1e-6, "a block's sum is off");
}

}  // namespace tokenmill
