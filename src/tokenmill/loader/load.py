"""Assembles a model from its settings: checkpoint, backend, engine and text handling."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenmill.backends.cuda.availability import check_cards, mention_unused_card
from tokenmill.backends.transformers.models import vet as vet_fallback
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate
from tokenmill.checkpoints.tensors import DTYPES, RandomTensors, Tensors
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError, UnsupportedModelError
from tokenmill.core.resources import available_memory_bytes, format_bytes
from tokenmill.engine.cache.capacity import Capacity, plan_capacity, wanted_context
from tokenmill.engine.engine import Engine
from tokenmill.engine.memory_budget import MemoryBudget
from tokenmill.loader import fallback
from tokenmill.loader.preflight import check_before_loading
from tokenmill.models.families import describe
from tokenmill.models.options import Options
from tokenmill.models.plan import plan_weights
from tokenmill.models.spec import DecoderSpec
from tokenmill.models.weights import DecoderWeights
from tokenmill.pipeline.builder import PipelineBuilder
from tokenmill.pipeline.pipeline import Pipeline

if TYPE_CHECKING:
    from tokenmill.backends.cpu.backend import CpuBackend
    from tokenmill.backends.cuda.backend import CudaBackend

logger = logging.getLogger(__name__)

_FALLBACK_SUMMARY = "It runs through transformers."


@dataclass(frozen=True)
class Loaded:
    model: Pipeline
    summary: str  # what runs the model, in a sentence or two

    def close(self) -> None:
        self.model.close()


@dataclass(frozen=True)
class LoadedEngine(Loaded):
    backend: "CpuBackend | CudaBackend"

    def close(self) -> None:
        super().close()
        self.backend.close()


def load(config: ModelConfig, room: MemoryBudget | None = None) -> Loaded:
    check_before_loading(config)
    if "://" in config.model:
        from tokenmill.upstreams.connect import connect  # brings an HTTP client

        return Loaded(*connect(config))
    if config.is_replicated:
        from tokenmill.cluster.connect import connect_replicas

        return Loaded(*connect_replicas(config, room, load, lambda found: find_spec(config, found)))
    checkpoint = _fetch(config, vet=lambda found: find_spec(config, found))
    spec = find_spec(config, checkpoint)
    if isinstance(spec, DecoderSpec):
        return _load_decoder(config, checkpoint, spec, room)
    logger.warning("The decoder cannot run this model: %s", spec)
    if room and config.load_format != "dummy":  # transformers tells nothing before it has loaded
        room.reserve(sum((checkpoint.folder / n).stat().st_size for n in checkpoint.list_shards()))
    return Loaded(fallback.serve_checkpoint(config, checkpoint), _FALLBACK_SUMMARY)


def load_objects(model: Any, tokenizer: Any, settings: dict[str, Any]) -> Loaded:
    """Serves a model of transformers that is in memory already."""
    return Loaded(fallback.serve_objects(model, tokenizer, settings), _FALLBACK_SUMMARY)


def load_engine(config: ModelConfig) -> LoadedEngine:
    """Refuses what `load` would leave to transformers."""
    checkpoint = _fetch(config, vet=lambda found: describe(found.read_config()))
    spec = describe(checkpoint.read_config(), config.max_model_len)
    return _load_decoder(config, checkpoint, spec)


def find_spec(config: ModelConfig, checkpoint: Checkpoint) -> DecoderSpec | UnsupportedModelError:
    """An error is returned if transformers can run the model instead, and else raised."""
    try:
        return describe(checkpoint.read_config(), config.max_model_len)
    except UnsupportedModelError as error:
        vet_fallback(config, checkpoint, str(error))
        return error


def _fetch(config: ModelConfig, vet: Callable[[Checkpoint], object]) -> Checkpoint:
    if config.device == "cuda":
        check_cards(config.tensor_parallel_size)  # before a download that would be in vain
    checkpoint = locate(config, vet)
    if checkpoint.commit:
        logger.info("Loading %s at commit %s.", config.model, checkpoint.commit)
    return checkpoint


def _load_decoder(
    config: ModelConfig, checkpoint: Checkpoint, spec: DecoderSpec, room: MemoryBudget | None = None
) -> LoadedEngine:
    """Everything that can be refused quickly is checked before the weights are read."""
    context = wanted_context(config, spec.max_positions)
    tensors = open_tensors(checkpoint, spec, is_dummy=config.load_format == "dummy")
    weights = plan_weights(spec, tensors)
    text = PipelineBuilder.load(config, checkpoint, spec.vocab_size)

    backend: CpuBackend | CudaBackend
    if config.device == "cuda":
        if room:
            room.reserve(0, gpu_share=config.gpu_memory_utilization)
        backend, capacity = _load_on_cards(config, checkpoint, spec, weights, context)
    else:
        backend, capacity = _load_on_cpu(config, tensors, spec, weights, context, room)
    logger.info(
        "Weights: %s in %s. KV cache: up to %s for %d tokens. Context: %d tokens.",
        format_bytes(backend.weight_bytes),
        backend.weight_format,
        format_bytes(capacity.num_pages * backend.page_bytes),
        capacity.num_pages * backend.page_tokens,
        capacity.max_model_len,
    )

    engine = Engine(backend, config, spec.vocab_size, capacity.max_model_len, text.tokenizer)
    summary = f"Kernel set: {backend.kernel_set}. Threads: {backend.num_threads}."
    return LoadedEngine(text.join(engine), summary, backend)


def _load_on_cpu(
    config: ModelConfig,
    tensors: Tensors,
    spec: DecoderSpec,
    weights: DecoderWeights,
    context: int,
    room: MemoryBudget | None,
) -> tuple["CpuBackend", Capacity]:
    from tokenmill.backends.cpu.backend import CpuBackend  # only this device needs the extension
    from tokenmill.backends.cpu.formats import WeightFormats

    if config.device == "auto":
        mention_unused_card()
    try:
        if room:
            room.reserve(WeightFormats(tensors, config).total_bytes(weights))
        backend = CpuBackend(spec, weights, tensors, config)
        if room:
            context_bytes = -(-context // backend.page_tokens) * backend.page_bytes
            config = room.reserve_with_cache(config, backend.weight_bytes, context_bytes)
        capacity = plan_capacity(
            config, context, backend.page_tokens, backend.page_bytes, available_memory_bytes()
        )
        backend.allocate_pages(capacity.num_pages)
    except MemoryError as error:
        raise LoadError(
            "The system refused the memory for this model. Lower --kv-cache-memory, use "
            "--quantization int8 or int4, or choose a smaller model."
        ) from error
    return backend, capacity


def _load_on_cards(
    config: ModelConfig,
    checkpoint: Checkpoint,
    spec: DecoderSpec,
    weights: DecoderWeights,
    context: int,
) -> tuple["CudaBackend", Capacity]:
    from tokenmill.backends.cuda.backend import CudaBackend  # only this device needs torch
    from tokenmill.backends.cuda.model_runner import WorkerConfig

    reopen = functools.partial(open_tensors, checkpoint, spec, config.load_format == "dummy")
    backend = CudaBackend(WorkerConfig(spec, weights, reopen, config, context))
    try:
        sizes = backend.page_tokens, backend.page_bytes, backend.free_bytes, backend.allowed_bytes
        capacity = plan_capacity(config, context, *sizes)
        backend.allocate_pages(capacity.num_pages)
    except BaseException:
        backend.close()
        raise
    return backend, capacity


def open_tensors(checkpoint: Checkpoint, spec: DecoderSpec, is_dummy: bool) -> Tensors:
    if not is_dummy:
        return checkpoint.open_tensors(spec.names.optional_prefix)
    options = Options(checkpoint.read_config())
    key = "dtype" if "dtype" in options else "torch_dtype"
    return RandomTensors(options.choice(key, {name: name for name in DTYPES}, "float32"))
