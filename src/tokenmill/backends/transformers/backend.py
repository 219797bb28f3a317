"""A transformers model as the engine's backend.

A page is as long as the context, so it stands for one sequence and that sequence's cache, of
whatever kind the model keeps. The page's tokens are kept too, and a lost cache is made from them.
"""

import contextlib
import copy
import inspect
import itertools
import logging
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch

from tokenmill.backends.base import Floats, Ints, Masks, Step, StepOutput
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.backend import DeferredStep

logger = logging.getLogger(__name__)

# A model takes its cache back under the name that it gave it. The later ones are older.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Page:
    token_ids: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)  # by its name; empty if there is none


class TransformersBackend:
    def __init__(self, model: Any, context: int, max_sequences: int) -> None:
        self.page_tokens = context + 1  # never full, and so never offered as a prefix
        self.num_pages = 2 * max_sequences  # a page is copied before its source is freed
        self._model = model
        self._parameters = inspect.signature(model.forward).parameters
        self._pages: dict[int, _Page] = {}

    def launch(self, step: Step) -> "_LaunchedStep":
        for source, target in step.page_copies.reshape(-1, 2).tolist():
            self._pages[target] = _copy(self._pages.get(source, _Page()))
        # Each running sequence is in each step, so the other caches belong to finished ones.
        for page_id in self._pages.keys() - set(step.page_ids.tolist()):
            self._pages[page_id].cache = {}
        return _LaunchedStep(self, step)

    def compute_logits(self, step: Step, sequence: int, rows: Ints) -> Floats:
        """[row, vocabulary], for some of the sequence's rows of the step, in order."""
        start, end = step.row_starts[sequence : sequence + 2]
        new_ids, first = step.token_ids[start:end].tolist(), step.first_positions[sequence]
        page = self._pages.setdefault(int(step.page_ids[step.page_starts[sequence]]), _Page())
        # Taken out of the page, since a pass that fails can leave it half updated.
        cache, page.cache = page.cache if first == len(page.token_ids) else {}, {}
        page.token_ids[first:] = new_ids
        num_kept = int(end - rows.min(initial=end - 1))
        with torch.inference_mode():
            if cache:  # one at a time: some recurrent models continue in no other way
                logits = []
                for length, token_id in enumerate(new_ids, first + 1):
                    row, cache = self._forward([token_id], length, cache, 1)
                    logits.append(row)
                kept = torch.cat(logits)
            else:
                kept, cache = self._forward(page.token_ids, len(page.token_ids), {}, num_kept)
            page.cache = cache
            return cast(Floats, kept[(rows - end).tolist()].float().cpu().numpy())

    def _forward(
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


@dataclass(frozen=True)
class _LaunchedStep:
    """Runs the sequences one by one, so that none can change or fail another."""

    backend: TransformersBackend
    step: Step

    def result(self, masks: Masks | None = None) -> StepOutput:
        step, failures = self.step, dict[int, str]()
        rows = step.picks["row"]
        top_shape = (len(rows), step.picks["num_top"].max(initial=0))
        whole = StepOutput(
            token_ids=np.zeros(len(rows), np.int32),
            logprobs=np.zeros(len(rows), np.float32),
            ranks=np.zeros(len(rows), np.int32),
            top_ids=np.zeros(top_shape, np.int32),
            top_logprobs=np.zeros(top_shape, np.float32),
            failures=failures,
        )
        for sequence, (start, end) in enumerate(itertools.pairwise(step.row_starts)):
            own = np.flatnonzero((start <= rows) & (rows < end))
            try:
                logits = self.backend.compute_logits(step, sequence, rows[own])
            except Exception as error:  # any model's code can fail in any way
                failures[sequence] = _explain(error)
                continue
            sampler = cast(_native.Program, _native.GivenLogits(logits))
            sampling = DeferredStep(sampler, replace(step, picks=step.picks[own]))
            part = sampling.result(None if masks is None else masks[own])
            whole.token_ids[own], whole.logprobs[own] = part.token_ids, part.logprobs
            whole.ranks[own], num_top = part.ranks, part.top_ids.shape[1]
            whole.top_ids[own, :num_top] = part.top_ids
            whole.top_logprobs[own, :num_top] = part.top_logprobs
        return whole


def _copy(page: _Page) -> _Page:
    twin = _Page(list(page.token_ids))
    with contextlib.suppress(MemoryError, RuntimeError):  # then the tokens will have to do
        twin.cache = copy.deepcopy(page.cache)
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
