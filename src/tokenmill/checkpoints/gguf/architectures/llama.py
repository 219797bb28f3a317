"""Llama, and the families that differ little from it."""

import re

from tokenmill.checkpoints.gguf.architectures.base import (
    EXPERTS,
    Architecture,
    Config,
    Names,
    changed,
)
from tokenmill.checkpoints.gguf.metadata import Metadata
from tokenmill.checkpoints.tensors import Entry, Tensor


def _llama(metadata: Metadata, names: Names, config: Config) -> Config:
    """Mistral and Mixtral are written as Llama."""
    window = metadata.get("attention.sliding_window", int, 0) or None
    if num_experts := metadata.get("expert_count", int, 0):
        return {"model_type": "mixtral", "num_local_experts": num_experts, "sliding_window": window}
    if window:
        return {"model_type": "mistral", "sliding_window": window}
    return {
        "model_type": "llama",
        "attention_bias": "blk.0.attn_q.bias" in names,
        "mlp_bias": "blk.0.ffn_up.bias" in names,
    }


def _mistral3(metadata: Metadata, names: Names, config: Config) -> Config:
    """Mistral Small 3 is written as this too, and scales no queries."""
    rope = config["rope_scaling"] or {"rope_type": "default"}
    beta = metadata.get("attention.temperature_scale", float, 0.0)
    return {"model_type": "ministral3", "rope_scaling": rope | {"llama_4_scaling_beta": beta}}


def _qwen3_moe(metadata: Metadata, names: Names, config: Config) -> Config:
    return {
        "model_type": "qwen3_moe",
        "num_experts": metadata.get("expert_count", int),
        "moe_intermediate_size": metadata.get("expert_feed_forward_length", int),
        "norm_topk_prob": True,
    }


def _phi3(metadata: Metadata, names: Names, config: Config) -> Config:
    return {
        "model_type": "phi3",
        "sliding_window": metadata.get("attention.sliding_window", int, 0) or None,
        "original_max_position_embeddings": metadata.get(
            "rope.scaling.original_context_length", int, metadata.get("context_length", int)
        ),
    }


def unpermute(name: str, entry: Entry, config: Config) -> Entry:
    """The converter interleaves each head's two halves, since llama.cpp rotates adjacent rows."""

    def split_pairs(rows: Tensor) -> Tensor:
        pairs = rows.reshape(-1, config["head_dim"] // 2, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)

    return changed(entry, split_pairs) if re.search(r"\.[qk]_proj\.", name) else entry


_MIXTRAL_EXPERTS = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
}

LLAMA = Architecture(_llama, _MIXTRAL_EXPERTS, restore=unpermute)
MISTRAL3 = Architecture(_mistral3, restore=unpermute)
QWEN2 = Architecture(lambda *_: {"model_type": "qwen2"})
QWEN3 = Architecture(lambda *_: {"model_type": "qwen3"})
QWEN3_MOE = Architecture(_qwen3_moe, EXPERTS)
PHI3 = Architecture(_phi3, {"ffn_up": "mlp.gate_up_proj"})
