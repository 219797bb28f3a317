"""How large the KV cache is, and so how long a sequence can be."""

import logging
from dataclasses import dataclass

from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.core.resources import format_bytes

logger = logging.getLogger(__name__)

# Unless one context needs more. The prefix cache fills whatever it is given, in time.
DEFAULT_CACHE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Capacity:
    num_pages: int
    max_model_len: int


def wanted_context(config: ModelConfig, max_positions: int) -> int:
    if (config.max_model_len or 0) > max_positions:
        raise LoadError(
            f"--max-model-len is {config.max_model_len}, but this model has only {max_positions} "
            "positions. Lower it or leave it out."
        )
    return config.max_model_len or max_positions


def plan_capacity(
    config: ModelConfig,
    context: int,
    page_tokens: int,
    page_bytes: int,
    free_bytes: int,
    allowed_gpu_bytes: int | None = None,
) -> Capacity:
    """One whole sequence always fits, so preempting the others lets any request finish."""
    context_bytes = -(-context // page_tokens) * page_bytes
    cache_bytes = config.kv_cache_bytes
    cure = "--kv-cache-memory"
    if cache_bytes is None and allowed_gpu_bytes is not None:
        cache_bytes = allowed_gpu_bytes
        cure = "--gpu-memory-utilization" if cache_bytes < free_bytes else "--tensor-parallel-size"
    elif cache_bytes is None:
        cache_bytes = min(max(DEFAULT_CACHE_BYTES, context_bytes), free_bytes // 2)
    elif cache_bytes > free_bytes:
        raise LoadError(
            f"--kv-cache-memory is {format_bytes(cache_bytes)}, but only "
            f"{format_bytes(free_bytes)} of memory is free beside the weights. Lower it."
        )
    num_pages = cache_bytes // page_bytes
    num_tokens = num_pages * page_tokens
    if num_tokens >= context:
        return Capacity(num_pages, context)

    shortfall = (
        f"A KV cache of {format_bytes(cache_bytes)} holds {num_tokens} tokens, and a context of "
        f"{context} needs {format_bytes(context_bytes)}."
    )
    if config.max_model_len or not num_pages:
        raise LoadError(f"{shortfall} Raise {cure} or lower --max-model-len.")
    logger.warning("%s Serving a context of %d; raise %s.", shortfall, num_tokens, cure)
    return Capacity(num_pages, num_tokens)
