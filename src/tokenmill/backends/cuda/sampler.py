"""The end of a step: logits for the sampled rows, then tokens. Logits never leave the GPU."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike

from tokenmill.backends.base import Masks, SamplingBatch, StepOutput
from tokenmill.backends.cuda.device import Device, Words
from tokenmill.backends.cuda.input_buffers import ALIGNMENT_WORDS, bucket_for
from tokenmill.backends.cuda.kernels import sampler as kernels
from tokenmill.backends.cuda.kernels.common import divide_up
from tokenmill.backends.cuda.kernels.penalties import GENERATED, IN_PROMPT, adjust
from tokenmill.backends.cuda.kernels.sample_rows import TOKEN_ID, read_results, result_words
from tokenmill.backends.cuda.kernels.scatter import scatter
from tokenmill.backends.cuda.sharding import Rank

MAX_LOGIT_ROWS = 256  # that exist at a time

# From some rows of a pass, and their ids, to this GPU's share of their logits.
Projection = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Sampler:
    def __init__(
        self, gpu: Device, rank: Rank, vocab_size: int, num_slots: int, held_rows: torch.Tensor
    ) -> None:
        """`held_rows` has space for the largest step's input to the head."""
        self.sampled_ids = held_rows.new_zeros(len(held_rows), dtype=torch.int32)  # the last step's
        self._gpu = gpu
        self._rank = rank
        self._vocab_size = vocab_size
        self._held_rows = held_rows
        self._slot_words = self.sampled_ids.new_zeros(num_slots, 2, vocab_size)  # bias, counts
        self._is_adjusted = np.zeros(num_slots, bool)  # whether a slot's words may not be zeros

    def hold(self, rows: torch.Tensor, project: Projection) -> None:
        """Ends a pass. Its own memory is the next graph's too, so the rows are copied."""
        self._held_rows[: len(rows)] = rows
        self._project = project

    def run(self, batch: SamplingBatch, masks: Masks | None) -> Callable[[], StepOutput]:
        """Returns at once, with a function that waits for the output."""
        if batch.resets or len(batch.generated):
            self._update_slots(batch)
        samples = batch.rows
        shape = len(samples), result_words(samples["num_top"].max(initial=0))
        results = self.sampled_ids.new_zeros(shape)
        if len(samples):
            self._sample(batch, masks, results)
            self.sampled_ids[: len(samples)] = results[:, TOKEN_ID.value]
        read = self._gpu.download(results)
        return lambda: read_results(read(), samples)

    def _update_slots(self, batch: SamplingBatch) -> None:
        """A bias is added to zeros as an integer, which leaves its bits."""
        slots, ids = batch.generated.T
        changes: list[tuple[ArrayLike, ...]] = [(2 * slots + 1, ids, GENERATED)]
        for slot, bias_ids, bias_values, prompt_ids in batch.resets:
            if self._is_adjusted[slot]:
                self._slot_words[slot].zero_()
                self._is_adjusted[slot] = False
            changes.append((2 * slot, bias_ids, bias_values.view(np.int32)))
            changes.append((2 * slot + 1, np.unique(prompt_ids), IN_PROMPT))
        entries = np.concatenate([np.stack(np.broadcast_arrays(*own), 1) for own in changes])
        if len(entries):
            self._is_adjusted[entries[:, 0] // 2] = True
            scatter(self._slot_words, self._gpu.upload(entries), adds=True)

    def _sample(self, batch: SamplingBatch, masks: Masks | None, results: torch.Tensor) -> None:
        samples = batch.rows
        row_ids, sample_words, mask_words, listed_ids = self._upload(
            np.pad(samples["row"], (0, MAX_LOGIT_ROWS)),
            samples.view(np.int32),
            np.empty(0, np.int32) if masks is None else masks.view(np.int32).ravel(),
            batch.listed_ids,
        )
        sample_words = sample_words.view(len(samples), -1)
        is_listed = masks is not None or len(batch.listed_ids) > 0
        for first in range(0, len(samples), MAX_LOGIT_ROWS):
            own = slice(first, first + MAX_LOGIT_ROWS)
            count, words = len(samples[own]), sample_words[own]
            # Padded, so that no tile is used that has not been compiled.
            logits = adjusted = self.compute_logits(row_ids[first:][: bucket_for(count)])[:count]
            if is_listed or self._is_adjusted[samples["slot"][own]].any():
                own_masks = mask_words if masks is None else mask_words[first * masks.shape[1] :]
                adjusted = adjust(logits, words, own_masks, listed_ids, self._slot_words)
            kernels.choose(adjusted, words, results[own])
            if samples["wants_logprobs"][own].any():
                kernels.score(logits, words, results[own])

    def compute_logits(self, row_ids: torch.Tensor) -> torch.Tensor:
        """Of the latest pass."""
        logits = self._project(self._held_rows.index_select(0, row_ids), row_ids)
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
