"""Language models as embedders, rerankers and classifiers. They keep no cache then."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError, UnsupportedModelError
from tokenmill.models import families
from tokenmill.models.encoders.heads import classified_unit, with_classifier
from tokenmill.models.encoders.sentence_modules import Module, apply_modules
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.base import Layer, Residual
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.encoder import Encoder, LogitScore
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.moe import Moe
from tokenmill.models.layers.self_attention import SelfAttention
from tokenmill.models.ops import RopeAngles
from tokenmill.models.options import Options
from tokenmill.models.rope import Rope
from tokenmill.models.weights import Matrix

_QWEN3_RERANKER = re.compile(r"qwen3[-_ ]reranker", re.IGNORECASE)


def is_qwen3_reranker(checkpoint: Checkpoint, config: ModelConfig) -> bool:
    """Its first release differs from a chat model in nothing but its name."""
    values = checkpoint.read_config()
    is_named = _QWEN3_RERANKER.search(f"{config.model} {values.get('_name_or_path')}")
    is_asked = config.convert == "classify" and not classified_unit(Options(values))
    is_marked = values.get("is_original_qwen3_reranker")  # as vLLM is told
    return values.get("model_type") == "qwen3" and bool(is_named or is_asked or is_marked)


def describe(
    checkpoint: Checkpoint, options: Options, modules: Sequence[Module], config: ModelConfig
) -> Encoder:
    is_causal = options.flag("is_causal", True)
    is_causal = is_causal and not options.flag("use_bidirectional_attention", False)
    as_causal = options.with_values(is_causal=None, use_bidirectional_attention=None)
    decoder = families.describe(as_causal.values, options.context)
    if not isinstance(decoder, Decoder):
        raise _cannot_pool()
    encoder = _without_cache(decoder, is_causal)

    if modules and modules[-1].kind == "LogitScore":
        given, most = modules[-1].options, decoder.vocab_size - 1
        keys = ["true_token_id", *["false_token_id"] * ("false_token_id" in given)]
        return _score_by(encoder, decoder, [given.count(k, least=0, most=most) for k in keys])
    if "score_rows" in options:  # a GGUF file keeps only the head's rows for "yes" and "no"
        score = LogitScore("score", None, 2, decoder.embedding_size, (0, 1))
        return replace(encoder, head=(score,), output_size=1, labels=("LABEL_0",))
    is_original = "classifier_from_token" in options or not classified_unit(options)
    if is_original and not modules and is_qwen3_reranker(checkpoint, config):
        return _score_by(encoder, decoder, _find_ids(checkpoint, "yes", "no"))
    encoder = with_classifier(encoder, options, module="score", pooling="last", has_bias=False)
    return apply_modules(encoder, modules)


def _without_cache(decoder: Decoder, is_causal: bool) -> Encoder:
    if decoder.output_layers:
        raise _cannot_pool()
    angles_of = functools.cache(RopeAngles)

    def convert(layer: Layer) -> Layer:
        if isinstance(layer, Residual) and type(layer.branch) is Attention:
            return replace(layer, branch=_to_self_attention(layer.branch, is_causal, angles_of))
        if isinstance(layer, Residual) and isinstance(layer.branch, Mlp | Moe):
            return layer
        raise _cannot_pool()

    sizes = (decoder.vocab_size,), decoder.embedding_size
    return Encoder(
        vocab_size=decoder.vocab_size,
        max_positions=decoder.max_positions,
        optional_prefix=decoder.optional_prefix,
        ignored=(*decoder.ignored, f"{decoder.head}.weight"),
        embeddings=Matrix((decoder.embeddings,), *sizes, "vocabulary"),
        embedding_scale=decoder.embedding_scale,
        input_layers=decoder.input_layers,
        blocks=tuple(tuple(map(convert, block)) for block in decoder.blocks),
        block_prefix=decoder.block_prefix,
        final_norm=decoder.final_norm,
        pooling=("last" if is_causal else "mean",),
        output_size=decoder.embedding_size,
        is_normalized=True,
    )


def _to_self_attention(
    attention: Attention, is_causal: bool, angles_of: Callable[[Rope], RopeAngles]
) -> SelfAttention:
    """Whatever `SelfAttention` has no field for must be at its default."""
    names = "num_heads", "num_kv_heads", "head_size", "scale", "hidden_size", "qkv", "output"
    shared = {
        name: getattr(attention, name) for name in (*names, "has_qkv_bias", "has_output_bias")
    }
    rope, window = attention.rope, attention.window
    queries, keys = attention.query_norm, attention.key_norm
    plain = Attention(**shared, rope=rope, window=window, query_norm=queries, key_norm=keys)
    if attention != plain or (queries and queries.width != attention.head_size):
        raise _cannot_pool()
    return SelfAttention(
        **shared,
        reach=window and (window - 1 if is_causal else window // 2),
        is_causal=is_causal,
        has_adjacent_pairs=bool(rope and rope.has_adjacent_pairs),
        head_norms=(queries, keys) if queries and keys else None,
        angles=angles_of(rope) if rope else None,
    )


def _score_by(encoder: Encoder, decoder: Decoder, token_ids: Sequence[int]) -> Encoder:
    if decoder.logit_soft_cap or decoder.logit_scale != 1 or decoder.is_head_normalized:
        raise _cannot_pool()
    tied_head = decoder.embeddings if decoder.is_head_tied else None
    sizes = decoder.vocab_size, decoder.embedding_size
    score = LogitScore(decoder.head, tied_head, *sizes, tuple(token_ids))
    return replace(encoder, pooling=("last",), head=(score,), output_size=1, labels=("LABEL_0",))


def _find_ids(checkpoint: Checkpoint, *words: str) -> list[int]:
    """A model is vetted before its tokenizer is fetched, and any ids will do for that."""
    tokenizer = checkpoint.tokenizer_home.build_tokenizer()
    found = [tokenizer.token_to_id(word) if tokenizer else 0 for word in words]
    if len(token_ids := [id for id in found if id is not None]) < len(words):
        raise LoadError(f"This reranker's vocabulary lacks {' or '.join(words)}, its answers.")
    return token_ids


def _cannot_pool() -> UnsupportedModelError:
    return UnsupportedModelError(
        "This language model has layers that can only generate. Those that embed, rerank or "
        "classify are built as Llama, Mistral, Qwen2, Qwen3 or Gemma 3 is."
    )
