"""How large the KV cache is, and so how long a sequence can be."""

import bisect
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.base import BackendInfo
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
    windows: Sequence[int | None] = (None,)  # by cache group


def wanted_context(config: ModelConfig, max_positions: int) -> int:
    if (config.max_model_len or 0) > max_positions:
        raise LoadError(
            f"--max-model-len is {config.max_model_len}, but this model has only {max_positions} "
            "positions. Lower it or leave it out."
        )
    return config.max_model_len or max_positions


def pages_per_sequence(
    windows: Sequence[int | None],
    num_tokens: int,
    page_tokens: int,
    max_step_tokens: int,
    state_pages: int = 0,
) -> int:
    """The most that it holds at once: with a recurrent state, that and a snapshot.

    A step's rows can straddle one page more than they fill.
    """
    num_pages, step_pages = -(-num_tokens // page_tokens), -(-max_step_tokens // page_tokens) + 1
    return 2 * state_pages + sum(
        min(num_pages, window_pages(window, page_tokens) + step_pages) if window else num_pages
        for window in windows
    )


def window_pages(window: int, page_tokens: int) -> int:
    """How many pages before its own a token can see."""
    return -(-(window - 1) // page_tokens)


def plan_capacity(
    config: ModelConfig, context: int, windows: Sequence[int | None], info: BackendInfo
) -> Capacity:
    """One whole sequence always fits, so preempting the others lets any request finish."""

    def pages_for(num_tokens: int) -> int:
        sizes = info.page_tokens, config.max_step_tokens, info.state_pages
        return pages_per_sequence(windows, num_tokens, *sizes)

    context_bytes, free_bytes = pages_for(context) * info.page_bytes, info.free_bytes
    cache_bytes = config.kv_cache_bytes
    cure = "--kv-cache-memory"
    if cache_bytes is None and info.allowed_bytes is not None:
        cache_bytes = info.allowed_bytes
        cure = "--gpu-memory-utilization" if cache_bytes < free_bytes else "--tensor-parallel-size"
    elif cache_bytes is None:
        cache_bytes = min(max(DEFAULT_CACHE_BYTES, context_bytes), free_bytes // 2)
    elif cache_bytes > free_bytes:
        raise LoadError(
            f"--kv-cache-memory is {format_bytes(cache_bytes)}, but only "
            f"{format_bytes(free_bytes)} of memory is free beside the weights. Lower it."
        )
    num_pages = cache_bytes // info.page_bytes
    num_tokens = bisect.bisect_right(range(1, context + 1), num_pages, key=pages_for)
    if num_tokens < context:
        shortfall = (
            f"A KV cache of {format_bytes(cache_bytes)} holds {num_tokens} tokens, and a context "
            f"of {context} needs {format_bytes(context_bytes)}."
        )
        if config.max_model_len or not num_tokens:
            raise LoadError(f"{shortfall} Raise {cure} or lower --max-model-len.")
        logger.warning("%s Serving a context of %d; raise %s.", shortfall, num_tokens, cure)
    return Capacity(num_pages, num_tokens, windows)
