#include "runtime/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "runtime/memory.h"

namespace tokenmill {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max();

// Tokens are binned by their distance below the peak, so that only one bin needs sorting.
constexpr Index kNumBins = 1024;
constexpr float kBinsPerNat = 32;

// The output function of SplitMix64.
uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15u;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

// In [0, 1). A function of the request alone, so it needs no state and no batch can change it.
double uniform_noise(const Pick& pick) {
  const uint64_t counter = uint64_t(uint32_t(pick.choice)) << 32 | uint32_t(pick.position);
  return double(mix(mix(pick.seed) ^ mix(~counter)) >> 11) * 0x1p-53;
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

}  // namespace

Sampler::Sampler(const KernelSet& kernels, Index vocab_size)
    : kernels_(kernels),
      vocab_size_(vocab_size),
      num_blocks_(divide_up(vocab_size, kBlock)),
      adjusted_(size_t(num_blocks_ * kBlock)),
      weights_(adjusted_.size()),
      block_sums_(size_t(num_blocks_)),
      counts_(size_t(vocab_size)),
      candidates_(size_t(vocab_size + 1)) {}

void Sampler::run(const Step& step, Index pick_index, float* logits, const StepOutput& output) {
  const Pick& pick = step.picks[size_t(pick_index)];
  std::fill(logits + vocab_size_, logits + num_blocks_ * kBlock, -kInfinity);
  output.token_ids[pick_index] = pick.given_id;
  output.logprobs[pick_index] = 0;
  if (!pick.is_given) {
    const float* adjusted = adjust(step, pick_index, logits);
    const Peak peak = kernels_.find_peak(adjusted, num_blocks_);
    if (!is_usable(peak)) {
      output.logprobs[pick_index] = NAN;
      return;
    }
    output.token_ids[pick_index] =
        pick.temperature > 0 ? draw(pick, adjusted, peak.value) : peak.index;
  }
  if (pick.wants_logprobs) report(pick, pick_index, logits, output);
}

// Applies bias, penalties and the mask, to a copy: logprobs come from the raw logits.
const float* Sampler::adjust(const Step& step, Index pick_index, const float* logits) {
  const Pick& pick = step.picks[size_t(pick_index)];
  if (pick.bias_start == pick.bias_end && pick.history_start == pick.history_end &&
      !pick.is_masked) {
    return logits;
  }
  float* adjusted = adjusted_.data();
  std::copy_n(logits, adjusted_.size(), adjusted);
  for (auto i = size_t(pick.bias_start); i < size_t(pick.bias_end); ++i) {
    adjusted[step.bias_ids[i]] += step.bias_values[i];
  }
  penalize(step, pick);
  if (pick.is_masked) {
    const uint32_t* mask = step.masks.data() + pick_index * divide_up(vocab_size_, 32);
    for (Index id = 0; id < vocab_size_; ++id) {
      if (!(mask[id / 32] >> id % 32 & 1)) adjusted[id] = -kInfinity;
    }
  }
  return adjusted;
}

void Sampler::penalize(const Step& step, const Pick& pick) {
  const int32_t* history = step.history_ids.data();
  int32_t* counts = counts_.data();
  // One more than the times generated, for any token in the prompt or the output.
  for (Index i = pick.history_start; i < pick.history_end; ++i) {
    counts[history[i]] = std::max(counts[history[i]], 1) + (i >= pick.output_start);
  }
  for (Index i = pick.history_start; i < pick.history_end; ++i) {
    const int32_t num_generated = std::exchange(counts[history[i]], 0) - 1;
    float& logit = adjusted_[size_t(history[i])];
    if (num_generated < 0 || !std::isfinite(logit)) continue;
    logit = logit > 0 ? logit / pick.repetition_penalty : logit * pick.repetition_penalty;
    logit -= pick.frequency_penalty * float(num_generated);
    if (num_generated > 0) logit -= pick.presence_penalty;
    logit = std::clamp(logit, -kLargest, kLargest);
  }
}

// Temperature, min_p, top_k and top_p, in that order; then one draw along the token ids.
int32_t Sampler::draw(const Pick& pick, const float* logits, float peak) {
  const float scale = 1.0f / pick.temperature;
  const float floor = pick.min_p > 0 ? peak + pick.temperature * std::log(pick.min_p) : -kInfinity;
  kernels_.exponentiate(logits, num_blocks_, peak, scale, floor, weights_.data(),
                        block_sums_.data());
  if (pick.top_k > 0 && pick.top_k < vocab_size_) {
    keep_likeliest(logits, peak, scale, Measure::count, pick.top_k);
  }
  if (pick.top_p < 1)
    keep_likeliest(logits, peak, scale, Measure::mass, pick.top_p * total_weight());
  double target = uniform_noise(pick) * total_weight();
  const Index first = locate(block_sums_.data(), num_blocks_, target) * kBlock;
  return int32_t(first + locate(weights_.data() + first, kBlock, target));
}

// Zeroes the weights of all but the fewest likeliest tokens whose measure reaches `wanted`.
void Sampler::keep_likeliest(const float* logits, float peak, float scale, Measure measure,
                             double wanted) {
  float* weights = weights_.data();
  float* block_sums = block_sums_.data();
  // Tokens lighter than this together weigh less than what top_p drops, so it drops them all.
  const float negligible =
      measure == Measure::mass ? float((total_weight() - wanted) / double(2 * vocab_size_)) : 0.0f;
  Candidate* candidates = candidates_.data();
  Candidate* end = candidates;
  for (Index block = 0; block < num_blocks_; ++block) {
    if (block_sums[block] <= negligible) continue;
    for (Index id = block * kBlock; id < (block + 1) * kBlock; ++id) {
      *end = {logits[id], int32_t(id)};
      end += weights[id] > negligible;
    }
  }

  const auto size_of = [&](Candidate c) { return measure == Measure::mass ? weights[c.id] : 1.0f; };
  const auto bin_of = [&](Candidate c) {
    return size_t(int32_t(std::min((peak - c.logit) * scale * kBinsPerNat, float{kNumBins - 1})));
  };
  std::array<double, kNumBins> bins{};
  for (const Candidate* c = candidates; c < end; ++c) bins[bin_of(*c)] += size_of(*c);
  size_t last_bin = 0;
  double reached = 0;
  while (last_bin < kNumBins - 1 && reached + bins[last_bin] < wanted) reached += bins[last_bin++];

  Candidate* last_bin_end = candidates;
  for (const Candidate* c = candidates; c < end; ++c) {
    if (bin_of(*c) == last_bin) *last_bin_end++ = *c;
  }
  if (last_bin_end == candidates) return;  // fewer tokens are left than were wanted
  std::sort(candidates, last_bin_end);
  const Candidate* last = candidates;
  while ((reached += size_of(*last)) < wanted && last + 1 < last_bin_end) ++last;

  // Recomputing is quicker than zeroing one by one, but brings back every tie with the last token.
  kernels_.exponentiate(logits, num_blocks_, peak, scale, last->logit, weights, block_sums);
  for (Index block = last->id / kBlock; block < num_blocks_; ++block) {
    const Index first = block * kBlock;
    if (block_sums[block] == 0 || !std::count(logits + first, logits + first + kBlock, last->logit))
      continue;
    for (Index id = std::max(first, last->id + Index{1}); id < first + kBlock; ++id) {
      if (logits[id] == last->logit) weights[id] = 0;
    }
    block_sums[block] = std::accumulate(weights + first, weights + first + kBlock, 0.0f);
  }
}

double Sampler::total_weight() const {
  return std::accumulate(block_sums_.begin(), block_sums_.end(), 0.0);
}

void Sampler::report(const Pick& pick, Index pick_index, const float* logits,
                     const StepOutput& output) {
  const Peak peak = kernels_.find_peak(logits, num_blocks_);
  if (!is_usable(peak)) {
    output.logprobs[pick_index] = NAN;
    return;
  }
  kernels_.exponentiate(logits, num_blocks_, peak.value, 1.0f, -kInfinity, weights_.data(),
                        block_sums_.data());
  const auto log_total = float(std::log(total_weight()));
  const auto logprob_of = [&](float logit) { return (logit - peak.value) - log_total; };

  const int32_t token_id = output.token_ids[pick_index];
  const float logit = logits[token_id];
  output.logprobs[pick_index] = logprob_of(logit);
  output.ranks[pick_index] = int32_t(
      1 + std::count_if(logits, logits + token_id, [=](float other) { return other >= logit; }) +
      std::count_if(logits + token_id, logits + vocab_size_,
                    [=](float other) { return other > logit; }));
  if (pick.num_top == 0) return;

  // A heap of the best so far, the worst of them on top.
  Candidate* top = candidates_.data();
  Candidate* top_end = top + pick.num_top;
  for (int32_t id = 0; id < pick.num_top; ++id) top[id] = {logits[id], id};
  std::make_heap(top, top_end);
  for (int32_t id = pick.num_top; id < vocab_size_; ++id) {
    if (logits[id] <= top->logit) continue;
    std::pop_heap(top, top_end);
    top_end[-1] = {logits[id], id};
    std::push_heap(top, top_end);
  }
  std::sort_heap(top, top_end);
  for (Index i = 0; i < pick.num_top; ++i) {
    output.top_ids[pick_index * output.max_top + i] = top[i].id;
    output.top_logprobs[pick_index * output.max_top + i] = logprob_of(top[i].logit);
  }
}

}  // namespace tokenmill
