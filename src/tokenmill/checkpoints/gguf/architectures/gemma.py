"""Gemma 2 and Gemma 3."""

from tokenmill.checkpoints.gguf.architectures.base import (
    Architecture,
    Config,
    Names,
    changed,
    width_per_head,
)
from tokenmill.checkpoints.gguf.metadata import Metadata
from tokenmill.checkpoints.tensors import Entry, to_float32


def _gemma(metadata: Metadata, names: Names, period: int, num_layers_of_27b: int) -> Config:
    """The files leave out the scale of the scores, which differs for the largest model."""
    num_layers = metadata.get("block_count", int)
    head_size = metadata.get("attention.key_length", int)
    period = max(metadata.get("attention.sliding_window_pattern", int, period), 1)
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": (
            width_per_head(metadata) if num_layers == num_layers_of_27b else head_size
        ),
        "sliding_window": metadata.get("attention.sliding_window", int, 4096),
        "layer_types": [
            "sliding_attention" if (layer + 1) % period else "full_attention"
            for layer in range(min(num_layers, len(names)))  # a damaged count can be vast
        ],
    }


def _gemma2(metadata: Metadata, names: Names, config: Config) -> Config:
    return _gemma(metadata, names, period=2, num_layers_of_27b=46) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": metadata.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": metadata.get("final_logit_softcapping", float, 30.0),
    }


def _gemma3(metadata: Metadata, names: Names, config: Config) -> Config:
    period = 6 if "attention.sliding_window" in metadata.values else 1
    return _gemma(metadata, names, period, num_layers_of_27b=62) | {
        "model_type": "gemma3_text",
        "rope_local_base_freq": metadata.get("rope.freq_base_swa", float, 10_000.0),
        "final_logit_softcapping": metadata.get("final_logit_softcapping", float, 0.0) or None,
    }


def _gemma_embedding(metadata: Metadata, names: Names, config: Config) -> Config:
    return _gemma3(metadata, names, config) | {"use_bidirectional_attention": True}


def _subtract_one(name: str, entry: Entry, config: Config) -> Entry:
    """Gemma multiplies by one plus a norm's weight, and the converter has added the one."""
    if not name.endswith("norm.weight"):
        return entry
    return changed(entry, lambda weights: to_float32(weights) - 1, dtype_name="float32")


NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}

GEMMA2 = Architecture(_gemma2, NORMS, restore=_subtract_one)
GEMMA_EMBEDDING = Architecture(_gemma_embedding, NORMS, restore=_subtract_one, is_causal=False)
GEMMA3 = Architecture(_gemma3, NORMS, restore=_subtract_one)
