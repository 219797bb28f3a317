"""What a model's files tell of it before it is loaded."""

from dataclasses import replace
from importlib.util import find_spec as find_module

from tokenmill.backends.transformers.models import outline_model
from tokenmill.checkpoints.locate import locate
from tokenmill.checkpoints.summary import ModelSummary, summarize
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError, UnsupportedModelError
from tokenmill.engine.cache.capacity import wanted_context
from tokenmill.engine.memory_budget import MemoryBudget
from tokenmill.loader.fallback import choose_context
from tokenmill.loader.footprint import Footprint
from tokenmill.loader.load import find_spec, open_tensors
from tokenmill.loader.vision import bind_with_tower
from tokenmill.models.encoders import describe_encoder
from tokenmill.models.families import describe
from tokenmill.models.layers.encoder import Encoder
from tokenmill.pipeline.builder import PipelineBuilder
from tokenmill.pipeline.features import Features, find_features, pooling_features
from tokenmill.pipeline.pooling.settings import TextSettings


def summarize_model(config: ModelConfig) -> ModelSummary:
    """Raises LoadError for a model that is not on this machine, or that plainly cannot run.

    It uses no network, and does not import transformers, so that a long list is made quickly.
    """
    checkpoint = locate(config, vet=lambda found: None, is_offline=True)
    options = checkpoint.read_config()
    encoder = describe_encoder(checkpoint, config)
    try:
        _ = encoder or describe(options)
    except UnsupportedModelError:
        classes = map(str, options.get("architectures") or ())
        is_causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes)
        if not (is_causal and find_module("transformers")):
            raise
    try:
        return replace(summarize(checkpoint), tasks=encoder.tasks if encoder else ("chat",))
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from error


def examine_features(config: ModelConfig, budget: MemoryBudget | None = None) -> Features:
    """Of a hub model, it downloads all but the weights."""
    checkpoint = locate(replace(config, load_format="dummy"), lambda c: find_spec(config, c))
    spec = find_spec(config, checkpoint)
    if isinstance(spec, Encoder):
        trained_tokens = TextSettings.read(checkpoint, spec.max_positions).max_tokens
        return pooling_features(spec.tasks, config.max_model_len or trained_tokens)
    if isinstance(spec, UnsupportedModelError):
        outline = outline_model(config, checkpoint)
        vocab_size = outline.config.get_text_config().vocab_size
        text = PipelineBuilder.load(config, checkpoint, vocab_size)
        tower, context = None, choose_context(config, outline)
    else:
        vocab_size = spec.vocab_size
        text = PipelineBuilder.load(config, checkpoint, vocab_size)
        is_dummy = config.load_format == "dummy" or not checkpoint.can_list_tensors()
        tensors = open_tensors(checkpoint, spec, is_dummy)
        model, tower = bind_with_tower(spec, text.find_tower(checkpoint), tensors)
        wanted = wanted_context(config, spec.max_positions)
        context = _context_that_fits(
            config, Footprint.estimate(model, tensors, config, wanted), budget
        )
    return find_features(text.prompt_encoder(vocab_size, context, tower), text.defaults)


def _context_that_fits(
    config: ModelConfig, footprint: Footprint, budget: MemoryBudget | None
) -> int:
    """What a GPU has left for its cache is known only once the weights are on it."""
    cache_bytes = config.kv_cache_bytes
    if budget and config.device != "cuda":
        cache_bytes = budget.cache_bytes(config, footprint.weight_bytes, footprint.context_bytes)
    return footprint.context if cache_bytes is None else footprint.longest_context(cache_bytes)
