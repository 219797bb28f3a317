"""The memory that a model would take, found without a backend."""

import bisect
from dataclasses import dataclass
from typing import Self

from tokenmill.backends.cache_layout import CacheLayout
from tokenmill.backends.formats import plan_formats
from tokenmill.backends.state_layout import StateLayout
from tokenmill.checkpoints.tensors import Tensors
from tokenmill.core.config import ModelConfig
from tokenmill.engine.cache.capacity import pages_per_sequence
from tokenmill.models.graph import Model

_PAGE_TOKENS = 16  # on every device


@dataclass(frozen=True, kw_only=True)
class Footprint:
    weight_bytes: int
    context: int
    layout: CacheLayout
    page_bytes: int
    state_pages: int
    max_step_tokens: int

    @classmethod
    def estimate(cls, model: Model, tensors: Tensors, config: ModelConfig, context: int) -> Self:
        plan, layout = plan_formats(model, tensors, config), CacheLayout.plan(model.caches, context)
        entry_bytes = max((plan.cache_bytes_per_token(c.spec) for c in model.caches), default=0)
        page_bytes = _PAGE_TOKENS * layout.layers_per_page * entry_bytes
        return cls(
            weight_bytes=plan.weight_bytes,
            context=context,
            layout=layout,
            page_bytes=page_bytes,
            state_pages=StateLayout.plan(model).num_pages(page_bytes) if page_bytes else 0,
            max_step_tokens=config.max_step_tokens,
        )

    @property
    def context_bytes(self) -> int:
        """Of the cache, for one whole context."""
        return self._cache_bytes(self.context)

    def longest_context(self, cache_bytes: int) -> int:
        return bisect.bisect_right(range(1, self.context + 1), cache_bytes, key=self._cache_bytes)

    def _cache_bytes(self, num_tokens: int) -> int:
        sizes = _PAGE_TOKENS, self.max_step_tokens, self.state_pages
        return self.page_bytes * pages_per_sequence(self.layout.windows, num_tokens, *sizes)
