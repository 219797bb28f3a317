"""What can be refused before a model is fetched or loaded."""

import os
import re
from dataclasses import replace
from typing import NoReturn

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate
from tokenmill.checkpoints.ollama_store import find_manifest
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.core.resources import format_bytes, total_memory_bytes


def check_before_loading(config: ModelConfig) -> None:
    if config.require_revision and config.tokenizer and not _is_local(config.tokenizer):
        raise LoadError(
            f"--tokenizer {config.tokenizer} cannot be pinned to a commit, as --require-revision "
            "demands. Download it, and name its folder."
        )
    if "://" in config.model:
        return
    if not config.is_replicated:  # then it is Ray that finds the hardware
        _check_memory(config)
        _check_gpus(config)
    if _is_local(config.model) or (config.revision is None and find_manifest(config.model)):
        return
    if config.model.startswith(("/", ".", "~")):
        locate(config, vet=lambda checkpoint: None)  # which says what is missing
    elif config.require_revision and not re.fullmatch("[0-9a-f]{40}", config.revision or ""):
        _refuse_unpinned(config)


def _is_local(name: str) -> bool:
    # A tag may follow a colon. Unlike pathlib's, these functions take any text without raising.
    path = os.path.expanduser(name)  # noqa: PTH111
    return os.path.exists(path) or os.path.exists(path.rpartition(":")[0])  # noqa: PTH110


def _check_memory(config: ModelConfig) -> None:
    needed_bytes = config.min_memory_bytes
    if needed_bytes and needed_bytes > (total_bytes := total_memory_bytes()):
        raise LoadError(
            f"{config.model} needs {format_bytes(needed_bytes)} of memory, and this machine or "
            f"container has {format_bytes(total_bytes)}. Use a larger one, or lower --min-memory."
        )


def _check_gpus(config: ModelConfig) -> None:
    each_bytes = config.min_gpu_memory_bytes or 0
    if not (config.min_gpus or each_bytes):
        return
    num_needed, sizes_bytes = max(config.min_gpus, 1), _gpu_sizes_bytes()
    if sum(size >= each_bytes for size in sizes_bytes) < num_needed:
        needed = f"{num_needed} GPUs" if num_needed > 1 else "a GPU"
        of_size = f" of {format_bytes(each_bytes)}" if each_bytes else ""
        found = ", ".join(map(format_bytes, sizes_bytes)) or "none"
        raise LoadError(
            f"{config.model} needs {needed}{of_size}. The GPUs here: {found}. Use another machine, "
            "check CUDA_VISIBLE_DEVICES, or lower --min-gpus and --min-gpu-memory."
        )


def _gpu_sizes_bytes() -> list[int]:
    try:
        from torch import cuda
    except ImportError:
        raise LoadError("Checking GPUs needs torch. Run: pip install 'tokenmill[cuda]'") from None
    return [cuda.get_device_properties(i).total_memory for i in range(cuda.device_count())]


def _refuse_unpinned(config: ModelConfig) -> NoReturn:
    def refuse(checkpoint: Checkpoint) -> NoReturn:
        raise LoadError(
            f"{config.model} is not pinned to a commit, as --require-revision demands. "
            f"{config.revision or 'main'} is now at {checkpoint.commit}. "
            f"To use that, set --revision {checkpoint.commit}"
        )

    refuse(locate(replace(config, load_format="dummy", tokenizer=None), vet=refuse))
