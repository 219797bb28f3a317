"""Finds and loads what --speculative-config drafts with."""

import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast, get_args

from tokenmill.backends.base import Backend, BackendConfig
from tokenmill.backends.cache_layout import CacheLayout
from tokenmill.backends.formats import plan_formats
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate
from tokenmill.checkpoints.tensors import DTYPES, RandomTensors, Tensors
from tokenmill.core.config import ModelConfig, Quantization
from tokenmill.core.errors import LoadError, UnsupportedModelError
from tokenmill.core.log_once import warn_once
from tokenmill.core.resources import format_bytes
from tokenmill.core.speculative_config import SpeculativeConfig
from tokenmill.engine.cache.capacity import Capacity
from tokenmill.engine.speculation.draft_model import MAX_PASS_TOKENS, NUM_SLOTS, DraftModel
from tokenmill.engine.speculation.mtp import MtpDrafts
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.loader.preflight import check_before_loading
from tokenmill.models.families import describe
from tokenmill.models.graph import Model, ModelSpec
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.recurrence import RecurrentOp

logger = logging.getLogger(__name__)

OpenTensors = Callable[[Checkpoint, ModelSpec, bool], Tensors]

_MAX_CACHE_BYTES = 2**30  # unless its `max_model_len` is given; longer sequences get no drafts
_MAX_SHARE_OF_DIFFERENT_TOKENS = 0.01  # models of one line often differ in their special tokens


class Drafting:
    """Made before the served model's weights are fetched, so that a refusal costs no download.

    It does nothing for a model that runs through transformers, or if no drafts are asked for.
    """

    num_bytes = 0  # of a draft model's weights, and once it has started, of its cache too

    def __init__(self, config: ModelConfig, open_tensors: OpenTensors) -> None:
        self._wanted = wanted = config.model_drafts
        self._draft_config: BackendConfig | None = None
        self._draft_model: DraftModel | None = None
        if wanted is None:
            return
        try:
            served = _locate_outline(config)
            spec = describe(served.read_config(), config.max_model_len)
        except UnsupportedModelError:
            warn_once(f"--speculative-config is ignored: nothing can draft for {config.model}.")
            self._wanted = None
            return
        if wanted.method == "mtp":
            if not (isinstance(spec, Decoder) and spec.mtp):
                raise LoadError(
                    f"{config.model} has no multi-token-prediction layer that Tokenmill can run. "
                    'Give --speculative-config a "model" to draft with, or leave it out.'
                )
            return
        try:
            self._draft_config = _plan_draft_model(config, wanted, served, spec, open_tensors)
        except LoadError as error:
            raise LoadError(f"{wanted.model} cannot draft for {config.model}. {error}") from error
        self.num_bytes = self._draft_config.formats.weight_bytes

    def complete(self, spec: ModelSpec) -> ModelSpec:
        """With its multi-token-prediction layer, if that is to draft."""
        is_wanted = self._wanted and self._wanted.method == "mtp"
        return replace(spec, uses_mtp=True) if is_wanted and isinstance(spec, Decoder) else spec

    def start(
        self, backend_class: Callable[[BackendConfig], Backend], on_error: contextlib.ExitStack
    ) -> None:
        """Before the served model, whose cache takes the memory that is left."""
        if (config := self._draft_config) is None:
            return
        backend = backend_class(config)
        on_error.callback(backend.close)
        info, windows = backend.info, config.cache.windows
        context_pages = -(-config.context // info.page_tokens) * len(windows)
        num_pages = min(_MAX_CACHE_BYTES, info.free_bytes // 8) // info.page_bytes
        least_pages = context_pages if config.settings.max_model_len else len(windows)
        num_pages = min(max(num_pages, least_pages), NUM_SLOTS * context_pages)
        backend.allocate_cache(num_pages)
        logger.info(
            "Drafts: from %s, with %s of weights in %s, for the first %d tokens of a sequence.",
            config.settings.model,
            format_bytes(self.num_bytes),
            config.formats.weight_format,
            min(config.context, num_pages // len(windows) * info.page_tokens),
        )
        self.num_bytes += num_pages * info.page_bytes
        capacity = Capacity(num_pages, config.context, windows)
        self._draft_model = DraftModel(backend, capacity, config.model.vocab_size)

    def speculator(self, served: Backend, vocab_size: int) -> Speculator | None:
        if self._wanted is None:
            return None
        source = self._draft_model or MtpDrafts(served)
        return Speculator(source, self._wanted.num_speculative_tokens, vocab_size)


def _locate_outline(config: ModelConfig) -> Checkpoint:
    """All but the weights."""
    return locate(replace(config, load_format="dummy"), lambda found: describe(found.read_config()))


def _plan_draft_model(
    served_config: ModelConfig,
    wanted: SpeculativeConfig,
    served: Checkpoint,
    served_spec: ModelSpec,
    open_tensors: OpenTensors,
) -> BackendConfig:
    config = _settings_of(served_config, wanted)
    check_before_loading(config)
    outline = _locate_outline(config)
    spec = describe(outline.read_config())
    if not isinstance(spec, Decoder):
        raise LoadError("It generates no text.")
    if any(isinstance(op, RecurrentOp) for op in spec.bind(RandomTensors("float32")).ops):
        raise LoadError("It has recurrent layers, which cannot take back a rejected draft.")
    _check_vocabularies(outline, spec, served, served_spec)
    checkpoint = locate(config, vet=lambda found: None)
    reopen = functools.partial(open_tensors, checkpoint, spec, config.load_format == "dummy")
    model = spec.bind(tensors := reopen())
    config = replace(config, quantization=_choose_quantization(config, wanted, model, tensors))
    limits = (served_config.max_model_len or served_spec.max_positions, wanted.max_model_len)
    context = min([spec.max_positions, *filter(None, limits)])
    return BackendConfig(
        model=model,
        formats=plan_formats(model, tensors, config),
        cache=CacheLayout.plan(model.caches, context),
        open_tensors=reopen,
        settings=config,
        context=context,
    )


def _settings_of(config: ModelConfig, wanted: SpeculativeConfig) -> ModelConfig:
    """It runs where the served model does, but on one GPU at most."""
    shared = ("require_revision", "hf_token", "download_dir", "load_format", "device", "kernels")
    settings: dict[str, Any] = {name: getattr(config, name) for name in (*shared, "threads")}
    return ModelConfig(
        model=wanted.model,
        revision=wanted.revision,
        max_model_len=wanted.max_model_len,
        max_num_seqs=NUM_SLOTS,
        max_num_batched_tokens=MAX_PASS_TOKENS,
        **settings,
    )


def _choose_quantization(
    config: ModelConfig, wanted: SpeculativeConfig, model: Model, tensors: Tensors
) -> Quantization:
    """Its errors cost only some drafts, and its size costs on each one."""
    if wanted.quantization in get_args(Quantization):
        return cast(Quantization, wanted.quantization)
    is_wide = plan_formats(model, tensors, config).weight_format in DTYPES
    return "int8" if is_wide and config.device != "cuda" else "none"


def _check_vocabularies(
    draft: Checkpoint, spec: ModelSpec, served: Checkpoint, served_spec: ModelSpec
) -> None:
    own, other = (each.tokenizer_home.build_tokenizer() for each in (draft, served))
    if own and other:
        ids = range(max(own.get_vocab_size(), other.get_vocab_size()))
        count = sum(own.id_to_token(id) != other.id_to_token(id) for id in ids)
        fault = count > _MAX_SHARE_OF_DIFFERENT_TOKENS * len(ids) and f"{count} of their ids differ"
    else:
        size = served_spec.vocab_size
        fault = spec.vocab_size != size and f"they have {spec.vocab_size} and {size} tokens"
    if fault:
        raise LoadError(f"Its vocabulary is another: {fault}. Choose a model of the same line.")
