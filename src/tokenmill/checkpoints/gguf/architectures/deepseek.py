"""DeepSeek V3, and GLM-4.7-Flash, which is written as it."""

from tokenmill.checkpoints.gguf.architectures.base import (
    DRAFTING,
    EXPERTS,
    Architecture,
    Config,
    Names,
)
from tokenmill.checkpoints.gguf.metadata import Metadata

_SIGMOID = 2  # as `expert_gating_func`


def _read_config(metadata: Metadata, names: Names, config: Config) -> Config:
    # Newer files give the sizes of the cache as a head's, and the head's own under other keys.
    suffix = "_mla" if "attention.key_length_mla" in metadata.values else ""
    rotated_size = metadata.get("rope.dimension_count", int)
    num_drafting = metadata.get("nextn_predict_layers", int, 0)
    # The first files of GLM-4.7-Flash name no function. Only sigmoid routers have a bias.
    has_bias = any(name.endswith("exp_probs_b.bias") for name in names)
    is_sigmoid = metadata.get("expert_gating_func", int, _SIGMOID * has_bias) == _SIGMOID
    rope = config["rope_scaling"]
    if rope and "mscale_all_dim" in rope:  # of which the converter writes a tenth
        rope = rope | dict.fromkeys(("mscale", "mscale_all_dim"), 10 * rope["mscale_all_dim"])
    return {
        "model_type": "deepseek_v3",
        "num_hidden_layers": metadata.get("block_count", int) - num_drafting,
        "num_nextn_predict_layers": num_drafting,
        "q_lora_rank": metadata.get("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": metadata.get("attention.kv_lora_rank", int),
        "qk_nope_head_dim": metadata.get(f"attention.key_length{suffix}", int) - rotated_size,
        "qk_rope_head_dim": rotated_size,
        "v_head_dim": metadata.get(f"attention.value_length{suffix}", int),
        "partial_rotary_factor": 1,
        "rope_scaling": rope,
        "llama_4_scaling_beta": metadata.get("attention.temperature_scale", float, 0.0) or None,
        "first_k_dense_replace": metadata.get("leading_dense_block_count", int, 0),
        "moe_intermediate_size": metadata.get("expert_feed_forward_length", int),
        "n_routed_experts": metadata.get("expert_count", int),
        "n_shared_experts": metadata.get("expert_shared_count", int),
        "n_group": _count_groups(metadata, "expert_group_count", 8),
        "topk_group": _count_groups(metadata, "expert_group_used_count", 4),
        "routed_scaling_factor": metadata.get("expert_weights_scale", float, 1.0),
        "norm_topk_prob": metadata.get("expert_weights_norm", bool, False),
        "scoring_func": "sigmoid" if is_sigmoid else "softmax",
    }


def _count_groups(metadata: Metadata, key: str, of_deepseek_v3: int) -> int:
    """Older files leave the groups out. DeepSeek V3 is known by its experts and layers."""
    is_v3 = (metadata.get("expert_count", int), metadata.get("block_count", int)) == (256, 61)
    return metadata.get(key, int, of_deepseek_v3 if is_v3 else 1)


DEEPSEEK2 = Architecture(
    _read_config,
    layer_names={
        **EXPERTS,
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_k_b": "self_attn.k_b_proj.{}",
        "attn_v_b": "self_attn.v_b_proj.{}",
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
        "ffn_up_shexp": "mlp.shared_experts.up_proj",
        "ffn_down_shexp": "mlp.shared_experts.down_proj",
        **DRAFTING,
    },
)
