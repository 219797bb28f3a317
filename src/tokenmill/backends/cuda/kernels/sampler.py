"""Chooses tokens and scores them, by the rules and with the noise of csrc/runtime/sampler.cpp."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import INFINITY, LARGEST, launch, power_of_two_from
from tokenmill.backends.cuda.kernels.sample_rows import (
    CHOICE,
    GIVEN_ID,
    IS_GIVEN,
    LOG_TOTAL,
    LOGIT,
    MIN_P,
    NUM_TOP,
    PEAK,
    POSITION,
    RANK,
    SAMPLE_WORDS,
    SEED,
    TEMPERATURE,
    TOKEN_ID,
    TOP,
    TOP_K,
    TOP_P,
    TYPICAL_P,
    WANTS_LOGPROBS,
    load_float,
    store_float,
)
from tokenmill.backends.cuda.kernels.vocabulary import (
    LOGIT_AND_COUNT,
    LOGIT_AND_WEIGHT,
    NEARNESS_AND_WEIGHT,
    find_cut,
    find_last_token,
    find_peak,
    locate,
    mean_logit,
    read_block,
    total_weight,
)

_MAX_BLOCK = 4096
_NAN_BITS = tl.constexpr(0x7FC00000)


def choose(logits: torch.Tensor, samples: torch.Tensor, results: torch.Tensor) -> None:
    """Fills in the token ids, from logits that have been adjusted."""
    _launch_per_sample(_choose, logits, samples, results)


def score(logits: torch.Tensor, samples: torch.Tensor, results: torch.Tensor) -> None:
    """Fills in the rest, for the samples that want it, from the raw logits."""
    _launch_per_sample(_score, logits, samples, results)


def _launch_per_sample(kernel, logits, samples, results):
    num_samples, size = logits.shape
    block = min(_MAX_BLOCK, max(256, power_of_two_from(size)))
    arguments = logits, samples, results, results.shape[1], size
    launch(kernel, (num_samples,), *arguments, BLOCK=block, num_warps=block // 256)


_per_sample = triton.jit(
    do_not_specialize=["result_words"], do_not_specialize_on_alignment=["samples", "results"]
)


@_per_sample
def _choose(logits, samples, results, result_words, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    sample, result = samples + index * SAMPLE_WORDS, results + index * result_words
    row = (logits + index * size, size)
    token_id = tl.load(sample + GIVEN_ID)
    if tl.load(sample + IS_GIVEN) == 0:
        peak, best_id = find_peak(row, BLOCK)
        if tl.abs(peak) == INFINITY:
            tl.store(result + LOGIT, _NAN_BITS)
        elif load_float(sample + TEMPERATURE) > 0:
            token_id = _draw(row, sample, peak, BLOCK)
        else:
            token_id = best_id
    tl.store(result + TOKEN_ID, token_id)


@triton.jit
def _draw(row, sample, peak, BLOCK: tl.constexpr):
    """Temperature, min_p, top_k, top_p and typical_p, in that order.

    Alone, top_p needs no search. A drawn token is inside the nucleus just if the tokens likelier
    than it weigh less than top_p. If they do not, the nucleus is among them, as is the next draw.
    """
    temperature, min_p = load_float(sample + TEMPERATURE), load_float(sample + MIN_P)
    top_k, top_p = tl.load(sample + TOP_K), load_float(sample + TOP_P)
    typical_p = load_float(sample + TYPICAL_P)
    sharpness = tl.minimum(1 / temperature, LARGEST)
    cut = tl.where(min_p > 0, tl.minimum(peak + temperature * tl.log(min_p), peak), -INFINITY)
    last_id = tl.full((), 1 << 30, tl.int32)
    mean, farthest = peak, tl.full((), INFINITY, tl.float32)

    if (top_k > 0) & (top_k < row[1]):
        kept = (peak, sharpness, cut, last_id, mean, farthest)
        top_cut, top_id = find_last_token(row, kept, top_k.to(tl.float32), LOGIT_AND_COUNT, BLOCK)
        cut, last_id = tl.maximum(cut, top_cut), tl.where(top_cut >= cut, top_id, last_id)
    total = total_weight(row, (peak, sharpness, cut, last_id, mean, farthest), BLOCK)
    if typical_p < 1:
        if top_p < 1:
            kept = (peak, sharpness, cut, last_id, mean, farthest)
            cut, last_id = find_last_token(row, kept, top_p * total, LOGIT_AND_WEIGHT, BLOCK)
            total = total_weight(row, (peak, sharpness, cut, last_id, mean, farthest), BLOCK)
        # Surprise is nearest to the entropy where the logit is nearest to the mean logit.
        mean = mean_logit(row, (peak, sharpness, cut, last_id, mean, farthest), total, BLOCK)
        kept = (peak, sharpness, cut, last_id, mean, farthest)
        farthest = -find_cut(row, kept, typical_p * total, NEARNESS_AND_WEIGHT, BLOCK)[0]
        total = total_weight(row, (peak, sharpness, cut, last_id, mean, farthest), BLOCK)

    nucleus = top_p * total
    token_id, attempt = 0, tl.full((), 0, tl.int32)
    while total > 0:
        target = _uniform_noise(sample, attempt) * total.to(tl.float64)
        token_id = locate(row, (peak, sharpness, cut, last_id, mean, farthest), target, BLOCK)
        total = tl.full((), 0, tl.float32)
        if (top_p < 1) & (typical_p >= 1):
            cut, last_id = tl.load(row[0] + token_id), token_id - 1
            total = total_weight(row, (peak, sharpness, cut, last_id, mean, farthest), BLOCK)
            total = tl.where(total < nucleus, 0.0, total)
        attempt += 1
    return token_id


@triton.jit
def _uniform_noise(sample, attempt):
    """In [0, 1). A function of the request alone."""
    seed = _join(tl.load(sample + SEED + 1), tl.load(sample + SEED))
    counter = _join(-1 - tl.load(sample + CHOICE), -1 - tl.load(sample + POSITION))
    bits = _mix(_mix(_mix(seed) ^ _mix(counter)) + attempt.to(tl.uint64))
    return (bits >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def _join(high, low):
    return high.to(tl.uint64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.uint64)


@triton.jit
def _mix(bits):
    """The output function of SplitMix64."""
    bits += 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


@_per_sample
def _score(logits, samples, results, result_words, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    sample, result = samples + index * SAMPLE_WORDS, results + index * result_words
    row = (logits + index * size, size)
    if (tl.load(sample + WANTS_LOGPROBS) == 0) | (tl.load(result + LOGIT) == _NAN_BITS):
        return
    peak = find_peak(row, BLOCK)[0]
    if tl.abs(peak) == INFINITY:
        tl.store(result + LOGIT, _NAN_BITS)
        return

    token_id = tl.load(result + TOKEN_ID)
    logit = tl.load(row[0] + token_id)
    everything = (peak, 1.0, -INFINITY, size, peak, INFINITY)
    totals, likelier = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, size, BLOCK):
        ids, values, weights = read_block(row, everything, first, LOGIT_AND_WEIGHT, BLOCK)
        totals += weights
        likelier += ((values > logit) | (values == logit) & (ids < token_id)).to(tl.int32)
    tl.store(result + RANK, 1 + tl.sum(likelier))
    store_float(result + LOGIT, logit)
    store_float(result + PEAK, peak)
    store_float(result + LOG_TOTAL, tl.log(tl.sum(totals)))
    num_top = tl.load(sample + NUM_TOP)
    if num_top > 0:
        _list_likeliest(row, everything, num_top, result + TOP, BLOCK)


@triton.jit
def _list_likeliest(row, kept, count, output, BLOCK: tl.constexpr):
    cut, last_id = find_last_token(row, kept, count.to(tl.float32), LOGIT_AND_COUNT, BLOCK)
    num_listed = 0
    for first in range(0, row[1], BLOCK):
        ids, keys, _ = read_block(row, kept, first, LOGIT_AND_COUNT, BLOCK)
        is_listed = (keys > cut) | (keys == cut) & (ids <= last_id)
        entries = output + 2 * (num_listed + tl.cumsum(is_listed.to(tl.int32), 0) - 1)
        tl.store(entries, ids, is_listed)
        tl.store(
            entries + 1, tl.load(row[0] + ids, is_listed).to(tl.int32, bitcast=True), is_listed
        )
        num_listed += tl.sum(is_listed.to(tl.int32))
