"""The contract between the engine and a backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, get_type_hints, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
# [pick, ceil(vocab_size / 32)]. Bit i % 32 of word i // 32 allows token i.
Masks = NDArray[np.uint32]


class SampleRow(NamedTuple):
    """One token to choose or to score, from the logits of one row."""

    # The noise is a function of these three.
    seed: int = 0
    choice: int = 0
    position: int = 0  # of the token being picked

    row: int = 0
    is_given: bool = False  # score `given_id` instead of sampling
    given_id: int = 0
    wants_logprobs: bool = False
    num_top: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    # Into `Step.history_ids`: the prompt, then the output so far. Empty without penalties.
    history_start: int = 0
    output_start: int = 0
    history_end: int = 0
    # Into `Step.bias_ids` and `Step.bias_values`.
    bias_start: int = 0
    bias_end: int = 0
    is_masked: bool = False


# The layout of `SampleRow` in csrc/runtime/step.h.
SAMPLE_ROW = np.dtype(
    [
        (name, np.uint64 if name == "seed" else np.float32 if kind is float else np.int32)
        for name, kind in get_type_hints(SampleRow).items()
    ],
    align=True,
)


@dataclass(frozen=True)
class ForwardBatch:
    """Consecutive tokens of several sequences, one row each."""

    token_ids: Ints  # [row]
    row_starts: Ints  # [sequence + 1]
    first_positions: Ints  # [sequence]
    page_starts: Ints  # [sequence + 1], into `page_ids`
    page_ids: Ints
    page_copies: Ints  # pairs of source and target, copied in order before anything else


@dataclass(frozen=True)
class SamplingBatch:
    picks: NDArray[np.void]  # of SAMPLE_ROW
    history_ids: Ints
    bias_ids: Ints
    bias_values: Floats


@dataclass(frozen=True)
class Step(SamplingBatch, ForwardBatch):
    """A forward pass, and the picks to make from it."""


@dataclass(frozen=True, slots=True)
class StepOutput:
    """One row per pick. Logprobs come from the raw logits, before bias, penalties and masks."""

    token_ids: Ints
    logprobs: Floats  # NaN if the logits were not numbers or no token was allowed
    ranks: Ints
    top_ids: Ints  # [pick, the largest num_top]
    top_logprobs: Floats
    # By sequence: why the backend could not compute it. Its picks' rows mean nothing.
    failures: Mapping[int, str] = field(default_factory=dict)


class LaunchedStep(Protocol):
    def result(self, masks: Masks | None = None) -> StepOutput:
        """Samples, under `masks` for the picks that are masked, and waits for the output."""


class Backend(Protocol):
    @property
    def page_tokens(self) -> int: ...

    @property
    def num_pages(self) -> int: ...

    def launch(self, step: Step) -> LaunchedStep:
        """Starts the forward pass, where that frees the caller to do other work."""


@runtime_checkable
class QueuedBackend(Protocol):
    """A device that works through a queue by itself, and so can run ahead of the engine."""

    @property
    def page_tokens(self) -> int: ...

    @property
    def num_pages(self) -> int: ...

    def forward(self, rows: ForwardBatch) -> None:
        """Queues a pass. A token id of ~i stands for the token of the latest `sample`'s pick i."""

    def sample(self, picks: SamplingBatch, masks: Masks | None) -> None:
        """Queues picks from the latest pass."""

    def read(self) -> StepOutput:
        """Waits for the latest `sample`, and not for a pass that was queued after it."""

    def on_failure(self, report: Callable[[str], None]) -> None:
        """`report` is told, on any thread, if the device is lost between calls."""

    def close(self) -> None: ...
