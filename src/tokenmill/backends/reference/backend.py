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
        num_groups, table_pages = len(config.cache.windows), -(-config.context // _PAGE_TOKENS)
        self._tables = np.zeros((config.settings.max_sequences, num_groups, table_pages), np.int32)
        values_per_token = sum(cache.spec.values_per_token for cache in config.model.caches)
        self.info = BackendInfo(
            page_tokens=_PAGE_TOKENS,
            page_bytes=_PAGE_TOKENS * values_per_token * 4,
            free_bytes=available_memory_bytes(),
        )

    def allocate_cache(self, num_pages: int) -> None:
        for cache in self._config.model.caches:
            shape = num_pages * _PAGE_TOKENS, 2, cache.spec.num_kv_heads, cache.spec.head_size
            self._caches[cache] = np.zeros(shape, np.float32)

    def pack_adapter(self, changes: Sequence[LowRank]) -> Sequence[LowRank]:
        return changes

    def forward(self, batch: ForwardBatch) -> None:
        for slot, group, index, page in batch.page_writes:
            self._tables[slot, group, index] = page
        for source, target in batch.page_copies:
            for stored in self._caches.values():
                pages = stored.reshape(-1, _PAGE_TOKENS, *stored.shape[1:])
                pages[target] = pages[source]
        token_ids = np.split(batch.token_ids, batch.row_starts[1:-1])
        adapters = batch.adapters or [None] * len(token_ids)
        sequences = token_ids, batch.first_positions, batch.slots, adapters
        logits = map(self._forward_sequence, *sequences)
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

    def _forward_sequence(
        self, token_ids: Ints, first_position: int, slot: int, adapter: Sequence[LowRank] | None
    ) -> Tensor:
        everything = np.arange(first_position + len(token_ids), dtype=np.int32)
        indexes, offsets = np.divmod(everything, _PAGE_TOKENS)
        places = {
            cache: self._tables[slot, group, indexes] * _PAGE_TOKENS + offsets
            for cache, (group, _) in self._config.cache.places.items()
        }
        positions = everything[first_position:]
        ops = ReferenceOps(self._tensors, positions, self._caches, places, adapter or ())
        graph = self._config.model.graphs["decode"]
        return np.asarray(graph.run(ops, token_ids=token_ids, positions=positions)["logits"])

    @functools.cached_property
    def _sampler(self) -> "LogitsSampler":
        """Late, so that `forward` needs no extension."""
        from tokenmill.backends.cpu.sampler import LogitsSampler

        return LogitsSampler(self._config.model.vocab_size, self._config.settings.max_sequences)
