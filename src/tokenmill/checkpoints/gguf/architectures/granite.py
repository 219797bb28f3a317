"""Granite 3, and Granite 4, whose models without Mamba layers are written as Granite 3."""

from tokenmill.checkpoints.gguf.architectures.base import Architecture, Config, Names
from tokenmill.checkpoints.gguf.architectures.llama import unpermute
from tokenmill.checkpoints.gguf.architectures.recurrent import (
    attention_layers,
    has_tensor,
    largest,
    restore_recurrent,
    scan_names,
    scan_sizes,
)
from tokenmill.checkpoints.gguf.metadata import Metadata
from tokenmill.checkpoints.tensors import Entry

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def _granite(metadata: Metadata, names: Names, config: Config) -> Config:
    given = metadata.values
    return {
        "model_type": "granite",
        "attention_multiplier": max(config["head_dim"], 1) ** -0.5,
        "attention_bias": has_tensor(names, "attn_q.bias"),
        "num_key_value_heads": largest(metadata, "attention.head_count_kv") or None,
        **{own: given[key] for key, own in _MULTIPLIERS.items() if given.get(key)},
    }


def _granite_hybrid(metadata: Metadata, names: Names, config: Config) -> Config:
    layers = attention_layers(metadata, names, "mamba")
    num_experts = metadata.get("expert_count", int, 0)
    shared_size = metadata.get("expert_shared_feed_forward_length", int, 0)
    has_rope = metadata.get("rope.scaling.finetuned", bool, True)  # the key is put to this use
    keys = "mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv"
    return _granite(metadata, names, config) | {
        "model_type": "granitemoehybrid",
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": num_experts,
        "shared_intermediate_size": shared_size if num_experts else layers["intermediate_size"],
        "shared_mlp_is_split": True,
        "mamba_conv_bias": has_tensor(names, "ssm_conv1d.bias"),
        **scan_sizes(metadata, *keys),
        **layers,
    }


def _restore(name: str, entry: Entry, config: Config) -> Entry:
    return restore_recurrent(name, unpermute(name, entry, config), config)


_HYBRID_NAMES = {
    **scan_names("mamba"),
    **{f"ffn_gate{end}": "shared_mlp.gate_proj" for end in ("", "_shexp")},
    **{f"ffn_up{end}": "shared_mlp.up_proj" for end in ("", "_shexp")},
    **{f"ffn_down{end}": "shared_mlp.output_linear" for end in ("", "_shexp")},
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.gate_proj",
    "ffn_up_exps": "block_sparse_moe.experts.{}.up_proj",
    "ffn_down_exps": "block_sparse_moe.experts.{}.down_proj",
}

GRANITE = Architecture(_granite, restore=unpermute)
GRANITE_HYBRID = Architecture(_granite_hybrid, _HYBRID_NAMES, restore=_restore)
