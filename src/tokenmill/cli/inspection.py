"""What loading a model would come to, found by the steps of loading that read no weights."""

import textwrap
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tokenmill.backends.cuda.availability import free_gpu_bytes
from tokenmill.backends.formats import plan_formats
from tokenmill.backends.transformers import models as fallback_models
from tokenmill.checkpoints.adapter import NotAModelError
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate
from tokenmill.checkpoints.tensors import DTYPES
from tokenmill.core.config import ModelConfig
from tokenmill.core.resources import available_memory_bytes
from tokenmill.engine.cache.capacity import wanted_context
from tokenmill.loader import fallback
from tokenmill.loader.adapters import StartingAdapters
from tokenmill.loader.footprint import Footprint
from tokenmill.loader.load import find_spec, open_tensors
from tokenmill.loader.vision import bind_with_tower
from tokenmill.models.graph import ModelSpec
from tokenmill.models.layers.encoder import Encoder
from tokenmill.models.vision.tower import Tower
from tokenmill.pipeline.builder import PipelineBuilder
from tokenmill.pipeline.input.template_source import find_chat_format
from tokenmill.pipeline.pooling.settings import TextSettings


class MemoryNeed(NamedTuple):
    label: str  # the flag that chooses this format
    weight_bytes: int
    cache_bytes: int | None  # for one whole context


@dataclass(frozen=True)
class Report:
    facts: dict[str, str]
    conversions: list[str]  # of the weights, under the given flags
    free_bytes: int  # on the device
    needs: list[MemoryNeed]


def inspect_model(config: ModelConfig) -> Report:
    """Raises the LoadError that loading would, as far as the files at hand show it."""
    adapters = StartingAdapters.find(config)
    try:
        return _inspect_whole_model(config)
    except NotAModelError:
        base, _ = adapters.with_own(config)
    report = _inspect_whole_model(base)
    return replace(report, facts={"Adapter": config.model, **report.facts})


def _inspect_whole_model(config: ModelConfig) -> Report:
    free_bytes = free_gpu_bytes(config) if config.device == "cuda" else available_memory_bytes()
    checkpoint = locate(
        replace(config, load_format="dummy"), lambda found: find_spec(config, found)
    )
    options, spec = checkpoint.read_config(), find_spec(config, checkpoint)
    if isinstance(spec, ModelSpec):
        how = f"on the engine, as {options['model_type']}"
        context, vocab_size = wanted_context(config, spec.max_positions), spec.vocab_size
    else:
        how = f"through transformers: {fallback.LACKS}"
        outline = fallback_models.outline_model(config, checkpoint)
        context = fallback.choose_context(config, outline)
        vocab_size, size = outline.config.get_text_config().vocab_size, outline.num_parameters()
        conversions: list[str] = []
        needs = [MemoryNeed("as stored", size * outline.dtype.itemsize, None)]
        needs += [MemoryNeed(f"--dtype {n}", size * t.itemsize, None) for n, t in DTYPES.items()]

    text = PipelineBuilder.load(config, checkpoint, vocab_size)
    tower = text.find_tower(checkpoint) if isinstance(spec, ModelSpec) else None
    if isinstance(spec, ModelSpec):
        conversions, needs = _measure(config, checkpoint, spec, tower, context)
    chat = text.tokenizer and find_chat_format(checkpoint, text.tokenizer, config.chat_template)
    own_chat = "--chat-template" if config.chat_template else "the checkpoint's template"
    facts = {
        "Model": config.model + (f" at {checkpoint.commit}" if checkpoint.commit else ""),
        "Runs": how if checkpoint.weights_name else f"only with --load-format dummy, {how}",
        "Weights": checkpoint.weights_name or "none",
        "Context": f"{context} tokens",
        "Tokenizer": "yes" if text.tokenizer else "none, so prompts must be token ids",
        "Chat format": (chat.name or own_chat) if chat else "none; see --chat-template",
        "Tool format": text.tool_format_name or "none",
    }
    if tower:
        facts["Images"] = "yes"
    if isinstance(spec, Encoder):
        del facts["Chat format"], facts["Tool format"]
        facts |= _describe_pooling(config, checkpoint, spec)
    return Report(facts, conversions, free_bytes, needs)


def _describe_pooling(config: ModelConfig, checkpoint: Checkpoint, spec: Encoder) -> dict[str, str]:
    settings = TextSettings.read(checkpoint, spec.max_positions)
    vector = f"{spec.output_size} dimensions{', normalized' * spec.is_normalized}"
    return {
        "Context": f"{config.max_model_len or settings.max_tokens} tokens",
        "Tasks": ", ".join(spec.tasks),
        "Pooling": ", ".join(spec.pooling) or "none",
        "Output": textwrap.shorten(", ".join(spec.labels), 200) if spec.labels else vector,
        "Prompts": ", ".join(name for name, text in settings.prompts.items() if text) or "none",
    }


def _measure(
    config: ModelConfig, checkpoint: Checkpoint, spec: ModelSpec, tower: Tower | None, context: int
) -> tuple[list[str], list[MemoryNeed]]:
    tensors = open_tensors(checkpoint, spec, is_dummy=not checkpoint.can_list_tensors())
    model, _ = bind_with_tower(spec, tower, tensors)

    def measure(label: str, **settings: Any) -> MemoryNeed:
        in_format = replace(replace(config, dtype="auto", quantization="none"), **settings)
        footprint = Footprint.estimate(model, tensors, in_format, context)
        return MemoryNeed(label, footprint.weight_bytes, footprint.context_bytes)

    return plan_formats(model, tensors, config).describe_conversions(), [
        measure("as stored"),
        *(measure(f"--dtype {name}", dtype=name) for name in DTYPES),
        *(measure(f"--quantization {name}", quantization=name) for name in ("int8", "int4")),
    ]
