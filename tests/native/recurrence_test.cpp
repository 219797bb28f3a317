#include "runtime/recurrence.h"

#include <algorithm>
#include <numeric>

#include "check.h"
#include "kernels/dispatch.h"

namespace tokenmill {
namespace {

// Two heads share a key head. Each has a whole tile and a part of one.
constexpr Index kHeads = 2, kKeySize = 19, kValueSize = 37, kTaps = 3, kLength = 11;
constexpr Index kWidth = kHeads * kValueSize, kChannels = 2 * kKeySize + kWidth;

ScanLayer make_layer(bool is_delta) {
  return {.conv = {kChannels, random_floats(kTaps * kChannels, 1), random_floats(kChannels, 2), 0},
          .is_delta = is_delta,
          .key_size = kKeySize,
          .value_size = kValueSize,
          .query_start = 0,
          .key_start = kKeySize,
          .value_start = 2 * kKeySize,
          .key_heads = {0, 0},
          .rates = {0.1f, 1},
          .step_bias = {0.5f, -0.5f},
          .skip = {0.3f, 0},
          .min_step = 0,
          .max_step = 2,
          .norm = random_floats(kWidth, 3),
          .norm_width = kValueSize,
          .epsilon = 0.01f,
          .state_offset = (kTaps - 1) * kChannels};
}

// In chunks, through pages in reverse order that were full of NaN.
Floats scan(Machine& machine, const ScanLayer& layer, PaddedRows projected, PaddedRows steps,
            Index chunk) {
  KvCache cache(CacheFormat::f32);
  cache.add_layer({}, {1, 32, 32});
  std::vector<int32_t> pages(size_t(divide_up(4 * layer.state_end(), cache.page_bytes())));
  std::iota(pages.rbegin(), pages.rend(), 0);
  cache.allocate(std::ssize(pages), 1, kLength);
  std::fill_n(cache.page(0), std::ssize(pages) * cache.page_bytes(), std::byte{0xff});
  RecurrenceRunner runner(machine, cache);
  runner.add_state(layer.state_end());
  PaddedRows output(Floats(kLength * kWidth), kWidth);
  for (int32_t first = 0, slot = 0; first < kLength; first += int32_t(chunk)) {
    const int32_t count = int32_t(std::min(chunk, kLength - first)), row_starts[] = {0, count};
    runner.begin({.row_starts = row_starts,
                  .first_positions = {&first, 1},
                  .slots = {&slot, 1},
                  .states = {pages, std::ssize(pages), {&count, 1}}});
    runner.scan(layer, projected.rows(first, count), steps.rows(first, count),
                output.rows(first, count));
  }
  return output.data;
}

double silu(double x) { return x / (1 + std::exp(-x)); }

void scale_to(double* values, Index count, double epsilon, double length) {
  const double norm = std::sqrt(std::inner_product(values, values + count, values, epsilon));
  std::for_each(values, values + count, [&](double& value) { value *= length / norm; });
}

void check_head(const ScanLayer& layer, Rows projected, Rows steps, Index head, Rows output) {
  double state[kValueSize][kKeySize] = {};
  for (Index row = 0; row < kLength; ++row) {
    double channels[kChannels], results[kValueSize];
    for (Index c = 0; c < kChannels; ++c) {
      double sum = layer.conv.bias[size_t(c)];
      for (Index back = 0; back < kTaps && back <= row; ++back) {
        sum += layer.conv.taps[size_t((kTaps - 1 - back) * kChannels + c)] *
               projected[row - back][kWidth + c];
      }
      channels[c] = silu(sum);
    }
    double *query = channels, *key = channels + kKeySize;
    const double raw_step = steps[row][head] + layer.step_bias[size_t(head)];
    const double step = std::min(std::log1p(std::exp(raw_step)), 2.0);
    if (layer.is_delta) {
      scale_to(query, kKeySize, 1e-6, 1 / std::sqrt(kKeySize));
      scale_to(key, kKeySize, 1e-6, 1);
    }
    const float* gates = projected[row] + head * kValueSize;
    for (Index v = 0; v < kValueSize; ++v) {
      const double value = channels[2 * kKeySize + head * kValueSize + v];
      for (double& entry : state[v]) entry *= std::exp(-layer.rates[size_t(head)] * step);
      const double error = value - std::inner_product(key, key + kKeySize, state[v], 0.0);
      const double update =
          layer.is_delta ? error / (1 + std::exp(-steps[row][kHeads + head])) : value * step;
      for (Index k = 0; k < kKeySize; ++k) state[v][k] += key[k] * update;
      const double skipped = value * layer.skip[size_t(head)];
      results[v] = std::inner_product(query, query + kKeySize, state[v], skipped);
      if (!layer.is_delta) results[v] *= silu(gates[v]);
    }
    scale_to(results, kValueSize, layer.epsilon * kValueSize, std::sqrt(kValueSize));
    for (Index v = 0, column = head * kValueSize; v < kValueSize; ++v, ++column) {
      const double expected =
          results[v] * layer.norm[size_t(column)] * (layer.is_delta ? silu(gates[v]) : 1);
      check(std::abs(output[row][column] - expected) < 1e-4, "a scan differs from its slow twin");
    }
  }
}

}  // namespace

void test_scans_match_the_slow_twin(const std::string& kernel_set) {
  Machine machine{find_kernel_set(kernel_set), ThreadPool(2)};
  PaddedRows projected(random_floats(kLength * (kWidth + kChannels), 4), kWidth + kChannels);
  PaddedRows steps(random_floats(kLength * 2 * kHeads, 5), 2 * kHeads);
  for (const bool is_delta : {false, true}) {
    const ScanLayer layer = make_layer(is_delta);
    layer.check();
    Floats whole = scan(machine, layer, projected, steps, kLength);
    for (Index head = 0; head < kHeads; ++head) {
      const Rows output{whole.data(), kLength, round_up(kWidth, kBlock)};
      check_head(layer, projected.all(), steps.all(), head, output);
    }
    for (const Index chunk : {1, 4}) {
      check(scan(machine, layer, projected, steps, chunk) == whole, "chunks change a scan");
    }
  }
}

}  // namespace tokenmill
