#include "runtime/attention.h"

#include <algorithm>
#include <numeric>

#include "check.h"
#include "kernels/dispatch.h"

namespace tokenmill {
namespace {

constexpr Index kHeads = 4, kKvHeads = 2, kLength = 290, kPages = divide_up(kLength, kPageTokens);
constexpr float kScale = 0.3f;

// Attends over `qkv` in chunks, through scattered pages that were full of NaN.
Floats attend(Machine& machine, Format format, Index head_size, const Floats& qkv, Index chunk) {
  KvCache cache(format);
  const AttentionLayer layer{kHeads, kKvHeads, head_size,
                             kScale, 0,        cache.add_layer(kKvHeads, head_size)};
  cache.allocate(kPages);
  std::vector<int32_t> pages(kPages);
  std::iota(pages.rbegin(), pages.rend(), 0);
  std::fill_n(cache.head(0, 0, head_size, nullptr).first_slot, kPages * cache.page_bytes(),
              std::byte{0xff});

  PaddedRows input(qkv, (kHeads + 2 * kKvHeads) * head_size);
  PaddedRows output(Floats(size_t(kLength * kHeads * head_size)), kHeads * head_size);
  AttentionRunner runner(machine, cache);
  for (int32_t first = 0; first < kLength; first += int32_t(chunk)) {
    const int32_t row_starts[] = {0, int32_t(std::min(chunk, kLength - first))};
    std::vector<RowPlace> places;
    for (int32_t row = 0; row < row_starts[1]; ++row) places.push_back({first + row, pages.data()});
    Step step;
    step.row_starts = row_starts;
    step.first_positions = {&first, 1};
    runner.run(layer, step, places, input.rows(first, row_starts[1]), {},
               output.rows(first, row_starts[1]));
  }
  return output.data;
}

std::vector<double> slow_attention(const Floats& qkv, Index head_size, Index position, Index head) {
  const auto at = [&](Index row, Index slot) {
    return &qkv[size_t((row * (kHeads + 2 * kKvHeads) + slot) * head_size)];
  };
  const Index key_slot = kHeads + head / (kHeads / kKvHeads);
  const float* query = at(position, head);
  std::vector<double> sums(static_cast<size_t>(head_size));
  double total = 0;
  for (Index row = 0; row <= position; ++row) {
    const double weight =
        std::exp(kScale * std::inner_product(query, query + head_size, at(row, key_slot), 0.0));
    total += weight;
    for (size_t d = 0; d < sums.size(); ++d) sums[d] += weight * at(row, key_slot + kKvHeads)[d];
  }
  for (double& sum : sums) sum /= total;
  return sums;
}

}  // namespace

void test_attention_matches_the_slow_twin(const std::string& kernel_set) {
  Machine machine{find_kernel_set(kernel_set), ThreadPool(2)};
  for (const auto& [format, head_size] : {std::pair{Format::f32, Index{6}}, {Format::f16, 70}}) {
    const Floats qkv = random_floats(kLength * (kHeads + 2 * kKvHeads) * head_size, 5);
    const Floats whole = attend(machine, format, head_size, qkv, kLength);
    const Index stride = std::ssize(whole) / kLength;
    for (const Index position : {0, 1, 15, 16, 100, 255, 256, 257, 289}) {
      for (Index head = 0; head < kHeads; ++head) {
        const float* result = &whole[size_t(position * stride + head * head_size)];
        for (const double expected : slow_attention(qkv, head_size, position, head)) {
          check(std::abs(*result++ - expected) < 1e-5, "attention is off");
        }
      }
    }
    for (const Index chunk : {1, 5}) {
      check(attend(machine, format, head_size, qkv, chunk) == whole, "attention depends on chunks");
    }
  }
}

}  // namespace tokenmill
