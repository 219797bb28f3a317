"""Joins a transformers model to the engine and to text handling."""

import logging
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenmill.backends.transformers import models
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate_tokenizer
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.core.resources import usable_cores
from tokenmill.engine.cache.capacity import Capacity, wanted_context
from tokenmill.engine.engine import Engine
from tokenmill.pipeline.builder import PipelineBuilder
from tokenmill.pipeline.pipeline import Pipeline

logger = logging.getLogger(__name__)

LACKS = "no batching, prefix cache, speculation or quantization, and no promise of the same bits"
# Each running sequence has a cache of its own, and they take turns, so more only cost memory.
_DEFAULT_MAX_SEQUENCES = 8
_DEFAULT_CONTEXT = 8192  # of a model that states no limit
_LOADING_SETTINGS = ("revision", "load_format", "dtype", "device", "trust_remote_code")


def choose_context(config: ModelConfig, model: Any) -> int:
    limit = models.max_positions(model) or config.max_model_len or _DEFAULT_CONTEXT
    return wanted_context(config, limit)


def serve_checkpoint(config: ModelConfig, checkpoint: Checkpoint) -> Pipeline:
    model = models.load_model(config, checkpoint)
    return _serve(replace(config, threads=config.threads or usable_cores()), checkpoint, model)


def serve_objects(model: Any, tokenizer: Any, settings: dict[str, Any]) -> Pipeline:
    """Their files are written out and read back, so that text is handled as for any checkpoint."""
    is_named = tokenizer is None or isinstance(tokenizer, str | os.PathLike)
    if not hasattr(model, "generation_config") or not (
        is_named or hasattr(tokenizer, "save_pretrained")
    ):
        raise LoadError(
            "The model must be a hub id, a path or a causal language model of transformers, and "
            "the tokenizer a hub id, a path or a tokenizer of transformers."
        )
    if model.config.is_encoder_decoder:
        raise LoadError(f"{type(model).__name__} has an encoder. Use a causal language model.")
    name = model.name_or_path or type(model).__name__
    config = ModelConfig.from_keywords(
        name, settings | {"tokenizer": tokenizer if is_named else None}
    )
    models.refuse_settings(config, _LOADING_SETTINGS)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint(Path(folder))
        model.config.to_json_file(checkpoint.folder / "config.json")
        (checkpoint.folder / "generation_config.json").write_text(
            model.generation_config.to_json_string()
        )
        if config.tokenizer:
            checkpoint.tokenizer_home = locate_tokenizer(config)
        elif tokenizer is not None:
            checkpoint.tokenizer_home = Checkpoint(checkpoint.folder / "tokenizer")
            tokenizer.save_pretrained(checkpoint.tokenizer_home.folder)
        return _serve(config, checkpoint, model)


def _serve(config: ModelConfig, checkpoint: Checkpoint, model: Any) -> Pipeline:
    import torch

    from tokenmill.backends.transformers.backend import TransformersBackend

    context = choose_context(config, model)
    vocab_size = model.config.get_text_config().vocab_size
    text = PipelineBuilder.load(config, checkpoint, vocab_size)
    max_sequences = config.max_num_seqs or _DEFAULT_MAX_SEQUENCES
    if config.threads:
        torch.set_num_threads(config.threads)
    backend = TransformersBackend(model.eval(), max_sequences)
    whole_prompts = replace(
        config,
        max_num_seqs=max_sequences,
        max_num_batched_tokens=max_sequences * context,
        speculation="off",
    )
    logger.warning("%s runs through transformers: %s.", config.model, LACKS)
    capacity = Capacity(num_pages=0, max_model_len=context, windows=())
    return text.join(Engine(backend, whole_prompts, capacity, vocab_size, text.tokenizer))
