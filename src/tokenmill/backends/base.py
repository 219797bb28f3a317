"""The contract between the engine and a backend.

Each running sequence has a slot, numbered from 0 to below `max_num_seqs`. A backend keeps a slot's
page tables, logit bias and penalty counts from step to step, and a step sends only their changes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, get_type_hints

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cache_layout import CacheLayout
from tokenmill.backends.formats import FormatPlan
from tokenmill.checkpoints.tensors import Tensors
from tokenmill.core.config import ModelConfig
from tokenmill.models.graph import Model

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
# [sample, ceil(vocab_size / 32)]. Bit i % 32 of word i // 32 allows token i.
Masks = NDArray[np.uint32]
PageContent = NDArray[np.uint8]  # [byte]; with several GPUs, their parts in turn


class SampleRow(NamedTuple):
    """One token to choose or to score, from the logits of one row.

    The mask applies first, then the slot's bias, then the bans, then the penalties.
    """

    # The noise is a function of these three.
    seed: int = 0
    choice: int = 0
    position: int = 0  # of the token being sampled

    row: int = 0
    slot: int = 0  # whose bias and counts apply, unless the token is given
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
    # Into `SamplingBatch.listed_ids`: drafts, which this row's penalties count as generated.
    # Empty without penalties.
    drafts_start: int = 0
    drafts_end: int = 0
    # Into the same: ids whose logits get minus infinity added. An id may be listed twice.
    banned_start: int = 0
    banned_end: int = 0
    is_masked: bool = False


# The layout of `SampleRow` in csrc/runtime/step.h.
SAMPLE_ROW = np.dtype(
    [
        (name, np.uint64 if name == "seed" else np.float32 if kind is float else np.int32)
        for name, kind in get_type_hints(SampleRow).items()
    ],
    align=True,
)


class StateBatch(NamedTuple):
    """The recurrent states of a step. Each is a run of float32 values, laid across its pages.

    A sequence's state is read before its first row, unless that is at position 0.
    """

    pages: Ints  # [state, BackendInfo.state_pages]: the sequences' own, and then the saved ones
    num_kept_rows: Ints  # [sequence]: its own is written after so many rows; the rest are drafts
    saved_rows: Ints  # [saved state], rising: the row after which its sequence's state is saved


NO_STATES = StateBatch(np.empty((0, 0), np.int32), np.empty(0, np.int32), np.empty(0, np.int32))
# The layout of `ImageRow` in csrc/runtime/step.h.
IMAGE_ROW = np.dtype(
    [
        ("feature", np.int32),  # into `ImageRows.features`, or -1 for text
        ("num_ahead", np.int32),  # later rows that it sees, in a layer that `sees_ahead`
        ("rope_offsets", np.int32, 3),  # added to its position, by `Rope.axes`
    ]
)


class ImageRows(NamedTuple):
    rows: NDArray[np.void]  # [row] of IMAGE_ROW; empty if all are as in a prompt without images
    features: Floats  # [feature, width]


NO_IMAGES = ImageRows(np.empty(0, IMAGE_ROW), np.empty((0, 0), np.float32))


@dataclass(slots=True)
class ForwardBatch:
    """Consecutive tokens of several sequences, one row each."""

    token_ids: Ints  # [row]; if `can_overlap`, ~i stands for the token of the latest sample i
    row_starts: Ints  # [sequence + 1]
    first_positions: Ints  # [sequence]
    slots: Ints  # [sequence]
    # [write, 4]: slot, cache group, index, page. They go into the page tables, which are
    # [slot, group, ceil(context / page_tokens)] and start as zeros. No entry is written twice in
    # one batch. An entry before the window or past the last row names some page, with any content.
    page_writes: Ints
    page_copies: Ints  # [copy, 2]: source and target page, copied in order before the pass
    slot_copies: Ints  # [copy, 2]: the same for state that is kept by slot, and not in pages
    # [sequence]: what the backend's `pack_adapter` gave, or None. Empty if no sequence has one.
    adapters: Sequence[Any] = field(default=(), kw_only=True)
    states: StateBatch = field(default=NO_STATES, kw_only=True)
    images: ImageRows = field(default=NO_IMAGES, kw_only=True)
    # [row], for a pass of the multi-token-prediction layer: i is the hidden state of row i of the
    # latest "decode" pass, and ~i that of the latest "draft" pass, which sampled all of its rows.
    hidden_rows: Ints | None = field(default=None, kw_only=True)

    @property
    def graph(self) -> str:
        return "decode" if self.hidden_rows is None else "draft"


def _no_ints() -> Ints:
    return np.empty(0, np.int32)


@dataclass(slots=True)
class PackedBatch:
    """Whole sequences, one after another. What the graph does not read may be left out."""

    row_starts: Ints  # [sequence + 1]; no sequence is empty
    positions: Ints  # [row]
    token_ids: Ints = field(default_factory=_no_ints)  # [row]
    token_types: Ints = field(default_factory=_no_ints)  # [row]
    rows: Sequence[Floats] = ()  # by `InputRows.index`, each [row, width]
    # [segment + 1]: a finer division of the rows, for attention that `is_segmented`.
    segment_starts: Ints = field(default_factory=_no_ints)
    num_unpooled: Ints = field(default_factory=_no_ints)  # [sequence]: first rows that `Pool` skips


class SlotReset(NamedTuple):
    """A new sequence samples in this slot. Its bias and its counts are replaced."""

    slot: int
    bias_ids: Ints  # distinct
    bias_values: Floats  # may be minus infinity
    prompt_ids: Ints  # seen, but generated 0 times; with repeats; empty without penalties


@dataclass(slots=True)
class SamplingBatch:
    resets: Sequence[SlotReset]  # applied first; at most one for a slot
    generated: Ints  # [token, 2]: slot and id, each counted once more; a pair may repeat
    rows: NDArray[np.void]  # [sample] of SAMPLE_ROW, ordered by `row`; may be empty
    listed_ids: Ints


@dataclass(slots=True)
class StepOutput:
    """One row per sample. Logprobs come from the raw logits, before bias, penalties and masks."""

    token_ids: Ints
    logprobs: Floats  # NaN if the logits were not numbers or no token was allowed
    ranks: Ints
    top_ids: Ints  # [sample, the largest num_top]
    top_logprobs: Floats
    # By sequence: why the backend could not compute it. Its samples mean nothing.
    failures: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    """What a backend is constructed from. It can be sent to a worker."""

    model: Model
    formats: FormatPlan
    cache: CacheLayout
    open_tensors: Callable[[], Tensors]
    settings: ModelConfig
    context: int


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """What is known once the weights are loaded. With several GPUs, a page is one GPU's part."""

    page_tokens: int
    page_bytes: int
    state_pages: int = 0  # that a sequence's recurrent state takes
    free_bytes: int  # that the KV cache could take
    allowed_bytes: int | None = None  # of those, under --gpu-memory-utilization
    can_overlap: bool = False  # it works through a queue by itself, ahead of the engine


class Backend(Protocol):
    """A step is `forward`, `sample`, `read`. If `can_overlap`, the next `forward` may come early.

    A backend may put off all the work until `read`.
    """

    @property
    def info(self) -> BackendInfo: ...

    def allocate_cache(self, num_pages: int) -> None:
        """Called once, before any step. Any page can serve any cache group."""

    def forward(self, batch: ForwardBatch) -> None: ...

    def sample(self, batch: SamplingBatch, masks: Masks | None) -> None:
        """From the latest pass. Only the masks of rows that are `is_masked` mean anything."""

    def read(self) -> StepOutput:
        """Waits for the latest `sample`, and not for a pass that was queued after it."""

    def encode(self, graph: str, batch: PackedBatch) -> Floats:
        """Runs a graph that gives `rows`, and waits for them. For the thread that runs steps."""

    def on_failure(self, report: Callable[[str], None]) -> None:
        """`report` is told, on any thread, if the device is lost between calls."""

    def close(self) -> None:
        """Frees the weights, the cache and the threads, whoever still refers to the backend."""


class PageStore(Protocol):
    """A backend whose pages can be copied out and in, between steps and after all queued work."""

    def read_page(self, page: int) -> PageContent: ...

    def write_page(self, page: int, content: PageContent) -> None: ...
