"""What llama.cpp's converter does for the families that it does more for than to rename tensors.

Each function changes `weights` in place, and returns the metadata that it adds. A weight that is
given a name of GGUF's own keeps it.
"""

import numpy as np

from tests.support.gguf_recurrent_conversions import RECURRENT_CONVERSIONS


def _take(weights, ending):
    """Removes the weights whose names end so. Yields each with its block's prefix in the file."""
    for name in [name for name in weights if name.endswith(ending)]:
        yield f"blk.{name.split('.')[2]}.", weights.pop(name)


def _ministral3(config, weights):
    rope = config["rope_parameters"]
    return {
        "attention.temperature_scale": rope["llama_4_scaling_beta"],
        "rope.scaling.yarn_log_multiplier": rope["mscale_all_dim"],
    }


def _gpt_oss(config, weights):
    for block, sinks in _take(weights, ".sinks"):
        weights[f"{block}attn_sinks.weight"] = sinks
    for block, norm in _take(weights, ".post_attention_layernorm.weight"):
        weights[f"{block}post_attention_norm.weight"] = norm
    for ending, part in (("", "weight"), ("_bias", "bias")):
        for block, both in _take(weights, f".gate_up_proj{ending}"):
            weights[f"{block}ffn_gate_exps.{part}"] = np.moveaxis(both[..., 0::2], -1, 1)
            weights[f"{block}ffn_up_exps.{part}"] = np.moveaxis(both[..., 1::2], -1, 1)
        for block, down in _take(weights, f".down_proj{ending}"):
            weights[f"{block}ffn_down_exps.{part}"] = np.moveaxis(down, -1, 1)
    return {"expert_feed_forward_length": config["intermediate_size"]}


def _gemma4(config, weights):
    for original, name in {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "pre_feedforward_layernorm.weight": "ffn_norm.weight",
    }.items():
        weights |= {block + name: weight for block, weight in _take(weights, f".{original}")}
    is_sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
    full, ropes = config | [*config["per_layer_config"].values()][-1], config["rope_parameters"]
    num_pairs = full["head_dim"] // 2
    num_turning = int(num_pairs * ropes["full_attention"]["partial_rotary_factor"])
    weights["rope_freqs.weight"] = np.float32(
        [1] * num_turning + [1e30] * (num_pairs - num_turning)
    )
    sizes = [len(weights[f"model.layers.{i}.mlp.up_proj.weight"]) for i in range(len(is_sliding))]
    return {
        "attention.sliding_window_pattern": is_sliding,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "attention.head_count_kv": [
            (config if own else full)["num_key_value_heads"] for own in is_sliding
        ],
        "feed_forward_length": sizes,
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "expert_used_count": config["top_k_experts"],
        "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
        **{
            key + suffix: layer["head_dim"]
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
            for suffix, layer in (("", full), ("_swa", config))
        },
    }


def _deepseek2(config, weights):
    unrotated, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    for block, both in _take(weights, ".kv_b_proj.weight"):
        heads = both.reshape(config["num_attention_heads"], -1, both.shape[1])
        weights[f"{block}attn_k_b.weight"] = heads[:, :unrotated].swapaxes(1, 2)
        weights[f"{block}attn_v_b.weight"] = heads[:, unrotated:]
    for block, bias in _take(weights, ".e_score_correction_bias"):
        weights[f"{block}exp_probs_b.bias"] = bias
    strength = config["rope_parameters"].get("mscale_all_dim")
    return {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "attention.key_length": config["kv_lora_rank"] + rotated,
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": unrotated + rotated,
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": rotated,
        "rope.scaling.yarn_log_multiplier": strength and 0.1 * strength,
        "leading_dense_block_count": config.get("first_k_dense_replace", 1),
        "expert_count": config["n_routed_experts"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_group_count": config["n_group"],
        "expert_group_used_count": config["topk_group"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"],
        "expert_gating_func": 2,
    }


# By `model_type`, with the architecture.
CONVERSIONS = RECURRENT_CONVERSIONS | {
    "ministral3": ("mistral3", _ministral3),
    "gpt_oss": ("gpt-oss", _gpt_oss),
    "gemma4_text": ("gemma4", _gemma4),
    "gemma4_unified_text": ("gemma4", _gemma4),
    "deepseek_v3": ("deepseek2", _deepseek2),
    "glm4_moe_lite": ("deepseek2", _deepseek2),
}
