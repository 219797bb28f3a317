"""Runs steps on the reference ops, one sequence at a time. It is slow, and not bit-exact."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.backends.base import (
    BackendConfig,
    BackendInfo,
    Floats,
    ForwardBatch,
    Ints,
    Masks,
    PackedBatch,
    SamplingBatch,
    StepOutput,
)
from tokenmill.backends.reference.ops import ReferenceOps
from tokenmill.backends.reference.packed import encode
from tokenmill.backends.reference.recurrence import LayerState
from tokenmill.backends.state_layout import StateLayout
from tokenmill.checkpoints.tensors import Tensor
from tokenmill.core.resources import available_memory_bytes
from tokenmill.models.adapters import LowRank
from tokenmill.models.cache import KvCache

if TYPE_CHECKING:
    from tokenmill.backends.cpu.sampler import LogitsSampler

_PAGE_TOKENS = 16


class ReferenceBackend:
    """It reads the weights as they are stored, whatever formats were planned."""

    logits: Floats  # of the latest pass: [row, vocab_size]

    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._tensors = config.open_tensors()
        self._caches: dict[KvCache, Tensor] = {}
        self._hidden: dict[str, Tensor] = {}  # of each graph's latest pass, if it saves them
        num_groups, table_pages = len(config.cache.windows), -(-config.context // _PAGE_TOKENS)
        self._tables = np.zeros((config.settings.max_sequences, num_groups, table_pages), np.int32)
        values_per_token = sum(cache.spec.values_per_token for cache in config.model.caches)
        page_bytes = _PAGE_TOKENS * values_per_token * 4
        self._state_layout = StateLayout.plan(config.model)
        self.info = BackendInfo(
            page_tokens=_PAGE_TOKENS,
            page_bytes=page_bytes,
            state_pages=self._state_layout.num_pages(page_bytes),
            free_bytes=available_memory_bytes(),
        )

    def allocate_cache(self, num_pages: int) -> None:
        self._state_pages = np.zeros((num_pages, self.info.page_bytes // 4), np.float32)
        for cache in self._config.model.caches:
            shape = num_pages * _PAGE_TOKENS, 2, cache.spec.num_kv_heads, cache.spec.head_size
            self._caches[cache] = np.zeros(shape, np.float32)

    def pack_adapter(self, changes: Sequence[LowRank]) -> Sequence[LowRank]:
        return changes

    def forward(self, batch: ForwardBatch) -> None:
        for slot, group, index, page in batch.page_writes:
            self._tables[slot, group, index] = page
        for source, target in batch.page_copies:
            self._state_pages[target] = self._state_pages[source]
            for stored in self._caches.values():
                pages = stored.reshape(-1, _PAGE_TOKENS, *stored.shape[1:])
                pages[target] = pages[source]
        saved: list[Tensor] = []
        logits = [self._forward_sequence(batch, index, saved) for index in range(len(batch.slots))]
        if saved:
            self._hidden[batch.graph] = np.concatenate(saved)
        self.logits = np.concatenate([np.empty((0, self._config.model.vocab_size), "f4"), *logits])

    def sample(self, batch: SamplingBatch, masks: Masks | None) -> None:
        self._output = self._sampler.sample(self.logits[batch.rows["row"]], batch, masks)

    def read(self) -> StepOutput:
        return self._output

    def encode(self, graph: str, batch: PackedBatch) -> Floats:
        return encode(self._config.model.graphs[graph], self._tensors, batch)

    def on_failure(self, report: Callable[[str], None]) -> None:
        """It can fail only in a call."""

    def close(self) -> None:
        self._caches.clear()

    def _forward_sequence(self, batch: ForwardBatch, index: int, saved: list[Tensor]) -> Tensor:
        rows = slice(*batch.row_starts[index : index + 2])
        token_ids, images = (
            batch.token_ids[rows],
            batch.images._replace(rows=batch.images.rows[rows]),
        )
        first_position, slot = batch.first_positions[index], batch.slots[index]
        everything = np.arange(first_position + len(token_ids), dtype=np.int32)
        indexes, offsets = np.divmod(everything, _PAGE_TOKENS)
        places = {
            cache: self._tables[slot, group, indexes] * _PAGE_TOKENS + offsets
            for cache, (group, _) in self._config.cache.places.items()
        }
        positions = everything[first_position:]
        adapter = batch.adapters[index] if batch.adapters else None
        state, writes = self._open_state(batch, index)
        layers = {weights: state.skip(at) for weights, at in self._state_layout.offsets.items()}
        loaded = None
        if batch.hidden_rows is not None:
            sources = (("draft", ~i) if i < 0 else ("decode", i) for i in batch.hidden_rows[rows])
            loaded = np.stack([self._hidden[graph][row] for graph, row in sources])
        ops = ReferenceOps(
            self._tensors,
            positions,
            self._caches,
            places,
            adapter or (),
            layers,
            images,
            loaded,
            saved,
        )
        graph = self._config.model.graphs[batch.graph]
        logits = graph.run(ops, token_ids=token_ids, positions=positions)["logits"]
        for row, pages in writes:
            self._state_pages[pages] = state.after[row].reshape(self._state_pages[pages].shape)
        return np.asarray(logits)

    def _open_state(
        self, batch: ForwardBatch, index: int
    ) -> tuple[LayerState, list[tuple[int, Ints]]]:
        """A sequence's whole state, and the pages that are to take it after some of its rows."""
        if not len(batch.states.pages):
            return LayerState(np.empty(0), {}), []
        pages, num_kept_rows, saved_rows = batch.states
        first, end = batch.row_starts[index : index + 2]
        saved = zip(saved_rows, pages[len(batch.slots) :], strict=True)
        writes = [(row - first, own) for row, own in saved if first <= row < end]
        writes.append((num_kept_rows[index] - 1, pages[index]))
        stored = self._state_pages[pages[index]].ravel()
        before = stored if batch.first_positions[index] else np.zeros_like(stored)
        return LayerState(before, {row: np.zeros_like(stored) for row, _ in writes}), writes

    @functools.cached_property
    def _sampler(self) -> "LogitsSampler":
        """Late, so that `forward` needs no extension."""
        from tokenmill.backends.cpu.sampler import LogitsSampler

        return LogitsSampler(self._config.model.vocab_size, self._config.settings.max_sequences)
