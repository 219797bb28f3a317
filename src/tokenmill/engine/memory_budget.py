"""What a model that is being loaded may take of a memory budget."""

from dataclasses import dataclass, replace
from typing import Protocol

from tokenmill.core.config import ModelConfig
from tokenmill.core.resources import available_memory_bytes
from tokenmill.engine.cache.capacity import DEFAULT_CACHE_BYTES


class Reserve(Protocol):
    def __call__(self, memory_bytes: int, gpu_share: float = 0.0) -> None:
        """States all that the model takes, and returns once other models have made way."""


@dataclass(frozen=True)
class MemoryBudget:
    budget_bytes: int
    share_bytes: int  # if every model kept within this, all would fit at once
    reserve: Reserve
    context_share: float = 1.0  # the most of the rest that a long context takes unasked

    def cache_bytes(self, config: ModelConfig, weight_bytes: int, context_bytes: int) -> int:
        """The default leaves out which others are loaded, so that a model comes back as it was."""
        if config.kv_cache_bytes is not None:
            return config.kv_cache_bytes
        share = 1 if config.max_model_len else self.context_share
        fair_bytes = min(DEFAULT_CACHE_BYTES, self.share_bytes - weight_bytes)
        most_bytes = int(share * (self.budget_bytes - weight_bytes))
        return max(0, min(max(fair_bytes, context_bytes), most_bytes))

    def reserve_with_cache(
        self, config: ModelConfig, weight_bytes: int, context_bytes: int
    ) -> ModelConfig:
        """Returns the config with the size of its KV cache filled in."""
        cache_bytes = self.cache_bytes(config, weight_bytes, context_bytes)
        self.reserve(weight_bytes + cache_bytes)
        if config.kv_cache_bytes is not None:
            return config
        # Other programs may have taken what the budget counted on.
        usable_bytes = int(0.9 * available_memory_bytes())
        return replace(config, kv_cache_memory=min(cache_bytes, usable_bytes))
