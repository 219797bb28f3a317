"""The memory that a model would take, found without a backend."""

import bisect
from dataclasses import dataclass
from typing import Self

import numpy as np

from tokenmill.backends.cache_layout import CacheLayout
from tokenmill.backends.formats import FormatPlan, plan_formats
from tokenmill.backends.state_layout import StateLayout
from tokenmill.checkpoints.tensors import Tensors
from tokenmill.core.config import ModelConfig
from tokenmill.engine.cache.capacity import pages_per_sequence
from tokenmill.models.cache import KvCache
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
        count_bytes = _gpu_page_bytes if config.device == "cuda" else _cpu_page_bytes
        page_bytes = max((count_bytes(plan, layout, cache) for cache in layout.places), default=0)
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


def _gpu_page_bytes(plan: FormatPlan, layout: CacheLayout, cache: KvCache) -> int:
    return _PAGE_TOKENS * layout.layers_per_page * plan.cache_bytes_per_token(cache.spec)


def _cpu_page_bytes(plan: FormatPlan, layout: CacheLayout, cache: KvCache) -> int:
    """Up to the end of this layer, with the padding that csrc/runtime/kv_cache.h adds."""
    spec, (_, index) = cache.spec, layout.places[cache]
    width = _round_up(spec.head_size, 16) * (1 if spec.values_are_keys else 2)
    head_bytes = _PAGE_TOKENS * (2 * 4 + width * np.dtype(plan.cache_dtype_name).itemsize)
    num_heads = (index + 1) * spec.num_kv_heads
    used_bytes = num_heads * head_bytes
    return used_bytes + (0 if num_heads % 2 else min(head_bytes, _round_up(used_bytes // 32, 64)))


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
