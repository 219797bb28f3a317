"""Opens a model's prefix cache on disk, under a key for all that decides a page's bits."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.config import ModelConfig
from tokenmill.engine.cache.disk import DiskStorage
from tokenmill.engine.cache.page_files import PageFiles, open_folder

if TYPE_CHECKING:
    from tokenmill.backends.cpu.backend import CpuBackend
    from tokenmill.backends.cuda.backend import CudaBackend

# Every other setting is part of the key, so one that is added later can only cause a miss.
_SETTINGS_WITHOUT_EFFECT = {
    # Where the files come from. The key has the files themselves.
    *("model", "revision", "require_revision", "hf_token", "download_dir", "served_model_name"),
    # How text becomes tokens, and how tokens are chosen.
    *("tokenizer", "tokenizer_revision", "chat_template", "default_chat_template_kwargs"),
    *("chat_template_content_format", "allow_control_tokens", "truncate", "tool_call_parser"),
    *("enable_auto_tool_choice", "generation_config", "override_generation_config", "seed"),
    # What the exactness contract rules out.
    *("threads", "max_num_seqs", "max_num_batched_tokens", "speculation", "step_timeout"),
    *("kv_cache_memory", "gpu_memory_utilization", "prefix_cache_dir", "prefix_cache_size"),
    *("min_gpus", "min_gpu_memory", "min_memory", "replicas", "max_replicas", "ray_address"),
    *("requests_per_replica", "scale_down_delay", "cluster_timeout"),
    # Which images are let in. Their pixels are in their pages' own keys.
    *("max_images", "max_image_size", "max_image_pixels", "media_timeout"),
    *("allowed_media_domains", "allowed_local_media_path"),
    "lora_modules",  # an adapter's content is in its pages' own keys
    *("enable_lora", "max_loras", "max_cpu_loras"),
}
_COMPUTING_PACKAGES = ("backends", "checkpoints", "engine", "models")


def plan_storage(
    config: ModelConfig, checkpoint: Checkpoint
) -> Callable[["CpuBackend | CudaBackend"], DiskStorage | None]:
    """Call it before the weights are read, and its result after. They may change in between."""
    if not config.prefix_cache_dir:
        return lambda backend: None
    folder, weights = open_folder(config.prefix_cache_dir), _identify_weights(checkpoint)
    names = (each.name for each in fields(config) if each.name not in _SETTINGS_WITHOUT_EFFECT)
    stored = checkpoint.read_config(), checkpoint.read_processor_config(), weights
    model = [{name: getattr(config, name) for name in names}, *stored]

    def open_storage(backend: "CpuBackend | CudaBackend") -> DiskStorage:
        page_bytes = backend.info.page_bytes * config.tensor_parallel_size
        facts = [model, page_bytes, _identify_build(backend.identify_build())]
        namespace = hashlib.sha256(json.dumps(facts, default=str).encode()).digest()
        files = PageFiles(folder, config.prefix_cache_bytes, namespace, page_bytes)
        return DiskStorage(files, backend)

    return open_storage


def _identify_weights(checkpoint: Checkpoint) -> list[object]:
    """Any write to a file sets its `st_ctime_ns`."""
    paths = checkpoint.list_weight_files()
    if checkpoint.commit:
        return [checkpoint.commit, [path.name for path in paths]]
    found = [(path.resolve(), path.stat()) for path in paths if path.exists()]
    return [(path, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for path, own in found]


def _identify_build(backend_parts: list[str | Path]) -> list[str]:
    """Files count by content, since a version's number stays the same over many commits."""
    root = Path(__file__).parents[1]
    sources = sorted(path for name in _COMPUTING_PACKAGES for path in (root / name).rglob("*.py"))
    return [
        xxhash.xxh3_128_hexdigest(part.read_bytes()) if isinstance(part, Path) else part
        for part in (np.__version__, *sources, *backend_parts)
    ]
