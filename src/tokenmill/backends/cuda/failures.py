"""Turns a GPU's errors into ones that name the cause and the cure."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from tokenmill.core.errors import EngineStoppedError, LoadError

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY_LOADING = (
    "The GPU ran out of memory while the model was loading. Lower --kv-cache-memory, "
    "--gpu-memory-utilization, --max-num-batched-tokens or --max-model-len, use "
    "--quantization int8 or int4, or stop the other programs that use it."
)
_OUT_OF_MEMORY_SERVING = (
    "The GPU ran out of memory, so the engine has stopped. Stop the other programs that use the "
    "GPU, or lower --gpu-memory-utilization or --kv-cache-memory, and restart."
)
# After a CUDA error, freeing pinned memory fails in a destructor, which aborts the process before
# the requests have their answers. An error's traceback keeps the runner and its buffers alive.
_KEPT_ERRORS: list[BaseException] = []


@contextlib.contextmanager
def explaining_gpu_errors(is_loading: bool) -> Iterator[None]:
    """torch, Triton and NCCL all raise a RuntimeError, and name CUDA or NCCL in its first line."""
    try:
        yield
    except RuntimeError as error:
        reason = str(error).partition("\n")[0].rstrip(". ")
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in reason:
            message = _OUT_OF_MEMORY_LOADING if is_loading else _OUT_OF_MEMORY_SERVING
        elif "CUDA" in reason or "NCCL" in reason:
            _KEPT_ERRORS.append(error)
            message = (
                f"The GPU failed ({reason}), and this process cannot use it again. Restart it. "
                "If that recurs, look for Xid errors in dmesg, or use --device cpu."
            )
        else:
            raise
        if is_loading:
            raise LoadError(message) from error
        logger.exception(message)
        raise EngineStoppedError(message) from error
