"""A transformers model as the engine's backend.

It has no pages. A slot holds a sequence's cache, of whatever kind the model keeps. The slot keeps
the tokens too, and a lost cache is made from them.
"""

import contextlib
import copy
import inspect
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch

from tokenmill.backends.base import (
    BackendInfo,
    Floats,
    ForwardBatch,
    Ints,
    Masks,
    PackedBatch,
    SamplingBatch,
    StepOutput,
)
from tokenmill.backends.cpu.sampler import LogitsSampler

logger = logging.getLogger(__name__)

# A model takes its cache back under the name that it gave it. The later ones are older.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Slot:
    token_ids: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)  # by its name; empty if there is none


class TransformersBackend:
    """Runs the sequences one by one, so that none can change or fail another."""

    info = BackendInfo(page_tokens=1, page_bytes=0, free_bytes=0)

    def __init__(self, model: Any, num_slots: int) -> None:
        self._model = model
        self._parameters = inspect.signature(model.forward).parameters
        self._slots = [_Slot() for _ in range(num_slots)]
        self._sampler: LogitsSampler | None = None  # made once the logits' width is known

    def allocate_cache(self, num_pages: int) -> None:
        """The model makes its own."""

    def forward(self, batch: ForwardBatch) -> None:
        self._forward_batch = batch

    def sample(self, batch: SamplingBatch, masks: Masks | None) -> None:
        self._sampling_batch, self._masks = batch, masks

    def read(self) -> StepOutput:
        batch, sampling, masks = self._forward_batch, self._sampling_batch, self._masks
        for source, target in batch.slot_copies.tolist():
            self._slots[target] = _copy(self._slots[source])
        # A running sequence is in nearly every step, so the other caches belong to finished ones.
        for slot in set(range(len(self._slots))).difference(batch.slots.tolist()):
            self._slots[slot].cache = {}

        samples, failures = sampling.rows, dict[int, str]()
        top_shape = (len(samples), samples["num_top"].max(initial=0))
        whole = StepOutput(
            token_ids=np.zeros(len(samples), np.int32),
            logprobs=np.zeros(len(samples), np.float32),
            ranks=np.zeros(len(samples), np.int32),
            top_ids=np.zeros(top_shape, np.int32),
            top_logprobs=np.zeros(top_shape, np.float32),
            failures=failures,
        )
        bounds = np.searchsorted(samples["row"], batch.row_starts)
        for sequence, own in enumerate(itertools.starmap(slice, itertools.pairwise(bounds))):
            try:
                logits = self._compute_logits(batch, sequence, samples["row"][own])
            except Exception as error:  # any model's code can fail in any way
                failures[sequence] = _explain(error)
                continue
            self._sampler = self._sampler or LogitsSampler(logits.shape[1], len(self._slots))
            own_masks = None if masks is None else masks[own]
            part = self._sampler.sample(logits, replace(sampling, rows=samples[own]), own_masks)
            sampling = replace(sampling, resets=(), generated=sampling.generated[:0])  # applied
            whole.token_ids[own], whole.logprobs[own] = part.token_ids, part.logprobs
            whole.ranks[own], num_top = part.ranks, part.top_ids.shape[1]
            whole.top_ids[own, :num_top] = part.top_ids
            whole.top_logprobs[own, :num_top] = part.top_logprobs
        return whole

    def encode(self, graph: str, batch: PackedBatch) -> Floats:
        raise KeyError(graph)  # it has no graphs

    def on_failure(self, report: Callable[[str], None]) -> None:
        """It can fail only in a call."""

    def close(self) -> None:
        self._model, self._slots = None, []

    def _compute_logits(self, batch: ForwardBatch, sequence: int, rows: Ints) -> Floats:
        """[row, vocabulary], for some of the sequence's rows of the batch, in order."""
        start, end = batch.row_starts[sequence : sequence + 2]
        new_ids, first = batch.token_ids[start:end].tolist(), batch.first_positions[sequence]
        slot = self._slots[batch.slots[sequence]]
        # Taken out of the slot, since a pass that fails can leave it half updated.
        cache, slot.cache = slot.cache if first == len(slot.token_ids) else {}, {}
        slot.token_ids[first:] = new_ids
        num_kept = int(end - rows.min(initial=end - 1))
        with torch.inference_mode():
            if cache:  # one at a time: some recurrent models continue in no other way
                logits = []
                for length, token_id in enumerate(new_ids, first + 1):
                    row, cache = self._run_model([token_id], length, cache, 1)
                    logits.append(row)
                kept = torch.cat(logits)
            else:
                kept, cache = self._run_model(slot.token_ids, len(slot.token_ids), {}, num_kept)
            slot.cache = cache
            return cast(Floats, kept[(rows - end).tolist()].float().cpu().numpy())

    def _run_model(
        self, token_ids: list[int], length: int, cache: dict[str, Any], num_kept: int
    ) -> tuple[Any, dict[str, Any]]:
        """`length` counts the cached tokens too."""
        device = self._model.device
        optional = {
            "position_ids": torch.arange(length - len(token_ids), length, device=device)[None],
            "logits_to_keep": num_kept,
        }
        output = self._model(
            input_ids=torch.tensor([token_ids], device=device),
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self._parameters},
            **cache,
        )
        names = [name for name in _CACHE_NAMES if name in output]
        return output.logits[0], {name: output[name] for name in names[:1]}


def _copy(slot: _Slot) -> _Slot:
    twin = _Slot(list(slot.token_ids))
    with contextlib.suppress(MemoryError, RuntimeError):  # then the tokens will have to do
        twin.cache = copy.deepcopy(slot.cache)
    return twin


def _explain(error: Exception) -> str:
    # On a CPU, torch raises a plain RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        logger.warning("A request ran out of memory: %s", error)
        return (
            "The model ran out of memory on this request. Send a shorter one, or start the server "
            "with a lower --max-num-seqs."
        )
    logger.exception("The model failed on a request.")
    return f"The model failed on this request ({type(error).__name__}); see the server's log."
