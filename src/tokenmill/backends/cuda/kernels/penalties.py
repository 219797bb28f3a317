"""Applies masks, bias and penalties, to a copy: logprobs come from the raw logits."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import INFINITY, LARGEST, launch
from tokenmill.backends.cuda.kernels.sample_rows import (
    BIAS_END,
    BIAS_START,
    FREQUENCY_PENALTY,
    HISTORY_END,
    HISTORY_START,
    IS_MASKED,
    OUTPUT_START,
    PRESENCE_PENALTY,
    REPETITION_PENALTY,
    SAMPLE_WORDS,
    load_float,
)

_BLOCK = tl.constexpr(8192)
_LISTED = tl.constexpr(1024)  # ids at a time


def adjust(
    logits: torch.Tensor,
    samples: torch.Tensor,
    masks: torch.Tensor,
    history_ids: torch.Tensor,
    bias_ids: torch.Tensor,
    bias_values: torch.Tensor,
) -> torch.Tensor:
    """All but `logits` are 32-bit words. `masks` has a row for each sample, if any is masked."""
    adjusted = torch.empty_like(logits)
    counts = torch.empty_like(logits, dtype=torch.int32)
    tensors = logits, samples, masks, history_ids, bias_ids, bias_values, counts, adjusted
    launch(_adjust, (len(logits),), *tensors, logits.shape[1], num_warps=16)
    return adjusted


@triton.jit(do_not_specialize_on_alignment=["samples", "masks"])
def _adjust(logits, samples, masks, history, bias_ids, bias_values, counts, adjusted, size):
    index = tl.program_id(0).to(tl.int64)
    sample = samples + index * SAMPLE_WORDS
    logits += index * size
    counts += index * size
    adjusted += index * size
    masks += index * ((size + 31) // 32)

    masked_size = tl.where(tl.load(sample + IS_MASKED) != 0, size, 0)
    for first in range(0, size, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        words = tl.load(masks + ids // 32, ids < masked_size, -1)
        values = tl.load(logits + ids, ids < size)
        is_allowed = words >> ids % 32 & 1 != 0
        tl.store(adjusted + ids, tl.where(is_allowed, values, -INFINITY), ids < size)
    tl.debug_barrier()

    # An id is listed twice only to rule it out, and minus infinity wins in any order.
    bias_end = tl.load(sample + BIAS_END)
    for first in range(tl.load(sample + BIAS_START), bias_end, _LISTED):
        places = first + tl.arange(0, _LISTED)
        biased = tl.load(bias_ids + places, places < bias_end, 0)
        bias = tl.load(bias_values + places, places < bias_end, 0).to(tl.float32, bitcast=True)
        tl.atomic_add(adjusted + biased, bias, places < bias_end, sem="relaxed")
    _penalize(adjusted, sample, history, counts)


@triton.jit
def _penalize(logits, sample, history, counts):
    """A token's count is 1 plus twice the times it was generated. One occurrence takes it."""
    start, end = tl.load(sample + HISTORY_START), tl.load(sample + HISTORY_END)
    for first in range(start, end, _LISTED):
        places = first + tl.arange(0, _LISTED)
        tl.store(counts + tl.load(history + places, places < end, 0), 1, places < end)
    tl.debug_barrier()
    for first in range(tl.load(sample + OUTPUT_START), end, _LISTED):
        places = first + tl.arange(0, _LISTED)
        ids = tl.load(history + places, places < end, 0)
        tl.atomic_add(counts + ids, 2, places < end, sem="relaxed")
    tl.debug_barrier()

    repetition = load_float(sample + REPETITION_PENALTY)
    frequency, presence = (
        load_float(sample + FREQUENCY_PENALTY),
        load_float(sample + PRESENCE_PENALTY),
    )
    for first in range(start, end, _LISTED):
        places = first + tl.arange(0, _LISTED)
        ids = tl.load(history + places, places < end, 0)
        count = tl.atomic_xchg(counts + ids, 0, places < end, sem="relaxed")
        is_taken = (places < end) & (count != 0)
        old = tl.load(logits + ids, is_taken, 0.0)
        new = tl.where(old > 0, tl.div_rn(old, repetition), old * repetition)
        new = new - frequency * (count >> 1).to(tl.float32) - tl.where(count > 1, presence, 0.0)
        new = tl.minimum(tl.maximum(new, -LARGEST), LARGEST)
        tl.store(logits + ids, new, is_taken & (tl.abs(old) < INFINITY))
