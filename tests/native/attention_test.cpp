#include "runtime/attention.h"

#include <algorithm>
#include <numeric>

#include "check.h"
#include "kernels/dispatch.h"

namespace tokenmill {
namespace {

constexpr Index kHeads = 4, kKvHeads = 2, kLength = 290, kPages = divide_up(kLength, kPageTokens);

AttentionLayer plain_layer(Index head_size) {
  return {.num_heads = kHeads, .num_kv_heads = kKvHeads, .head_size = head_size, .scale = 0.3f};
}

AttentionLayer layer_with_every_option(Index head_size, Index window) {
  AttentionLayer layer = plain_layer(head_size);
  layer.window = window;
  layer.soft_cap = 3;
  layer.alibi_slopes = {0.5f, 0.1f, 0.01f, 0};
  layer.log_scaling_start = 50;
  layer.query_norm = PaddedRows(random_floats(head_size, 1), head_size).data;
  layer.key_norm = PaddedRows(random_floats(head_size, 2), head_size).data;
  layer.norm_epsilon = 0.1f;
  return layer;
}

// Attends over `qkv` in chunks, through scattered pages that were full of NaN. A page that has left
// the window is replaced by page 0, which stays so.
Floats attend(Machine& machine, Format format, AttentionLayer layer, const Floats& qkv,
              Index chunk) {
  KvCache cache(format);
  const Index head_size = layer.head_size;
  layer.cache_place = {.group = 1, .index = 2};
  cache.add_layer(layer.cache_place, kKvHeads, head_size);
  cache.allocate(kPages + 1, 2, kLength);
  std::vector<PageWrite> writes;
  for (int32_t i = 0; i < kPages; ++i) writes.push_back({1, 1, i, int32_t(kPages) - i});
  cache.update({.page_writes = writes});
  std::fill_n(cache.head({}, 0, 0, kKvHeads, head_size).first_slot,
              (kPages + 1) * cache.page_bytes(), std::byte{0xff});

  PaddedRows input(qkv, (kHeads + 2 * kKvHeads) * head_size);
  PaddedRows output(Floats(size_t(kLength * kHeads * head_size)), kHeads * head_size);
  AttentionRunner runner(machine, cache);
  for (int32_t first = 0; first < kLength; first += int32_t(chunk)) {
    const int32_t row_starts[] = {0, int32_t(std::min(chunk, kLength - first))};
    std::vector<RowPlace> places;
    for (int32_t row = 0; row < row_starts[1]; ++row) places.push_back({first + row, 1});
    for (int32_t i = 0; layer.window && i < (first + 1 - layer.window) / kPageTokens; ++i) {
      const PageWrite stale{1, 1, i, 0};
      cache.update({.page_writes = {&stale, 1}});
    }
    runner.run(layer, {.row_starts = row_starts, .first_positions = {&first, 1}}, places,
               input.rows(first, row_starts[1]), {}, output.rows(first, row_starts[1]));
  }
  return output.data;
}

using Doubles = std::vector<double>;

double dot(const Doubles& a, const Doubles& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Doubles slow_attention(const Floats& qkv, const AttentionLayer& layer, Index position, Index head) {
  const auto read = [&](Index row, Index slot, const Floats& norm) {
    const float* first = &qkv[size_t((row * (kHeads + 2 * kKvHeads) + slot) * layer.head_size)];
    Doubles values(first, first + layer.head_size);
    const double rms = std::sqrt(dot(values, values) / double(values.size()) + layer.norm_epsilon);
    for (size_t d = 0; !norm.empty() && d < values.size(); ++d) values[d] *= norm[d] / rms;
    return values;
  };
  const Index key_slot = kHeads + head / (kHeads / kKvHeads);
  const Doubles query = read(position, head, layer.query_norm);
  double scale = layer.scale, total = 0;
  if (const Index start = layer.log_scaling_start) {
    scale *= std::max(1.0, std::log(position + 1) / std::log(start));
  }
  Doubles sums(query.size());
  for (Index row = position; row >= 0 && !(layer.window && row == position - layer.window); --row) {
    double score = scale * dot(query, read(row, key_slot, layer.key_norm));
    if (layer.soft_cap != 0) score = layer.soft_cap * std::tanh(score / layer.soft_cap);
    if (!layer.alibi_slopes.empty()) score -= layer.alibi_slopes[size_t(head)] * (position - row);
    const double weight = std::exp(score);
    total += weight;
    const Doubles values = read(row, key_slot + kKvHeads, {});
    for (size_t d = 0; d < sums.size(); ++d) sums[d] += weight * values[d];
  }
  for (double& sum : sums) sum /= total;
  return sums;
}

}  // namespace

void test_attention_matches_the_slow_twin(const std::string& kernel_set) {
  Machine machine{find_kernel_set(kernel_set), ThreadPool(2)};
  // One window is narrower than a tile of queries. Both leave the first span behind.
  const std::pair<Format, AttentionLayer> cases[] = {{Format::f32, plain_layer(6)},
                                                     {Format::f16, plain_layer(70)},
                                                     {Format::f32, layer_with_every_option(6, 2)},
                                                     {Format::f32, layer_with_every_option(9, 21)}};
  for (const auto& [format, layer] : cases) {
    const Index head_size = layer.head_size;
    const Floats qkv = random_floats(kLength * (kHeads + 2 * kKvHeads) * head_size, 5);
    const Floats whole = attend(machine, format, layer, qkv, kLength);
    const Index stride = std::ssize(whole) / kLength;
    for (const Index position : {0, 1, 15, 16, 100, 255, 256, 257, 275, 276, 289}) {
      for (Index head = 0; head < kHeads; ++head) {
        const float* result = &whole[size_t(position * stride + head * head_size)];
        for (const double expected : slow_attention(qkv, layer, position, head)) {
          check(std::abs(*result++ - expected) < 1e-5, "attention is off");
        }
      }
    }
    for (const Index chunk : {1, 5}) {
      check(attend(machine, format, layer, qkv, chunk) == whole, "attention depends on chunks");
    }
  }
}

}  // namespace tokenmill
