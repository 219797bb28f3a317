"""The native sampler, which keeps each slot's bias and penalty counts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.base import Floats, Masks, SamplingBatch, StepOutput
from tokenmill.backends.cpu import _native

_NO_MASKS = np.empty(0, np.uint32)


class LogitsSampler:
    """For a backend that computes its logits elsewhere."""

    def __init__(self, vocab_size: int, num_slots: int, kernel_set: str | None = None) -> None:
        kernel_set = kernel_set or _native.usable_kernel_sets()[0]
        self._sampler = _native.BatchSampler(kernel_set, 1, vocab_size, num_slots)

    def sample(self, logits: Floats, batch: SamplingBatch, masks: Masks | None) -> StepOutput:
        """`logits` is [sample, vocab_size]."""
        arrays, output = prepare_sampling(self._sampler, batch, masks)
        self._sampler.run(logits, *arrays)
        return output


def prepare_sampling(
    sampler: _native.BatchSampler, batch: SamplingBatch, masks: Masks | None
) -> tuple[tuple[NDArray[Any], ...], StepOutput]:
    """Resets slots. Returns a native `run`'s last arguments, and the output that it will fill."""
    for reset in batch.resets:
        sampler.reset_slot(*reset)
    rows = batch.rows
    top_shape = len(rows), max(rows["num_top"].tolist(), default=0)
    outputs = (
        np.empty(len(rows), np.int32),
        np.empty(len(rows), np.float32),
        np.zeros(len(rows), np.int32),
        np.zeros(top_shape, np.int32),
        np.zeros(top_shape, np.float32),
    )
    masks = _NO_MASKS if masks is None else masks
    inputs = batch.generated, rows.view(np.uint64), batch.listed_ids, masks
    return (*inputs, *outputs), StepOutput(*outputs)
