"""Assembles a model from its settings: checkpoint, backend, engine and text handling."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tokenmill.backends.base import BackendConfig
from tokenmill.backends.cache_layout import CacheLayout
from tokenmill.backends.cuda.availability import check_gpus, mention_unused_gpu
from tokenmill.backends.formats import plan_formats
from tokenmill.backends.transformers.models import vet as vet_fallback
from tokenmill.checkpoints.adapter import NotAModelError
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate
from tokenmill.checkpoints.quantized.random_tensors import RandomQuantizedTensors
from tokenmill.checkpoints.tensors import DTYPES, RandomTensors, Tensors
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError, UnsupportedModelError
from tokenmill.core.resources import available_memory_bytes, format_bytes
from tokenmill.engine.adapters import AdapterStore
from tokenmill.engine.cache.capacity import pages_per_sequence, plan_capacity, wanted_context
from tokenmill.engine.engine import Engine
from tokenmill.engine.memory_budget import MemoryBudget
from tokenmill.engine.pooling import PoolingEngine
from tokenmill.loader import fallback
from tokenmill.loader.adapters import StartingAdapters, store_for_replicas
from tokenmill.loader.disk_cache import plan_storage
from tokenmill.loader.drafting import Drafting
from tokenmill.loader.preflight import check_before_loading
from tokenmill.loader.vision import bind_with_tower
from tokenmill.models.adapters import AdapterBinder
from tokenmill.models.encoders import describe_encoder
from tokenmill.models.families import describe
from tokenmill.models.graph import ModelSpec
from tokenmill.models.layers.encoder import Encoder
from tokenmill.models.options import Options
from tokenmill.pipeline.builder import PipelineBuilder
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.pipeline.pooling.pooler import Pooler

if TYPE_CHECKING:
    from tokenmill.backends.cpu.backend import CpuBackend
    from tokenmill.backends.cuda.backend import CudaBackend

logger = logging.getLogger(__name__)

_FALLBACK_SUMMARY = "It runs through transformers."


@dataclass(frozen=True)
class Loaded:
    model: Pipeline
    summary: str  # what runs the model, in a sentence or two

    @property
    def weight_bytes(self) -> int:
        """0 where that is not known."""
        return 0

    def close(self) -> None:
        self.model.close()


@dataclass(frozen=True)
class LoadedEngine(Loaded):
    backend: "CpuBackend | CudaBackend"

    @property
    def weight_bytes(self) -> int:
        return self.backend.weight_bytes


def load(config: ModelConfig, budget: MemoryBudget | None = None) -> Loaded:
    check_before_loading(config)
    if "://" in config.model:
        from tokenmill.upstreams.connect import connect  # brings an HTTP client

        return Loaded(*connect(config))
    adapters = StartingAdapters.find(config)
    try:
        return _load_files(config, adapters, budget)
    except NotAModelError:
        config, adapters = adapters.with_own(config)
    check_before_loading(config)
    return _load_files(config, adapters, budget)


def _load_files(
    config: ModelConfig, adapters: StartingAdapters, budget: MemoryBudget | None
) -> Loaded:
    config = adapters.make_room(config)
    if config.is_replicated:
        from tokenmill.cluster.connect import connect_replicas

        store = store_for_replicas(config, lambda found: find_spec(config, found))
        # Jobs tell the replicas of their adapters.
        bare = replace(config, enable_lora=config.uses_lora, lora_modules=())
        model, summary = connect_replicas(bare, budget, load, lambda f: find_spec(config, f))
        adapters.attach(model, store)
        return Loaded(model, summary)
    drafting = Drafting(config, open_tensors)
    checkpoint = _fetch(config, vet=lambda found: find_spec(config, found))
    spec = find_spec(config, checkpoint)
    if isinstance(spec, ModelSpec):
        return _load_engine(config, checkpoint, spec, adapters, drafting, budget)
    logger.warning("The decoder cannot run this model: %s", spec)
    # transformers tells nothing before it has loaded, so the files stand for the weights.
    shards = checkpoint.list_shards() if budget and config.load_format != "dummy" else ()
    _reserve_weights(config, budget, sum((checkpoint.folder / n).stat().st_size for n in shards))
    return Loaded(fallback.serve_checkpoint(config, checkpoint), _FALLBACK_SUMMARY)


def load_objects(model: Any, tokenizer: Any, settings: dict[str, Any]) -> Loaded:
    """Serves a model of transformers that is in memory already."""
    return Loaded(fallback.serve_objects(model, tokenizer, settings), _FALLBACK_SUMMARY)


def load_engine(config: ModelConfig) -> LoadedEngine:
    """Refuses what `load` would leave to transformers."""
    checkpoint = _fetch(config, vet=lambda found: describe(found.read_config()))
    spec = describe(checkpoint.read_config(), config.max_model_len)
    adapters, drafting = StartingAdapters.find(config), Drafting(config, open_tensors)
    return _load_engine(adapters.make_room(config), checkpoint, spec, adapters, drafting)


def find_spec(config: ModelConfig, checkpoint: Checkpoint) -> ModelSpec | UnsupportedModelError:
    """An error is returned if transformers can run the model instead, and else raised."""
    if encoder := describe_encoder(checkpoint, config):
        if config.is_replicated or config.uses_lora:
            raise LoadError(
                f"Replicas and LoRA adapters are for models that generate, and {config.model} is "
                f"to {encoder.tasks[0]}. Leave out their settings for this model."
            )
        return encoder
    try:
        return describe(checkpoint.read_config(), config.max_model_len)
    except UnsupportedModelError as error:
        vet_fallback(config, checkpoint, str(error))
        return error


def _fetch(config: ModelConfig, vet: Callable[[Checkpoint], object]) -> Checkpoint:
    if config.device == "cuda":
        check_gpus(config.tensor_parallel_size)  # before a download that would be in vain
    checkpoint = locate(config, vet)
    if checkpoint.commit:
        logger.info("Loading %s at commit %s.", config.model, checkpoint.commit)
    return checkpoint


def _load_engine(
    config: ModelConfig,
    checkpoint: Checkpoint,
    spec: ModelSpec,
    adapters: StartingAdapters,
    drafting: Drafting,
    budget: MemoryBudget | None = None,
) -> LoadedEngine:
    """Everything that can be refused quickly is checked before the weights are read."""
    spec, context = drafting.complete(spec), wanted_context(config, spec.max_positions)
    reopen = functools.partial(open_tensors, checkpoint, spec, config.load_format == "dummy")
    open_storage = plan_storage(config, checkpoint)
    tensors = reopen()
    text = PipelineBuilder.load(config, checkpoint, spec.vocab_size)
    model, tower = bind_with_tower(spec, text.find_tower(checkpoint), tensors)
    if tower and tower.max_joint_tokens:
        # A step may run over its budget, to the end of an image whose tokens see each other.
        step_tokens = config.max_step_tokens + tower.max_joint_tokens
        config = replace(config, max_num_batched_tokens=step_tokens)
    formats = plan_formats(model, tensors, config)
    layout = CacheLayout.plan(model.caches, context)
    pooler = None
    if isinstance(spec, Encoder):
        pooler = Pooler.load(config, checkpoint, spec, text.tokenizer)
        context = pooler.max_model_len
    for conversion in formats.describe_conversions():
        logger.info("%s.", conversion)
    if formats.widening:
        logger.warning(formats.widening)

    _reserve_weights(config, budget, formats.weight_bytes + drafting.num_bytes)
    with _explaining_memory_errors(), contextlib.ExitStack() as on_error:
        drafting.start(_backend_class(config), on_error)
        backend = _backend_class(config)(
            BackendConfig(
                model=model,
                formats=formats,
                cache=layout,
                # A GPU's worker opens them again, since open files cannot be sent.
                open_tensors=reopen if config.device == "cuda" else lambda: tensors,
                settings=config,
                context=context,
            )
        )
        on_error.callback(backend.close)
        summary = f"Kernel set: {backend.kernel_set}. Threads: {backend.num_threads}."
        if pooler:
            pooler = replace(pooler, weight_format=backend.weight_format)
            pipeline = text.join(PoolingEngine(backend, config, spec.vocab_size, context), pooler)
            on_error.pop_all()
            logger.info(
                "Weights: %s in %s. It can %s. Context: %d tokens.",
                *(format_bytes(backend.weight_bytes), backend.weight_format),
                *(" and ".join(spec.tasks), context),
            )
            return LoadedEngine(pipeline, summary, backend)
        info = backend.info
        if info.allowed_bytes is not None:
            info = replace(info, allowed_bytes=max(info.allowed_bytes - drafting.num_bytes, 0))
        sizes = context, info.page_tokens, config.max_step_tokens, info.state_pages
        context_bytes = pages_per_sequence(layout.windows, *sizes) * info.page_bytes
        if budget and config.device != "cuda":
            fixed_bytes = backend.weight_bytes + drafting.num_bytes
            config = budget.reserve_with_cache(config, fixed_bytes, context_bytes)
            info = replace(info, free_bytes=available_memory_bytes())  # others may have left
        capacity = plan_capacity(config, context, layout.windows, info)
        backend.allocate_cache(capacity.num_pages)
        store = None
        if config.uses_lora:
            store = AdapterStore(config, AdapterBinder(spec, model, tensors), backend.pack_adapter)
        speculator = drafting.speculator(backend, spec.vocab_size)
        extras = text.tokenizer, store, tower, open_storage(backend), speculator
        engine = Engine(backend, config, capacity, spec.vocab_size, *extras)
        on_error.pop_all()

    cache_bytes = capacity.num_pages * info.page_bytes
    logger.info(
        "Weights: %s in %s. KV cache: up to %s for %d tokens. Context: %d tokens.",
        format_bytes(backend.weight_bytes),
        backend.weight_format,
        format_bytes(cache_bytes),
        cache_bytes * -(-context // info.page_tokens) * info.page_tokens // context_bytes,
        capacity.max_model_len,
    )
    pipeline = text.join(engine, tower=tower)
    adapters.attach(pipeline, store)
    return LoadedEngine(pipeline, summary, backend)


def _backend_class(config: ModelConfig) -> type["CpuBackend | CudaBackend"]:
    """Only a GPU needs torch, and only a CPU needs the extension."""
    if config.device == "cuda":
        from tokenmill.backends.cuda.backend import CudaBackend

        return CudaBackend
    from tokenmill.backends.cpu.backend import CpuBackend

    if config.device == "auto":
        mention_unused_gpu()
    return CpuBackend


def _reserve_weights(config: ModelConfig, budget: MemoryBudget | None, weight_bytes: int) -> None:
    if budget and config.device == "cuda":
        budget.reserve(0, gpu_share=config.gpu_memory_utilization)
    elif budget:
        budget.reserve(weight_bytes)


@contextlib.contextmanager
def _explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise LoadError(
            "The system refused the memory for this model. Lower --kv-cache-memory, use "
            "--quantization int8 or int4, or choose a smaller model."
        ) from error


def open_tensors(checkpoint: Checkpoint, spec: ModelSpec, is_dummy: bool) -> Tensors:
    if not is_dummy:
        return checkpoint.open_tensors(spec.optional_prefix)
    options = Options(checkpoint.read_config())
    key = "dtype" if "dtype" in options else "torch_dtype"
    dtype_name = options.choice(key, {name: name for name in DTYPES}, "float32")
    if scheme := checkpoint.read_quantization():
        return RandomQuantizedTensors(dtype_name, scheme, spec.optional_prefix)
    return RandomTensors(dtype_name)
