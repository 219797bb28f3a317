"""As gguf_conversions.py, for the families with recurrent layers."""

import re

import numpy as np


def _change(weights, pattern, change=lambda weight: weight, new=r"\g<0>"):
    for name in [name for name in weights if re.search(pattern, name)]:
        weights[re.sub(pattern, new, name)] = change(weights.pop(name))


def _scan(weights, heads, groups, key_size, value_size, taps):
    _change(weights, r"\.A_log$", lambda log_rates: -np.exp(log_rates))
    _change(weights, r"\.dt_bias$", new=".dt_proj.bias")
    _change(weights, r"\.conv1d\.weight$", lambda weight: weight[:, 0])
    keys = "time_step_rank", "group_count", "state_size", "inner_size", "conv_kernel"
    sizes = heads, groups, key_size, heads * value_size, taps
    return {f"ssm.{key}": size for key, size in zip(keys, sizes, strict=True)}


def _by_layer(config, key, *kinds):
    layer_types = config.get("layers_block_type") or config["layer_types"]
    return [config[key] if kind in kinds else 0 for kind in layer_types]


def _kv_heads(config):
    counts = _by_layer(config, "num_key_value_heads", "attention", "full_attention")
    return {"attention.head_count_kv": counts}


def _delta_net(config, weights):
    keys = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    _change(weights, r"(?<!linear_attn\.)norm\.weight$", lambda weight: weight + 1)
    _change(weights, r"\.shared_expert_gate\.weight$", lambda weight: weight[0])
    return _scan(weights, *(config[f"linear_{key}"] for key in keys)) | {
        "full_attention_interval": config["layer_types"].index("full_attention") + 1,
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
    }


def _qwen3_5(config, weights):
    """Value heads are reordered, to take the key heads in turn."""
    key_heads, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    order = np.arange(config["linear_num_value_heads"]).reshape(key_heads, -1).T.ravel()
    values = (order[:, None] * size + np.arange(size)).ravel()
    first_value = 2 * key_heads * config["linear_key_head_dim"]
    channels = np.concatenate([np.arange(first_value), first_value + values])
    _change(weights, r"\.(A_log|dt_bias|in_proj_[ab]\.weight)$", lambda weight: weight[order])
    _change(weights, r"\.(in_proj_qkv|conv1d)\.weight$", lambda weight: weight[channels])
    _change(weights, r"\.in_proj_z\.weight$", lambda weight: weight[values])
    _change(weights, r"linear_attn\.out_proj\.weight$", lambda weight: weight[:, values])
    _change(weights, r"\.language_model\.", new=".")
    return _delta_net(config, weights) | {"rope.dimension_sections": [1, 1, 1, 0]}


def _qwen3_next(config, weights):
    key_heads, key_size = config["linear_num_key_heads"], config["linear_key_head_dim"]
    for name in [name for name in weights if "in_proj_qkvz" in name]:
        packed = weights.pop(name).reshape(key_heads, -1, config["hidden_size"])
        ends = key_size, 2 * key_size, key_size + packed.shape[1] // 2
        *channels, gates = (np.concatenate(part) for part in np.split(packed, ends, axis=1))
        weights[name.replace("qkvz", "qkv")] = np.concatenate(channels)
        weights[name.replace("qkvz", "z")] = gates
    return _delta_net(config, weights)


def _mamba(config, weights, *keys):
    heads, groups, *sizes = (config[key] for key in keys)
    _change(weights, r"\.(A_log|D)$", lambda weight: weight[:, None])
    _change(weights, r"(mamba|mixer)\.norm\.weight$", lambda weight: weight.reshape(groups, -1))
    return _scan(weights, heads, groups, *sizes) | _kv_heads(config)


def _granite(config, weights):
    def interleave(weight):
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        return (
            weight.reshape(-1, 2, size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        )

    _change(weights, r"\.[qk]_proj\.weight$", interleave)
    return {
        "attention.scale": config["attention_multiplier"],
        "embedding_scale": config["embedding_multiplier"],
        "residual_scale": config["residual_multiplier"],
        "logit_scale": config["logits_scaling"],
    }


def _granite_hybrid(config, weights):
    has_experts = config["num_local_experts"] > 0
    ends = {"shared_mlp": "_shexp" if has_experts else "", "block_sparse_moe": "_exps"}
    for name in [name for name in weights if name.endswith("put_linear.weight")]:
        _, _, layer, module, matrix, _ = name.split(".")
        parts = ["gate", "up"] if matrix == "input_linear" else ["down"]
        for part, weight in zip(parts, np.split(weights.pop(name), len(parts), -2), strict=True):
            weights[f"blk.{layer}.ffn_{part}{ends[module]}.weight"] = weight
    keys = "mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv"
    shared_size = config["shared_intermediate_size"]
    return {
        **_granite(config, weights),
        **_mamba(config, weights, *keys),
        "rope.scaling.finetuned": config["position_embedding_type"] == "rope",
        "expert_used_count": config["num_experts_per_tok"] if has_experts else 0,
        "expert_shared_feed_forward_length": shared_size if has_experts else None,
        "feed_forward_length": config["intermediate_size"] if has_experts else shared_size,
    }


def _nemotron_h(config, weights):
    config["num_hidden_layers"] = len(config["layers_block_type"])
    _change(weights, r"_correction_bias$", new="_correction.bias")
    keys = "mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel"
    has_experts = "moe" in config["layers_block_type"]
    size_key = "moe_intermediate_size" if has_experts else "intermediate_size"
    experts = {
        "expert_count": config["n_routed_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": config["moe_shared_expert_intermediate_size"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"],
        "moe_latent_size": config["moe_latent_size"],
    }
    for name in [name for name in weights if re.search(r"\.experts\.0\.", name)]:
        _, _, layer, *_, matrix, _ = name.split(".")
        own = [
            name.replace("experts.0.", f"experts.{e}.") for e in range(config["n_routed_experts"])
        ]
        stack = np.stack([weights.pop(each) for each in own])
        weights[f"blk.{layer}.ffn_{matrix.removesuffix('_proj')}_exps.weight"] = stack
    return {
        **_mamba(config, weights, *keys),
        **(experts if has_experts else dict.fromkeys(experts)),
        "block_count": config["num_hidden_layers"],
        "feed_forward_length": _by_layer(config, size_key, "mlp", "moe"),
        "attention.layer_norm_rms_epsilon": config["layer_norm_epsilon"],
    }


def _lfm2(config, weights):
    _change(weights, r"\.conv\.conv\.weight$", lambda weight: weight[:, 0])
    _change(weights, r"\.expert_bias$", new=".expert_bias.bias")
    _change(weights, r"\.feed_forward\.experts\.", new=".block_sparse_moe.experts.")
    return _kv_heads(config) | {
        "feed_forward_length": len(weights["model.layers.0.feed_forward.w1.weight"]),
        "attention.layer_norm_rms_epsilon": config["norm_eps"],
        "shortconv.l_cache": config["conv_L_cache"],
        "leading_dense_block_count": config.get("num_dense_layers"),
        "expert_gating_func": 2 if "num_experts" in config else None,
    }


RECURRENT_CONVERSIONS = {
    "qwen3_5_text": ("qwen35", _qwen3_5),
    "qwen3_5_moe_text": ("qwen35moe", _qwen3_5),
    "qwen3_next": ("qwen3next", _qwen3_next),
    "granite": ("granite", _granite),
    "granitemoehybrid": ("granitehybrid", _granite_hybrid),
    "nemotron_h": ("nemotron_h", _nemotron_h),
    "lfm2": ("lfm2", _lfm2),
    "lfm2_moe": ("lfm2moe", _lfm2),
}
