"""Passes over one row of logits, by one program. Nothing is sorted, and nothing is written.

`row` is (pointer, size). `kept` is (peak, 1 / temperature, cut, last id, mean, farthest). A token
has weight if its logit is above the cut, or at it with an id up to the last, and is no farther from
the mean than that.
"""

import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import INFINITY, LARGEST

# What tokens are ordered by, highest first, and what is added up along that order.
LOGIT_AND_COUNT, LOGIT_AND_WEIGHT, NEARNESS_AND_WEIGHT = map(tl.constexpr, range(3))


@triton.jit
def find_peak(row, BLOCK: tl.constexpr):
    """The highest logit and its lowest id. A NaN counts as infinite, which is as unusable."""
    logits, size = row
    peaks, firsts = tl.full((BLOCK,), -INFINITY, tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(logits + ids, ids < size, -INFINITY)
        values = tl.where(values == values, values, INFINITY)
        firsts = tl.where(values > peaks, first, firsts)
        peaks = tl.maximum(peaks, values)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, firsts + tl.arange(0, BLOCK), size))


@triton.jit
def read_block(row, kept, first, BY: tl.constexpr, BLOCK: tl.constexpr):
    """The ids, keys and masses of the tokens from `first` on. Those left out have no mass."""
    logits, size = row
    peak, sharpness, cut, last_id, mean, farthest = kept
    ids = first + tl.arange(0, BLOCK)
    values = tl.load(logits + ids, ids < size, -INFINITY)
    if BY == LOGIT_AND_COUNT:
        return ids, tl.maximum(values, -LARGEST), tl.where(ids < size, 1.0, 0.0)
    else:
        distances = tl.abs(values - mean)
        is_kept = ((values > cut) | (values == cut) & (ids <= last_id)) & (distances <= farthest)
        weights = tl.where(is_kept, tl.exp((values - peak) * sharpness), 0.0)
        if BY == NEARNESS_AND_WEIGHT:
            values = -distances
        return ids, values, weights


@triton.jit
def total_weight(row, kept, BLOCK: tl.constexpr):
    totals = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, row[1], BLOCK):
        totals += read_block(row, kept, first, LOGIT_AND_WEIGHT, BLOCK)[2]
    return tl.sum(totals)


@triton.jit
def mean_logit(row, kept, total, BLOCK: tl.constexpr):
    totals = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, row[1], BLOCK):
        _, values, weights = read_block(row, kept, first, LOGIT_AND_WEIGHT, BLOCK)
        totals += tl.where(weights > 0, weights * (values - kept[0]), 0.0)
    return kept[0] + tl.sum(totals) / total


@triton.jit
def _divide_at(row, kept, pivot, BY: tl.constexpr, BLOCK: tl.constexpr):
    """The mass at or above `pivot`, the lowest key there, and the highest key below."""
    totals = tl.full((BLOCK,), 0, tl.float32)
    lowest = tl.full((BLOCK,), INFINITY, tl.float32)
    highest = tl.full((BLOCK,), -INFINITY, tl.float32)
    for first in range(0, row[1], BLOCK):
        _, keys, masses = read_block(row, kept, first, BY, BLOCK)
        totals += tl.where(keys >= pivot, masses, 0.0)
        lowest = tl.minimum(lowest, tl.where((masses > 0) & (keys >= pivot), keys, INFINITY))
        highest = tl.maximum(highest, tl.where((masses > 0) & (keys < pivot), keys, -INFINITY))
    return tl.sum(totals), tl.min(lowest), tl.max(highest)


@triton.jit
def find_cut(row, kept, target, BY: tl.constexpr, BLOCK: tl.constexpr):
    """The key at which the mass reaches `target`, and the mass above that key.

    Bisects, but moves each bound on to the nearest key, so every pass rules out a token.
    """
    low = _divide_at(row, kept, -INFINITY, BY, BLOCK)[1]
    high = kept[0]
    if BY == NEARNESS_AND_WEIGHT:
        high = tl.full((), 0, tl.float32)
    above = tl.full((), 0, tl.float32)
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where((pivot > low) & (pivot < high), pivot, high)
        mass, next_up, next_down = _divide_at(row, kept, pivot, BY, BLOCK)
        is_enough = (mass >= target) & (mass > 0)
        low = tl.where(is_enough, next_up, low)
        high, above = tl.where(is_enough, high, next_down), tl.where(is_enough, above, mass)
    return low, above


@triton.jit
def find_last_token(row, kept, target, BY: tl.constexpr, BLOCK: tl.constexpr):
    """The logit and the id of the token with which the mass reaches `target`."""
    cut, above = find_cut(row, kept, target, BY, BLOCK)
    num_earlier, last_id = 0, 0
    for first in range(0, row[1], BLOCK):
        ids, keys, masses = read_block(row, kept, first, BY, BLOCK)
        is_tied = (keys == cut) & (masses > 0)
        num_tied = tl.sum(is_tied.to(tl.int32))
        if num_tied > 0:
            places = num_earlier + tl.cumsum(is_tied.to(tl.int32), 0) - 1
            is_needed = (places == 0) | (above + places.to(tl.float32) * masses < target)
            last_id = tl.maximum(last_id, tl.max(tl.where(is_tied & is_needed, ids, 0)))
        num_earlier += num_tied
    return cut, last_id


@triton.jit
def locate(row, kept, target, BLOCK: tl.constexpr):
    """Walks the weights until their sum passes `target`. If it never does, the last one wins."""
    first, found = 0, 0
    passed, before = tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)
    while (first < row[1]) & (passed <= target):
        weight = tl.sum(read_block(row, kept, first, LOGIT_AND_WEIGHT, BLOCK)[2])
        found, before = tl.where(weight > 0, first, found), tl.where(weight > 0, passed, before)
        passed += weight.to(tl.float64)
        first += BLOCK
    ids, _, weights = read_block(row, kept, found, LOGIT_AND_WEIGHT, BLOCK)
    is_past = before + tl.cumsum(weights.to(tl.float64), 0) > target
    last_id = tl.max(tl.where(weights > 0, ids, 0))
    return tl.min(tl.where(is_past & (weights > 0), ids, last_id))
