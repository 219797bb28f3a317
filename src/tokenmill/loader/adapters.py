"""The adapters that a model is served with from its start."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from tokenmill.checkpoints.adapter import AdapterCheckpoint
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate, locate_adapter
from tokenmill.checkpoints.selection import Files
from tokenmill.checkpoints.tensors import RandomTensors
from tokenmill.checkpoints.vocabularies import choose_vocabulary_files
from tokenmill.core.config import DEFAULT_GPU_LORA_RANK, ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.engine.adapters import AdapterStore
from tokenmill.models.adapters import AdapterBinder
from tokenmill.models.families import describe
from tokenmill.pipeline.pipeline import Pipeline

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingAdapters:
    """Found before the model, so that one which is refused costs no download of its weights."""

    named: dict[str, AdapterCheckpoint]
    own: AdapterCheckpoint | None = None  # it was named in the model's place

    @classmethod
    def find(cls, config: ModelConfig) -> Self:
        return cls({name: locate_adapter(at, config) for name, at in config.lora_origins.items()})

    def with_own(self, config: ModelConfig) -> tuple[ModelConfig, Self]:
        """For a `config.model` that is an adapter. Also gives the settings of its base model."""
        own = locate(config, vet=lambda found: None)
        assert isinstance(own, AdapterCheckpoint)
        base, revision = (own.options.get(key) for key in ("base_model_name_or_path", "revision"))
        if not isinstance(base, str) or not base.strip() or "://" in base:
            raise LoadError(
                f"The adapter {config.model} names no base model. Serve the model that it was "
                f"trained on, with --lora-modules NAME={config.model}"
            )
        logger.info("%s is an adapter of %s.", config.model, base)
        # Its own tokenizer comes with the chat template that it was trained with.
        has_tokenizer = choose_vocabulary_files(Files.list_folder(own.folder))
        base_config = replace(
            config,
            model=base,
            revision=revision if isinstance(revision, str) else None,
            served_model_name=config.served_model_name or config.model,
            tokenizer=config.tokenizer or (str(own.folder) if has_tokenizer else None),
            enable_lora=True,
        )
        return base_config, replace(self, own=own)

    def make_room(self, config: ModelConfig) -> ModelConfig:
        """A GPU sets memory aside for one rank."""
        if config.device != "cuda" or not config.uses_lora or config.max_lora_rank:
            return config
        ranks = (found.max_rank for found in (*self.named.values(), self.own) if found)
        return replace(config, max_lora_rank=max([DEFAULT_GPU_LORA_RANK, *ranks]))

    def attach(self, model: Pipeline, store: AdapterStore | None) -> None:
        """Closes the model if an adapter does not fit it."""
        if store is None:
            return
        with contextlib.ExitStack() as on_error:
            on_error.callback(model.close)
            model.adapter_source = store
            model.named_adapters = {name: store.add(name, at) for name, at in self.named.items()}
            if self.own:
                model.adapter = store.add(model.name, self.own)
                model.origin, model.commit = self.own.origin, self.own.commit
            on_error.pop_all()


def store_for_replicas(
    config: ModelConfig, vet: Callable[[Checkpoint], object]
) -> AdapterStore | None:
    """It checks adapters and tells their digests. Each replica reads the weights for itself."""
    if not config.uses_lora:
        return None
    vet(checkpoint := locate(replace(config, load_format="dummy"), vet))
    spec, tensors = describe(checkpoint.read_config()), RandomTensors("float32")
    return AdapterStore(config, AdapterBinder(spec, spec.bind(tensors), tensors), lambda _: ())
