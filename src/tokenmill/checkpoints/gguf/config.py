"""Rebuilds config.json from a GGUF file's metadata and its list of tensors."""

import math
from collections.abc import Mapping

from tokenmill.checkpoints.gguf.architectures import ARCHITECTURES
from tokenmill.checkpoints.gguf.architectures.base import Config, width_per_head
from tokenmill.checkpoints.gguf.header import StoredTensor
from tokenmill.checkpoints.gguf.metadata import Metadata
from tokenmill.core.errors import LoadError

# One divisor for each rotated pair: Llama 3's, and LongRoPE's two sets.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_RENAMED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_used_count": "num_experts_per_tok",
}
_RENAMED_IN_SCALING = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


def build_config(
    architecture: str,
    metadata: Metadata,
    tensors: Mapping[str, StoredTensor],
    rope_divisors: Mapping[str, list[float]],
) -> Config:
    if architecture not in ARCHITECTURES:
        raise LoadError(
            f"{metadata.path} has the architecture {architecture!r}, and GGUF files are read for: "
            f"{', '.join(ARCHITECTURES)}. Use the checkpoint that it was converted from."
        )
    if ARCHITECTURES[architecture].is_causal and not metadata.get("attention.causal", bool, True):
        raise LoadError(f"{metadata.path} is not causal, so it cannot generate. Choose another.")
    given = metadata.values
    config = {"rope_theta": 10_000.0} | {new: given[k] for k, new in _RENAMED.items() if k in given}
    head_size = metadata.get("attention.key_length", int, width_per_head(metadata))
    num_rotated = metadata.get("rope.dimension_count", int, head_size)
    embeddings = tensors.get("token_embd.weight")
    config |= {
        "vocab_size": embeddings.shape[0] if embeddings else None,
        "head_dim": head_size,
        # The half keeps the product from being rounded down to one too few.
        "partial_rotary_factor": (num_rotated + 0.5) / head_size
        if 0 < num_rotated < head_size
        else 1,
        "rope_scaling": _rope_scaling(metadata, rope_divisors),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    if types := tensors.get("token_types.weight"):  # one row alone is stored as a vector
        config["type_vocab_size"] = types.shape[0] if len(types.shape) > 1 else 1
    if positions := tensors.get("position_embd.weight"):
        config["max_position_embeddings"] = positions.shape[0]
    if "cls.output.weight" in tensors and architecture == "qwen3":  # its rows for "yes" and "no"
        config |= {"architectures": ["ForSequenceClassification"], "score_rows": ["yes", "no"]}
    return config | ARCHITECTURES[architecture].read_config(metadata, tensors, config)


def _rope_scaling(metadata: Metadata, divisors: Mapping[str, list[float]]) -> Config | None:
    scaling = Metadata(metadata.path, metadata.values, "rope.scaling.")
    known = {"type", "finetuned", "yarn_log_multiplier", *_RENAMED_IN_SCALING}
    if divisors:
        known.add("attn_factor")
    if scaling.values.get("yarn_ext_factor") == 1:  # plain YaRN
        known.add("yarn_ext_factor")
    if unknown := scaling.values.keys() - known:
        raise LoadError(
            f"{metadata.path} sets rope.scaling.{min(unknown)}, which Tokenmill does not support. "
            "Use the checkpoint that it was converted from."
        )
    options = {
        new: scaling.values[k] for k, new in _RENAMED_IN_SCALING.items() if k in scaling.values
    }
    if divisors:
        only, short, long = map(divisors.get, ROPE_TENSORS)
        return {
            "rope_type": "longrope",
            "short_factor": short or only,
            "long_factor": long or only,
            "attention_factor": scaling.get("attn_factor", float, 1.0),
            "original_max_position_embeddings": metadata.get("context_length", int),
            **options,
        }
    # The converter also writes vLLM's `attn_factor` there, which multiplies YaRN's own factor
    # instead of replacing it. That is what a value below 1 is, since YaRN only sharpens.
    if (multiplier := scaling.get("yarn_attn_factor", float, 1.0)) < 1:
        stretch = max(scaling.get("factor", float, 1.0), 1)
        options["attention_factor"] = multiplier * (1 + 0.1 * math.log(stretch))
    if strength := scaling.get("yarn_log_multiplier", float, 0.0):
        options |= {"mscale": 1, "mscale_all_dim": strength}
    if "rope.scale_linear" in metadata.values:  # the older spelling
        options["factor"] = metadata.values["rope.scale_linear"]
    kind = scaling.get("type", str, "linear")
    return {"rope_type": kind, **options} if kind != "none" and options.get("factor") else None
