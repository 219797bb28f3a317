"""Assembles a model from its settings: checkpoint, backend, engine and text handling."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate
from tokenmill.checkpoints.tensors import DTYPES, RandomTensors, SafetensorsFiles, Tensors
from tokenmill.config import ModelConfig
from tokenmill.engine.capacity import plan_capacity, wanted_context
from tokenmill.engine.engine import Engine
from tokenmill.errors import LoadError
from tokenmill.models.families import describe
from tokenmill.models.options import Options
from tokenmill.models.spec import DecoderSpec
from tokenmill.models.weights import plan_weights
from tokenmill.resources import available_memory_bytes, format_bytes
from tokenmill.text.chat_template import ChatTemplate, find_template_source
from tokenmill.text.defaults import GenerationDefaults
from tokenmill.text.model import Model
from tokenmill.text.prompts import PromptEncoder
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.backends.cpu.backend import CpuBackend

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    model: Model
    backend: "CpuBackend"
    has_chat_template: bool


def load(config: ModelConfig) -> Loaded:
    """Everything that can be refused quickly is checked before the weights are read."""
    checkpoint = locate(config, vet=lambda found: describe(found.read_config()))
    if checkpoint.commit:
        logger.info("Loading %s at commit %s.", config.model, checkpoint.commit)
    spec = describe(checkpoint.read_config())
    context = wanted_context(config, spec.max_positions)
    tensors = _open_tensors(config, checkpoint, spec)
    weights = plan_weights(spec, tensors)

    tokenizer = Tokenizer.load(checkpoint)
    if tokenizer is None:
        logger.warning("%s has no tokenizer.json: prompts must be token ids.", config.model)
    source = find_template_source(checkpoint, config.chat_template)
    template = ChatTemplate(source, tokenizer.named_tokens) if source and tokenizer else None
    defaults = GenerationDefaults.load(checkpoint, tokenizer, spec.vocab_size)

    from tokenmill.backends.cpu.backend import CpuBackend  # only this device needs the extension

    try:
        backend = CpuBackend(spec, weights, tensors, config)
        capacity = plan_capacity(
            config, context, backend.page_tokens, backend.page_bytes, available_memory_bytes()
        )
        backend.allocate_pages(capacity.num_pages)
    except MemoryError as error:
        raise LoadError(
            "The system refused the memory for this model. Lower --kv-cache-memory, use "
            "--quantization int8 or int4, or choose a smaller model."
        ) from error
    logger.info(
        "Weights: %s in %s. KV cache: up to %s for %d tokens. Context: %d tokens.",
        format_bytes(backend.weight_bytes),
        backend.weight_format,
        format_bytes(capacity.num_pages * backend.page_bytes),
        capacity.num_pages * backend.page_tokens,
        capacity.max_model_len,
    )

    prompts = PromptEncoder(
        tokenizer,
        template,
        vocab_size=spec.vocab_size,
        max_model_len=capacity.max_model_len,
        allow_control_tokens=config.allow_control_tokens,
        truncate=config.truncate,
    )
    model = Model(
        Engine(backend, config, spec.vocab_size, capacity.max_model_len),
        tokenizer,
        prompts,
        defaults,
        name=config.served_model_name or config.model,
        origin=config.model,
        commit=checkpoint.commit,
    )
    return Loaded(model, backend, has_chat_template=template is not None)


def _open_tensors(config: ModelConfig, checkpoint: Checkpoint, spec: DecoderSpec) -> Tensors:
    if config.load_format != "dummy":
        return SafetensorsFiles(checkpoint, spec.names.optional_prefix)
    options = Options(checkpoint.read_config())
    key = "dtype" if "dtype" in options else "torch_dtype"
    return RandomTensors(options.choice(key, {name: name for name in DTYPES}, "float32"))
