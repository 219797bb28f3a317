"""What can be refused before a model is fetched or loaded."""

import os
import re
from dataclasses import replace
from typing import NoReturn

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate
from tokenmill.config import ModelConfig
from tokenmill.errors import LoadError
from tokenmill.resources import format_bytes, total_memory_bytes


def check_before_loading(config: ModelConfig) -> None:
    if "://" in config.model:
        return
    if not config.is_replicated:  # then it is Ray that finds the hardware
        _check_hardware(config)
    # A tag may follow a colon. Unlike pathlib's, these functions take any text without raising.
    path = os.path.expanduser(config.model)  # noqa: PTH111
    if os.path.exists(path) or os.path.exists(path.rpartition(":")[0]):  # noqa: PTH110
        return
    if config.model.startswith(("/", ".", "~")):
        locate(config, vet=lambda checkpoint: None)  # which says what is missing
    elif config.require_revision and not re.fullmatch("[0-9a-f]{40}", config.revision or ""):
        _refuse_unpinned(config)


def _check_hardware(config: ModelConfig) -> None:
    needed_bytes = config.min_memory_bytes
    if needed_bytes and needed_bytes > (total_bytes := total_memory_bytes()):
        raise LoadError(
            f"{config.model} needs {format_bytes(needed_bytes)} of memory, and this machine or "
            f"container has {format_bytes(total_bytes)}. Use a larger one, or lower --min-memory."
        )
    if config.min_gpus and config.min_gpus > (num_gpus := _count_gpus()):
        raise LoadError(
            f"{config.model} has --min-gpus {config.min_gpus}, and torch sees {num_gpus}. Use a "
            "machine with more, check CUDA_VISIBLE_DEVICES, or lower that setting."
        )


def _count_gpus() -> int:
    try:
        import torch
    except ImportError:
        raise LoadError("--min-gpus needs torch. Run: pip install 'tokenmill[cuda]'") from None
    return int(torch.cuda.device_count())


def _refuse_unpinned(config: ModelConfig) -> NoReturn:
    def refuse(checkpoint: Checkpoint) -> NoReturn:
        raise LoadError(
            f"{config.model} is not pinned to a commit, as --require-revision demands. "
            f"{config.revision or 'main'} is now at {checkpoint.commit}. "
            f"To use that, add: --revision {checkpoint.commit}"
        )

    refuse(locate(replace(config, load_format="dummy", tokenizer=None), vet=refuse))
