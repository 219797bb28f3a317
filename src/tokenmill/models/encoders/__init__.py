"""Models that embed, rerank or classify. Each file turns a config.json into an `Encoder`."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError, UnsupportedModelError
from tokenmill.models.encoders import bert, decoders, modernbert, nomic_bert
from tokenmill.models.encoders.heads import classified_unit
from tokenmill.models.encoders.sentence_modules import apply_modules, read_modules
from tokenmill.models.layers.encoder import Encoder
from tokenmill.models.options import Options
from tokenmill.models.packed_ops import Pooling

# By `model_type`. Any other is a decoder's.
ENCODERS: Mapping[str, Callable[[Options], Encoder]] = {
    "bert": bert.describe_bert,
    "camembert": bert.describe_roberta,
    "distilbert": bert.describe_distilbert,
    "modernbert": modernbert.describe,
    "mpnet": bert.describe_mpnet,
    "nomic_bert": nomic_bert.describe,
    "roberta": bert.describe_roberta,
    "xlm-roberta": bert.describe_roberta,
}
_POOLING_TYPES: Mapping[str, Pooling] = {"CLS": "first", "LAST": "last", "MEAN": "mean"}


def describe_encoder(checkpoint: Checkpoint, config: ModelConfig) -> Encoder | None:
    """None for a model that is to generate."""
    options = Options(checkpoint.read_config(), config.max_model_len)
    describe = ENCODERS.get(str(options.values.get("model_type")))
    if options.values.get("is_decoder"):
        describe = None
    if describe is None and not _is_converted(checkpoint, options, config):
        return None
    modules = read_modules(checkpoint)
    try:
        if describe:
            encoder = apply_modules(describe(options), modules)
        else:
            encoder = decoders.describe(checkpoint, options, modules, config)
    except UnsupportedModelError as error:  # transformers is only ever asked to generate
        raise LoadError(
            f"{error} Embedders, rerankers and classifiers can also be: {', '.join(ENCODERS)}."
        ) from None
    if config.convert in ("embed", "classify") and config.convert not in encoder.tasks:
        raise LoadError(
            f"{config.model} can {' and '.join(encoder.tasks)}, and cannot {config.convert}. "
            "Leave out --convert."
        )
    return _with_pooler_config(_with_activation(encoder, checkpoint, options), config)


def _is_converted(checkpoint: Checkpoint, options: Options, config: ModelConfig) -> bool:
    if config.convert != "auto":
        return config.convert != "none"
    return bool(
        checkpoint.read_modules()
        or classified_unit(options)
        or decoders.is_qwen3_reranker(checkpoint, config)
    )


def _with_activation(encoder: Encoder, checkpoint: Checkpoint, options: Options) -> Encoder:
    """sentence-transformers has kept it in three places over time."""
    name = (
        checkpoint.read_json("config_sentence_transformers.json").get("activation_fn")
        or options.section("sentence_transformers").values.get("activation_fn")
        or options.values.get("sbert_ce_default_activation_function")
    )
    return replace(encoder, gives_probabilities=not str(name).endswith(".Identity"))


def _with_pooler_config(encoder: Encoder, config: ModelConfig) -> Encoder:
    given = Options(config.pooler_config or {}, origin="--pooler-config")
    for key in given.values.keys() - {"pooling_type", "normalize"}:
        raise LoadError(f"--pooler-config takes pooling_type and normalize, and not {key!r}.")
    if "pooling_type" in given:
        given.require(len(encoder.pooling) == 1, "this model has no single pooling to replace")
        encoder = replace(encoder, pooling=(given.choice("pooling_type", _POOLING_TYPES),))
    return replace(encoder, is_normalized=given.flag("normalize", encoder.is_normalized))
