"""The end of a step: logits for the picked rows, and the picks. Logits never leave the GPU."""

import itertools
from collections.abc import Callable

import numpy as np
import torch

from tokenmill.backends.base import Masks, SamplingBatch, StepOutput
from tokenmill.backends.cuda.device import Device, Words
from tokenmill.backends.cuda.input_buffers import ALIGNMENT_WORDS, bucket_for
from tokenmill.backends.cuda.kernels import sampler as kernels
from tokenmill.backends.cuda.kernels.common import divide_up
from tokenmill.backends.cuda.kernels.formats import PackedMatrices
from tokenmill.backends.cuda.kernels.matmul import matmul
from tokenmill.backends.cuda.kernels.penalties import adjust
from tokenmill.backends.cuda.kernels.sample_rows import TOKEN_ID, read_results, result_words
from tokenmill.backends.cuda.sharding import Rank

MAX_LOGIT_ROWS = 256  # that exist at a time


class Sampler:
    def __init__(self, gpu: Device, rank: Rank, vocab_size: int, held_rows: torch.Tensor) -> None:
        """`held_rows` has room for the largest step's input to the head."""
        self.sampled_ids = held_rows.new_zeros(len(held_rows), dtype=torch.int32)  # the last step's
        self._gpu = gpu
        self._rank = rank
        self._vocab_size = vocab_size
        self._held_rows = held_rows

    def hold(self, rows: torch.Tensor, head: PackedMatrices, soft_cap: float | None) -> None:
        """Ends a pass. Its own memory is the next graph's too, so the rows are copied."""
        self._held_rows[: len(rows)] = rows
        self._head, self._soft_cap = head, float(soft_cap) if soft_cap else None

    def run(self, step: SamplingBatch, masks: Masks | None) -> Callable[[], StepOutput]:
        """Returns at once, with a function that waits for the output."""
        picks = step.picks
        shape = len(picks), result_words(picks["num_top"].max(initial=0))
        results = self.sampled_ids.new_zeros(shape)
        if len(picks):
            self._pick(step, masks, results)
            self.sampled_ids[: len(picks)] = results[:, TOKEN_ID.value]
        read = self._gpu.download(results)
        return lambda: read_results(read(), picks)

    def _pick(self, step: SamplingBatch, masks: Masks | None, results: torch.Tensor) -> None:
        picks = step.picks
        row_ids, sample_words, mask_words, *lists = self._upload(
            np.pad(picks["row"], (0, MAX_LOGIT_ROWS)),
            picks.view(np.int32),
            np.empty(0, np.int32) if masks is None else masks.view(np.int32).ravel(),
            step.history_ids,
            step.bias_ids,
            step.bias_values.view(np.int32),
        )
        sample_words = sample_words.view(len(picks), -1)
        needs_adjusting = masks is not None or len(step.history_ids) or len(step.bias_ids)
        for first in range(0, len(picks), MAX_LOGIT_ROWS):
            own = slice(first, first + MAX_LOGIT_ROWS)
            count = len(picks[own])
            # Padded, so that no tile is used that has not been compiled.
            logits = adjusted = self._compute_logits(row_ids[first:][: bucket_for(count)])[:count]
            if needs_adjusting:
                own_masks = mask_words if masks is None else mask_words[first * masks.shape[1] :]
                adjusted = adjust(logits, sample_words[own], own_masks, *lists)
            kernels.choose(adjusted, sample_words[own], results[own])
            if picks[own]["wants_logprobs"].any():
                kernels.score(logits, sample_words[own], results[own])

    def _compute_logits(self, row_ids: torch.Tensor) -> torch.Tensor:
        rows = self._held_rows.index_select(0, row_ids)
        logits = matmul(rows, self._head, soft_cap=self._soft_cap)
        if self._rank.count == 1:
            return logits
        missing = divide_up(self._vocab_size, self._rank.count) - logits.shape[1]
        shares = self._rank.gather(torch.nn.functional.pad(logits, (0, missing)))
        return shares.transpose(0, 1).flatten(1)[:, : self._vocab_size].contiguous()

    def _upload(self, *arrays: Words) -> list[torch.Tensor]:
        """In one transfer."""
        sizes = (divide_up(len(array), ALIGNMENT_WORDS) * ALIGNMENT_WORDS for array in arrays)
        *starts, end = itertools.accumulate(sizes, initial=0)
        words = np.empty(end, np.int32)
        for start, array in zip(starts, arrays, strict=True):
            words[start : start + len(array)] = array
        uploaded = self._gpu.upload(words)
        return [uploaded[at : at + len(array)] for at, array in zip(starts, arrays, strict=True)]
