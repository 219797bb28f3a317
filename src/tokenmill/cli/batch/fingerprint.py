"""Tells whether a model's files have changed, from a few megabytes of each."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from tokenmill.checkpoints.locate import locate
from tokenmill.checkpoints.selection import SENTENCE_SETTINGS
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import find_spec
from tokenmill.loader.preflight import check_before_loading

_MODEL_FILES = ("config.json", "generation_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_NUM_BLOCKS = 1024
_BLOCK_BYTES = 4096
_MAX_HEADER_BYTES = 100 * 10**6  # the limit of safetensors


def fingerprint(config: ModelConfig) -> str:
    """It depends on content alone, so a copy of the files, or a new download, has the same one."""
    overrides = json.dumps(config.hf_overrides, sort_keys=True, default=str)
    facts = [config.load_format == "dummy", overrides, config.upstream_model]
    if config.convert != "auto" or config.pooler_config:
        facts.append(json.dumps([config.convert, config.pooler_config], sort_keys=True))
    digest = hashlib.sha256(json.dumps(facts).encode())
    if "://" not in config.model:
        for piece in _sample_checkpoint(config):
            digest.update(piece)
    return digest.hexdigest()[:16]


def _sample_checkpoint(config: ModelConfig) -> Iterator[bytes]:
    check_before_loading(config)
    if config.ray_address:  # only the replicas download the weights
        config = replace(config, load_format="dummy")
    checkpoint = locate(config, vet=lambda found: find_spec(config, found))
    has_weights = config.load_format != "dummy"
    if checkpoint.commit and not has_weights:
        yield checkpoint.commit.encode()
        return
    shards = checkpoint.list_shards() if checkpoint.can_list_tensors() else []
    modules = [f"{path}/config.json" for _, path in checkpoint.read_modules() if path]
    modules += [*SENTENCE_SETTINGS, *checkpoint.list_module_weights(checkpoint)] if modules else []
    paths = [
        *map(checkpoint.find, (*_MODEL_FILES, *shards, *modules)),
        *map(checkpoint.tokenizer_home.find, _TOKENIZER_FILES),
    ]
    for path in filter(None, paths):
        yield from _sample_file(path)


def _sample_file(path: Path) -> Iterator[bytes]:
    """All of a small file. Of a large one, evenly spaced blocks and the start of each tensor."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        offsets = {*range(0, size, max(size // _NUM_BLOCKS, _BLOCK_BYTES))}
        if path.suffix == ".safetensors":
            offsets.update(offset for offset in _tensor_offsets(file) if 0 <= offset < size)
        yield size.to_bytes(8)
        for offset in sorted(offsets):
            yield os.pread(file.fileno(), _BLOCK_BYTES, offset)


def _tensor_offsets(file: BinaryIO) -> list[int]:
    header_bytes = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
    # Loading says what is wrong with a damaged file.
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        return [8 + header_bytes + int(entry["data_offsets"][0]) for entry in header.values()]
    return []
