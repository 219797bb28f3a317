#include "runtime/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "runtime/memory.h"

namespace tokenmill {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max();

// The output function of SplitMix64.
uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15u;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

// In [0, 1). A function of the request alone, so it needs no state and no batch can change it.
double uniform_noise(const SampleRow& row, uint64_t attempt) {
  const uint64_t counter = uint64_t(uint32_t(row.choice)) << 32 | uint32_t(row.position);
  return double(mix(mix(mix(row.seed) ^ mix(~counter)) + attempt) >> 11) * 0x1p-53;
}

// Walks `weights` until their sum passes `target`, which is left holding the rest. Rounding can
// leave the sum short; then the last positive weight wins.
Index locate(const float* weights, Index count, double& target) {
  Index last = 0;
  for (Index i = 0; i < count; ++i) {
    if (weights[i] <= 0) continue;
    if (target < weights[i]) return i;
    target -= weights[i];
    last = i;
  }
  target = kInfinity;
  return last;
}

bool is_usable(const Peak& peak) { return !peak.saw_nan && std::isfinite(peak.value); }

// A table, since not every baseline instruction set can shift each lane by its own count.
constexpr auto kBits = [] {
  std::array<uint32_t, 32> bits{};
  for (size_t i = 0; i < bits.size(); ++i) bits[i] = 1u << i;
  return bits;
}();

void copy_allowed(const float* __restrict logits, const uint32_t* mask, Index num_words,
                  float* __restrict output) {
  for (Index w = 0; w < num_words; ++w, logits += kBits.size(), output += kBits.size()) {
    const uint32_t word = mask[w];
#pragma GCC unroll 1  // or it is unrolled into branches before it can be vectorized
    for (size_t i = 0; i < kBits.size(); ++i) {
      const float logit = logits[i];
      output[i] = word & kBits[i] ? logit : -kInfinity;
    }
  }
}

}  // namespace

Sampler::Sampler(const KernelSet& kernels, Index vocab_size)
    : kernels_(kernels),
      vocab_size_(vocab_size),
      num_blocks_(divide_up(vocab_size, kBlock)),
      adjusted_(size_t(num_blocks_ * kBlock), -kInfinity),
      weights_(adjusted_.size()),
      block_sums_(size_t(num_blocks_)),
      candidates_(size_t(vocab_size)) {}

void Sampler::run(const SamplingBatch& batch, Index index, const SlotState& slot, float* logits,
                  const StepOutput& output) {
  const SampleRow& row = batch.rows[size_t(index)];
  std::fill(logits + vocab_size_, logits + num_blocks_ * kBlock, -kInfinity);
  output.token_ids[index] = row.given_id;
  output.logprobs[index] = 0;
  if (!row.is_given) {
    const float* adjusted = adjust(batch, index, slot, logits);
    const Peak peak = kernels_.find_peak(adjusted, num_blocks_);
    if (!is_usable(peak)) {
      output.logprobs[index] = NAN;
      return;
    }
    output.token_ids[index] = row.temperature > 0 ? draw(row, adjusted, peak.value) : peak.index;
  }
  if (row.wants_logprobs) report(row, index, logits, output);
}

// Applies the mask, bias, bans and penalties, to a copy: logprobs come from the raw logits.
const float* Sampler::adjust(const SamplingBatch& batch, Index index, const SlotState& slot,
                             const float* logits) {
  const SampleRow& row = batch.rows[size_t(index)];
  const Ids banned = batch.listed(row.banned_start, row.banned_end);
  const Ids drafts = batch.listed(row.drafts_start, row.drafts_end);
  if (!row.is_masked && slot.bias.empty() && banned.empty() && slot.seen.empty() &&
      drafts.empty()) {
    return logits;
  }
  float* adjusted = adjusted_.data();
  if (row.is_masked) {
    const Index num_words = divide_up(vocab_size_, 32);
    copy_allowed(logits, batch.masks.data() + index * num_words, num_words, adjusted);
  } else {
    std::copy_n(logits, vocab_size_, adjusted);
  }
  for (const auto& [id, value] : slot.bias) adjusted[id] += value;
  for (const int32_t id : banned) adjusted[id] -= kInfinity;
  penalize(row, slot.seen, drafts);
  return adjusted;
}

void Sampler::penalize(const SampleRow& row, std::span<const SeenToken> seen, Ids drafts) {
  // Tables in place of branches, which the signs and counts would make unpredictable.
  const float factors[] = {1, row.repetition_penalty}, presence[] = {0, row.presence_penalty};
  const auto apply = [&](int32_t id, Index num_generated) {
    float logit = adjusted_[size_t(id)];
    if (!std::isfinite(logit)) return;
    num_generated += std::ranges::count(drafts, id);
    logit = logit / factors[logit > 0] * factors[!(logit > 0)];
    logit -= row.frequency_penalty * float(num_generated);
    logit -= presence[num_generated > 0];
    adjusted_[size_t(id)] = std::clamp(logit, -kLargest, kLargest);
  };
  for (const auto [id, num_generated] : seen) apply(id, num_generated);
  for (auto draft = drafts.begin(); draft != drafts.end(); ++draft) {
    const bool is_first = std::find(drafts.begin(), draft, *draft) == draft;
    if (is_first && !std::ranges::binary_search(seen, *draft, {}, &SeenToken::id)) apply(*draft, 0);
  }
}

// Temperature, min_p, top_k, top_p and typical_p, in that order.
//
// top_p needs no sorting. A drawn token is inside the nucleus just if the tokens likelier than it
// weigh less than top_p. If they do not, the whole nucleus is among them, and so is the next draw.
int32_t Sampler::draw(const SampleRow& row, const float* logits, float peak) {
  float* weights = weights_.data();
  float* block_sums = block_sums_.data();
  const float floor = row.min_p > 0 ? peak + row.temperature * std::log(row.min_p) : -kInfinity;
  kernels_.exponentiate(logits, num_blocks_, peak, 1 / row.temperature, floor, weights, block_sums);
  if (row.top_k > 0 && row.top_k < vocab_size_) {
    const int32_t first_dropped = gather_likeliest(logits, row.top_k + 1).front().id;
    kernels_.keep_likelier(logits, num_blocks_, first_dropped, weights, block_sums);
  }
  if (row.typical_p < 1) {
    keep_typical(row, logits);
    return draw_by_weight(row, 0, total_weight());
  }
  double total = total_weight();
  const double nucleus = row.top_p * total;
  for (uint64_t attempt = 0;; ++attempt) {
    const int32_t id = draw_by_weight(row, attempt, total);
    if (row.top_p >= 1) return id;
    kernels_.keep_likelier(logits, num_blocks_, id, weights, block_sums);
    total = total_weight();
    if (total < nucleus || total == 0) return id;
  }
}

int32_t Sampler::draw_by_weight(const SampleRow& row, uint64_t attempt, double total) const {
  double target = uniform_noise(row, attempt) * total;
  const Index first = locate(block_sums_.data(), num_blocks_, target) * kBlock;
  return int32_t(first + locate(weights_.data() + first, kBlock, target));
}

// Of the nucleus, keeps the tokens whose surprise is nearest to the entropy, up to a weight of
// typical_p. Those are the ones whose logit is nearest to the mean logit. Ties stay together.
void Sampler::keep_typical(const SampleRow& row, const float* logits) {
  size_t count = 0;
  for (int32_t id = 0; id < vocab_size_; ++id) {
    if (weights_[size_t(id)] > 0) candidates_[count++] = {logits[id], id};
  }
  const std::span all(candidates_.data(), count);
  const auto nucleus =
      row.top_p < 1 ? all.first(find_cutoff(all, row.top_p, std::less<Candidate>()) + 1) : all;

  double mean = 0;
  for (const auto [logit, id] : nucleus) mean += double(weights_[size_t(id)]) * logit;
  mean /= weight_of(nucleus);
  const auto distance = [mean](Candidate candidate) { return std::abs(candidate.logit - mean); };
  const auto is_nearer = [&](Candidate a, Candidate b) { return distance(a) < distance(b); };
  const double farthest = distance(nucleus[find_cutoff(nucleus, row.typical_p, is_nearer)]);

  for (size_t i = 0; i < count; ++i) {
    if (i >= nucleus.size() || distance(all[i]) > farthest) weights_[size_t(all[i].id)] = 0;
  }
  for (size_t block = 0; block < block_sums_.size(); ++block) {
    const float* first = weights_.data() + block * kBlock;
    block_sums_[block] = std::accumulate(first, first + kBlock, 0.0f);
  }
}

// The place, in the order of `before`, of the candidate with which they reach `share` of their
// weight. It is moved there, behind all that come before it. Takes linear time.
template <class Before>
size_t Sampler::find_cutoff(std::span<Candidate> candidates, double share, Before before) const {
  double missing = share * weight_of(candidates);
  std::span<Candidate> range = candidates;
  while (range.size() > 1) {
    const std::span front = range.first(range.size() / 2);
    std::nth_element(range.begin(), range.begin() + std::ssize(front), range.end(), before);
    if (const double weight = weight_of(front); weight >= missing) {
      range = front;
    } else {
      missing -= weight;
      range = range.subspan(front.size());
    }
  }
  return size_t(range.data() - candidates.data());
}

double Sampler::weight_of(std::span<const Candidate> candidates) const {
  double sum = 0;
  for (const Candidate& candidate : candidates) sum += weights_[size_t(candidate.id)];
  return sum;
}

// Returns a heap with the least likely of them in front.
std::span<Sampler::Candidate> Sampler::gather_likeliest(const float* logits, int32_t count) {
  const std::span heap(candidates_.data(), size_t(count));
  for (int32_t id = 0; id < count; ++id) heap[size_t(id)] = {logits[id], id};
  std::make_heap(heap.begin(), heap.end());
  const float* const end = logits + vocab_size_;
  const auto beats_front = [&](float logit) { return logit > heap.front().logit; };
  for (const float* next = logits + count; (next = std::find_if(next, end, beats_front)) != end;
       ++next) {
    std::pop_heap(heap.begin(), heap.end());
    heap.back() = {*next, int32_t(next - logits)};
    std::push_heap(heap.begin(), heap.end());
  }
  return heap;
}

double Sampler::total_weight() const {
  return std::accumulate(block_sums_.begin(), block_sums_.end(), 0.0);
}

void Sampler::report(const SampleRow& row, Index index, const float* logits,
                     const StepOutput& output) {
  const Peak peak = kernels_.find_peak(logits, num_blocks_);
  if (!is_usable(peak)) {
    output.logprobs[index] = NAN;
    return;
  }
  kernels_.exponentiate(logits, num_blocks_, peak.value, 1.0f, -kInfinity, weights_.data(),
                        block_sums_.data());
  const auto log_total = float(std::log(total_weight()));
  const auto logprob_of = [&](float logit) { return (logit - peak.value) - log_total; };

  const int32_t token_id = output.token_ids[index];
  const float logit = logits[token_id];
  output.logprobs[index] = logprob_of(logit);
  output.ranks[index] = int32_t(
      1 + std::count_if(logits, logits + token_id, [=](float other) { return other >= logit; }) +
      std::count_if(logits + token_id, logits + vocab_size_,
                    [=](float other) { return other > logit; }));
  if (row.num_top == 0) return;

  const std::span<Candidate> top = gather_likeliest(logits, row.num_top);
  std::sort_heap(top.begin(), top.end());
  for (Index i = 0; i < row.num_top; ++i) {
    output.top_ids[index * output.max_top + i] = top[size_t(i)].id;
    output.top_logprobs[index * output.max_top + i] = logprob_of(top[size_t(i)].logit);
  }
}

}  // namespace tokenmill
