"""Applies masks, bias, bans and penalties, to a copy: logprobs come from the raw logits."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import INFINITY, LARGEST, divide_up, launch
from tokenmill.backends.cuda.kernels.sample_rows import (
    BANNED_END,
    BANNED_START,
    DRAFTS_END,
    DRAFTS_START,
    FREQUENCY_PENALTY,
    IS_MASKED,
    PRESENCE_PENALTY,
    REPETITION_PENALTY,
    SAMPLE_WORDS,
    SLOT,
    load_float,
)

# What a token's count grows by. So it is odd for one of the prompt, and 0 for one never seen.
IN_PROMPT, GENERATED = 1, 2
_BLOCK = 2048


def adjust(
    logits: torch.Tensor,
    samples: torch.Tensor,
    masks: torch.Tensor,
    listed_ids: torch.Tensor,
    slot_words: torch.Tensor,
) -> torch.Tensor:
    """All but `logits` are 32-bit words. `masks` has a row for each sample, if any is masked.

    `slot_words` is [slot, bias or count, token].
    """
    adjusted, (num_samples, size) = torch.empty_like(logits), logits.shape
    tensors = logits, samples, masks, listed_ids, slot_words, adjusted
    launch(_adjust, (num_samples, divide_up(size, _BLOCK)), *tensors, size, BLOCK=_BLOCK)
    return adjusted


@triton.jit(do_not_specialize_on_alignment=["samples", "masks", "listed_ids"])
def _adjust(logits, samples, masks, listed_ids, slot_words, adjusted, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    sample = samples + index * SAMPLE_WORDS
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_token = ids < size
    slot_words += tl.load(sample + SLOT).to(tl.int64) * 2 * size + ids

    is_masked = ids < tl.where(tl.load(sample + IS_MASKED) != 0, size, 0)
    words = tl.load(masks + index * ((size + 31) // 32) + ids // 32, is_masked, -1)
    values = tl.load(logits + index * size + ids, is_token)
    values = tl.where(words >> ids % 32 & 1 != 0, values, -INFINITY)
    values += tl.load(slot_words, is_token).to(tl.float32, bitcast=True)
    num_bans = _count_listed(ids, listed_ids, sample + BANNED_START, sample + BANNED_END)
    values += tl.where(num_bans > 0, -INFINITY, 0.0)

    num_drafts = _count_listed(ids, listed_ids, sample + DRAFTS_START, sample + DRAFTS_END)
    counts = tl.load(slot_words + size, is_token) + 2 * num_drafts
    repetition = load_float(sample + REPETITION_PENALTY)
    penalized = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    penalized -= load_float(sample + FREQUENCY_PENALTY) * (counts >> 1).to(tl.float32)
    penalized -= tl.where(counts > 1, load_float(sample + PRESENCE_PENALTY), 0.0)
    penalized = tl.minimum(tl.maximum(penalized, -LARGEST), LARGEST)
    values = tl.where((counts != 0) & (tl.abs(values) < INFINITY), penalized, values)
    tl.store(adjusted + index * size + ids, values, is_token)


@triton.jit
def _count_listed(ids, listed_ids, start_word, end_word):
    counts = tl.full(ids.shape, 0, tl.int32)
    for place in range(tl.load(start_word), tl.load(end_word)):
        counts += (ids == tl.load(listed_ids + place)).to(tl.int32)
    return counts
