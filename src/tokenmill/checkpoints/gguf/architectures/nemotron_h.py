"""Nemotron-H, dense or with experts. Without rope, the order within its heads does not matter."""

from tokenmill.checkpoints.gguf.architectures.base import DRAFTING, Architecture, Config, Names
from tokenmill.checkpoints.gguf.architectures.recurrent import (
    attention_layers,
    has_tensor,
    layers,
    restore_recurrent,
    scan_names,
    scan_sizes,
)
from tokenmill.checkpoints.gguf.metadata import Metadata

_LAYER_TYPES = {"ssm_in": "mamba", "attn_q": "attention", "ffn_gate_inp": "moe"}  # by a module
_EXPERT_KEYS = {
    "expert_count": "n_routed_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "moe_latent_size": "moe_latent_size",
}


def _nemotron_h(metadata: Metadata, names: Names, config: Config) -> Config:
    def type_of(layer: int) -> str:
        found = (own for key, own in _LAYER_TYPES.items() if f"blk.{layer}.{key}.weight" in names)
        return next(found, "mlp")

    keys = "mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel"
    return {
        **attention_layers(metadata, names, ""),
        **scan_sizes(metadata, *keys),
        **{own: metadata.values.get(key) or None for key, own in _EXPERT_KEYS.items()},
        "model_type": "nemotron_h",
        "layer_types": [type_of(layer) for layer in layers(metadata, names)],
        "layer_norm_epsilon": config.get("rms_norm_eps"),
        "norm_topk_prob": metadata.get("expert_weights_norm", bool, False),
        "use_conv_bias": has_tensor(names, "ssm_conv1d.bias"),
        "partial_rotary_factor": 1,
    }


_NAMES = {
    **DRAFTING,
    **scan_names(
        "mixer",
        attn_q="q_proj",
        attn_k="k_proj",
        attn_v="v_proj",
        attn_output="o_proj",
        ffn_up="up_proj",
        ffn_down="down_proj",
        ffn_gate_inp="gate",
        ffn_up_exps="experts.{}.up_proj",
        ffn_down_exps="experts.{}.down_proj",
        ffn_up_shexp="shared_experts.up_proj",
        ffn_down_shexp="shared_experts.down_proj",
        ffn_latent_down="fc1_latent_proj",
        ffn_latent_up="fc2_latent_proj",
    ),
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "attn_norm": "norm",
    "post_attention_norm": "post_attention_layernorm",  # of a drafting layer
}
_OUTER_NAMES = {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}

NEMOTRON_H = Architecture(_nemotron_h, _NAMES, _OUTER_NAMES, restore_recurrent)
