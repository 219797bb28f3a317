#include "runtime/attention.h"

#include <algorithm>
#include <numeric>

#include "check.h"
#include "kernels/dispatch.h"

namespace tokenmill {
namespace {

constexpr Index kHeads = 4, kKvHeads = 2, kLength = 290, kPages = divide_up(kLength, kPageTokens);
constexpr Index kImageRows = 5;  // with `sees_ahead`, each so many rows see one another

AttentionLayer plain_layer(Index head_size, Index value_size = 0, bool values_are_keys = false) {
  AttentionLayer layer{.num_heads = kHeads,
                       .num_kv_heads = kKvHeads,
                       .head_size = head_size,
                       .scale = 0.3f,
                       .cache_place = {.group = 1, .index = 2},
                       .value_size = value_size,
                       .values_are_keys = values_are_keys};
  layer.complete();
  return layer;
}

AttentionLayer layer_with_every_option(Index head_size, Index window, bool sees_ahead = false) {
  AttentionLayer layer = plain_layer(head_size, head_size + 11);
  layer.window = window;
  layer.soft_cap = 3;
  layer.alibi_slopes = {0.5f, 0.1f, 0.01f, 0};
  layer.log_scaling_start = 50;
  layer.query_norm = random_floats(head_size, 1);
  layer.key_norm = random_floats(head_size, 2);
  layer.norm_epsilon = 0.1f;
  layer.sinks = {-1, 0, 2, 5};
  layer.sees_ahead = sees_ahead;
  layer.complete();
  return layer;
}

int32_t num_ahead(Index position) { return int32_t(kImageRows - 1 - position % kImageRows); }

// Attends over `qkv` in chunks, through scattered pages that were full of NaN. A page that has left
// the window is replaced by page 0, which stays so. A second layer shares the first one's cache.
Floats attend(Machine& machine, CacheFormat format, const AttentionLayer& layer, const Floats& qkv,
              Index chunk) {
  KvCache cache(format);
  cache.add_layer(layer.cache_place, layer.cache_shape());
  cache.allocate(kPages + 1, 2, kLength);
  std::vector<PageWrite> writes;
  for (int32_t i = 0; i < kPages; ++i) writes.push_back({1, 1, i, int32_t(kPages) - i});
  cache.update({.page_writes = writes});
  std::fill_n(cache.head({}, layer.cache_shape(), 0, 0).first_slot,
              (kPages + 1) * cache.page_bytes(), std::byte{0xff});

  AttentionLayer sharing = layer;
  sharing.is_cache_shared = true;
  PaddedRows input(qkv, layer.input_width()), sharing_input = input;
  PaddedRows output(Floats(size_t(kLength * layer.output_width())), layer.output_width());
  PaddedRows sharing_output = output;
  AttentionRunner runner(machine, cache);
  for (int32_t first = 0; first < kLength; first += int32_t(chunk)) {
    const int32_t count = int32_t(std::min(chunk, kLength - first)), row_starts[] = {0, count};
    std::vector<RowPlace> places;
    for (int32_t at = first; at < first + count; ++at) places.push_back({at, 1, num_ahead(at)});
    for (int32_t i = 0; layer.window && i < (first + 1 - layer.window) / kPageTokens; ++i) {
      const PageWrite stale{1, 1, i, 0};
      cache.update({.page_writes = {&stale, 1}});
    }
    const ForwardBatch batch{.row_starts = row_starts, .first_positions = {&first, 1}};
    runner.run(layer, batch, places, input.rows(first, count), {}, output.rows(first, count));
    if (chunk < kLength) continue;
    runner.run(sharing, batch, places, sharing_input.all(), {}, sharing_output.all());
    check(!std::memcmp(sharing_output.data.data(), output.data.data(), 4 * output.data.size()),
          "a shared cache gives other results");
  }
  return output.data;
}

using Doubles = std::vector<double>;

double dot(const Doubles& a, const Doubles& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Doubles slow_attention(const Floats& qkv, const AttentionLayer& layer, Index position, Index head) {
  const auto read = [&](Index row, Index column, Index size, const Floats& norm) {
    const float* first = &qkv[size_t(row * layer.input_width() + column)];
    Doubles values(first, first + size);
    const double rms = std::sqrt(dot(values, values) / double(values.size()) + layer.norm_epsilon);
    for (size_t d = 0; !norm.empty() && d < values.size(); ++d) values[d] *= norm[d] / rms;
    return values;
  };
  const Index size = layer.head_size, kv_head = head / (kHeads / kKvHeads);
  const Index key_column = (kHeads + kv_head) * size;
  const Index value_column =
      layer.values_are_keys ? key_column : (kHeads + kKvHeads) * size + kv_head * layer.value_size;
  const Doubles query = read(position, head * size, size, layer.query_norm);
  double scale = layer.scale, total = layer.sinks.empty() ? 0 : std::exp(layer.sinks[size_t(head)]);
  if (const Index start = layer.log_scaling_start) {
    scale *= std::max(1.0, std::log(position + 1) / std::log(start));
  }
  Doubles sums(size_t(layer.value_size));
  for (Index row = position + (layer.sees_ahead ? num_ahead(position) : 0);
       row >= 0 && !(layer.window && row == position - layer.window); --row) {
    double score = scale * dot(query, read(row, key_column, size, layer.key_norm));
    if (layer.soft_cap != 0) score = layer.soft_cap * std::tanh(score / layer.soft_cap);
    if (!layer.alibi_slopes.empty()) score -= layer.alibi_slopes[size_t(head)] * (position - row);
    const double weight = std::exp(score);
    total += weight;
    const Doubles values = read(row, value_column, layer.value_size, {});
    for (size_t d = 0; d < sums.size(); ++d) sums[d] += weight * values[d];
  }
  for (double& sum : sums) sum /= total;
  return sums;
}

// Inputs are of size 1. In float16, a value of 2 or more would be off by up to 1e-3.
double tolerance_of(CacheFormat format) {
  return format == CacheFormat::f32 ? 1e-5 : format == CacheFormat::int16 ? 1.5e-3 : 5e-2;
}

void check_against_slow_twin(const Floats& output, CacheFormat format, const AttentionLayer& layer,
                             const Floats& qkv) {
  const Index stride = std::ssize(output) / kLength;
  for (const Index position : {0, 1, 15, 16, 100, 255, 256, 257, 275, 276, 289}) {
    for (Index head = 0; head < kHeads; ++head) {
      const float* result = &output[size_t(position * stride + head * layer.value_size)];
      for (const double expected : slow_attention(qkv, layer, position, head)) {
        check(std::abs(*result++ - expected) < tolerance_of(format), "attention is off");
      }
    }
  }
}

}  // namespace

void test_attention_matches_the_slow_twin(const std::string& kernel_set) {
  Machine machine{find_kernel_set(kernel_set), ThreadPool(2)};
  // One window is narrower than a tile of queries. All leave the first span behind.
  const std::pair<CacheFormat, AttentionLayer> cases[] = {
      {CacheFormat::f32, plain_layer(6)},
      {CacheFormat::int16, plain_layer(70)},
      {CacheFormat::int8, plain_layer(70, 64)},
      {CacheFormat::f32, plain_layer(9, 5, true)},
      {CacheFormat::int16, plain_layer(20, 12, true)},
      {CacheFormat::int8, plain_layer(66, 40, true)},
      {CacheFormat::f32, layer_with_every_option(6, 2)},
      {CacheFormat::int16, layer_with_every_option(9, 21)},
      {CacheFormat::int16, layer_with_every_option(9, 21, true)}};
  for (const auto& [format, layer] : cases) {
    const Floats qkv = random_floats(kLength * layer.input_width(), 5);
    const Floats whole = attend(machine, format, layer, qkv, kLength);
    check_against_slow_twin(whole, format, layer, qkv);
    for (const Index chunk : {layer.sees_ahead ? 3 * kImageRows : 1, kImageRows}) {
      check(attend(machine, format, layer, qkv, chunk) == whole, "attention depends on chunks");
    }
  }
}

// Equal inputs make every product as large as it can be, with one sign.
void test_attention_sums_do_not_overflow(const std::string& kernel_set) {
  Machine machine{find_kernel_set(kernel_set), ThreadPool(1)};
  const AttentionLayer layer = plain_layer(16);
  Floats qkv(kLength * (kHeads + 2 * kKvHeads) * 16, -1.0f);
  // A key that is shorter must not win by another's sum wrapping around.
  std::fill_n(qkv.begin() + kHeads * 16 + 8, 8, 0.0f);
  std::fill_n(qkv.begin() + (kHeads + kKvHeads) * 16, 16, 1.0f);
  for (const CacheFormat format : {CacheFormat::int16, CacheFormat::int8}) {
    check_against_slow_twin(attend(machine, format, layer, qkv, kLength), format, layer, qkv);
  }
  // A value that is not finite spoils the rows that see it, and no others.
  qkv[size_t(101 * layer.input_width() - 1)] = std::numeric_limits<float>::infinity();
  for (const CacheFormat format : {CacheFormat::f32, CacheFormat::int16}) {
    const Floats output = attend(machine, format, layer, qkv, kLength);
    check(std::ranges::find_if(output, [](float v) { return std::isnan(v); }) - output.begin() ==
              100 * layer.output_width() + 2 * layer.value_size,
          "an infinity is lost, or reaches earlier rows");
  }
}

}  // namespace tokenmill
