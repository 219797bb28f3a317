"""Qwen3.5, dense or with experts, and Qwen3-Next."""

from tokenmill.checkpoints.gguf.architectures.base import (
    DRAFTING,
    EXPERTS,
    Architecture,
    Config,
    Names,
    changed,
)
from tokenmill.checkpoints.gguf.architectures.recurrent import (
    attention_layers,
    reshaped,
    restore_recurrent,
    scan_names,
    scan_sizes,
)
from tokenmill.checkpoints.gguf.metadata import Metadata
from tokenmill.checkpoints.tensors import Entry, to_float32


def _qwen3_5(metadata: Metadata, names: Names, config: Config) -> Config:
    """The heads stay in the file's order, since blocks of `out_proj` span several."""
    sizes = scan_sizes(
        metadata,
        "linear_num_value_heads",
        "linear_num_key_heads",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "linear_conv_kernel_dim",
    )
    are_tiled = sizes["linear_num_value_heads"] != sizes["linear_num_key_heads"]
    return {
        "model_type": "qwen3_5_text",
        "linear_value_heads_are_tiled": are_tiled,
        **sizes,
        **attention_layers(metadata, names, "linear_attention"),
    }


def _qwen3_5_moe(metadata: Metadata, names: Names, config: Config) -> Config:
    shared_size = metadata.get("expert_shared_feed_forward_length", int)
    return _qwen3_5(metadata, names, config) | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": metadata.get("expert_count", int),
        "moe_intermediate_size": metadata.get("expert_feed_forward_length", int),
        "shared_expert_intermediate_size": shared_size,
    }


def _qwen3_next(metadata: Metadata, names: Names, config: Config) -> Config:
    own = {"model_type": "qwen3_next", "linear_value_heads_are_tiled": False}
    return _qwen3_5_moe(metadata, names, config) | own


def _restore(name: str, entry: Entry, config: Config) -> Entry:
    if name.endswith("norm.weight") and ".linear_attn." not in name:  # the converter has added 1
        return changed(entry, lambda weights: to_float32(weights) - 1, dtype_name="float32")
    if name.endswith("shared_expert_gate.weight") and len(entry.shape) == 1:
        return reshaped(entry, (1, *entry.shape))
    return restore_recurrent(name, entry, config)


_NAMES = {
    **DRAFTING,
    **EXPERTS,
    **scan_names(
        "linear_attn",
        attn_qkv="in_proj_qkv",
        attn_gate="in_proj_z",
        ssm_alpha="in_proj_a",
        ssm_beta="in_proj_b",
        ssm_in="in_proj_qkvz",
        ssm_ba="in_proj_ba",
    ),
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "post_attention_norm": "post_attention_layernorm",
}

QWEN3_5 = Architecture(_qwen3_5, _NAMES, restore=_restore)
QWEN3_5_MOE = Architecture(_qwen3_5_moe, _NAMES, restore=_restore)
QWEN3_NEXT = Architecture(_qwen3_next, _NAMES, restore=_restore)
