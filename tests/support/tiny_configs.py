"""Configs of tiny models with awkward sizes, and with every option of a family made to matter."""

from tokenmill.models.families import describe

VOCAB_SIZE = 211

_LLAMA = {
    "model_type": "llama",
    "hidden_size": 75,
    "intermediate_size": 133,
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "head_dim": 22,
    "max_position_embeddings": 700,
}
_GROUPED = _LLAMA | {"hidden_size": 78, "num_attention_heads": 6, "num_key_value_heads": 2}
_GPT2 = {"model_type": "gpt2", "n_embd": 69, "n_layer": 2, "n_head": 3, "n_positions": 700}
_OPT = {
    "model_type": "opt",
    "hidden_size": 69,
    "ffn_dim": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 700,
}
_GEMMA = _GROUPED | {"query_pre_attn_scalar": 9, "sliding_window": 45}
_GEMMA3 = _GEMMA | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 9000.0, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
_GLM = _GROUPED | {"head_dim": 20}
_EXPERTS = {"num_hidden_layers": 3, "moe_intermediate_size": 37, "num_experts_per_tok": 3}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
_DELTA_NET = _GROUPED | {
    "head_dim": 24,
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 19,
    "linear_value_head_dim": 37,
}
_SHARED_EXPERT = _EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 43}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
_LFM2 = _GROUPED | {"head_dim": 14, "hidden_size": 84, "num_hidden_layers": 3}
_NEMOTRON_H = _GROUPED | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "M-*EM",
    "mamba_num_heads": 6,
    "mamba_head_dim": 35,
    "n_groups": 2,
    "ssm_state_size": 21,
    "moe_intermediate_size": 37,
    "moe_shared_expert_intermediate_size": 43,
    "routed_scaling_factor": 1.5,
}


def _rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5000.0, **parameters}}


def _yarn(original, **parameters):
    stretch = {"factor": 700 / original, "original_max_position_embeddings": original}
    return _rope("yarn", **stretch, **parameters)


_QWEN_VL = _GROUPED | {"vocab_size": VOCAB_SIZE} | _rope("default", mrope_section=[5, 3, 3])
_GEMMA4 = _GROUPED | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
    "sliding_window": 45,
    "global_head_dim": 36,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCAB_SIZE + 3,
    "hidden_size_per_layer_input": 13,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
_GEMMA4_LARGE = _GROUPED | {
    "sliding_window": 45,
    "global_head_dim": 36,
    "layer_types": ["sliding_attention", "full_attention"],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "vocab_size": VOCAB_SIZE,
}
_GEMMA4_EXPERTS = _GEMMA4_LARGE | {
    "model_type": "gemma4_text",
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 37,
}
_MINISTRAL3 = (
    _GROUPED
    | {"model_type": "ministral3", "vocab_size": VOCAB_SIZE}
    | _yarn(70, llama_4_scaling_beta=0.3, mscale=1.0, mscale_all_dim=0.5)
)
_LATENT = {key: value for key, value in (_GROUPED | _EXPERTS).items() if key != "head_dim"} | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 27,
    "qk_nope_head_dim": 17,
    "qk_rope_head_dim": 10,
    "v_head_dim": 21,
    "n_routed_experts": 6,
}

# One for each `model_type`.
FAMILIES = {
    "llama": _LLAMA,
    "gpt2": _GPT2,
    "opt": _OPT,
    # Its window spans three spans of keys at times, and leaves the first behind.
    "mistral": _GROUPED | {"model_type": "mistral", "sliding_window": 270},
    "qwen2": _GROUPED
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 3}
    | {"max_window_layers": 1},
    "qwen3": _GROUPED | {"model_type": "qwen3", "head_dim": 70} | _yarn(175),
    "gemma2": _GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA3,
    "gemma3": {
        "model_type": "gemma3",
        "text_config": _GEMMA3 | {"vocab_size": VOCAB_SIZE},
        "vision_config": _VISION | {"num_attention_heads": 1},
        "mm_tokens_per_image": 4,
    },
    "phi3": _GROUPED
    | {"model_type": "phi3", "hidden_size": 96, "head_dim": 16, "sliding_window": 100}
    | {"original_max_position_embeddings": 128}
    | _rope(
        "longrope",
        partial_rotary_factor=0.75,
        short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        long_factor=[1.0, 1.5, 2.0, 3.5, 4.0, 5.5],
    ),
    "glm": _GLM | {"model_type": "glm"},
    "glm4": _GLM | {"model_type": "glm4"},
    "smollm3": _GROUPED
    | {"model_type": "smollm3", "no_rope_layer_interval": 2}
    | {"use_sliding_window": True, "sliding_window": 33},
    "granite": _GROUPED
    | {"model_type": "granite", "embedding_multiplier": 12.0, "attention_multiplier": 0.11}
    | {"residual_multiplier": 0.22, "logits_scaling": 1.7},
    "mixtral": _GROUPED | {"model_type": "mixtral", "num_local_experts": 5, "sliding_window": 70},
    "qwen3_moe": _GROUPED
    | _EXPERTS
    | {"model_type": "qwen3_moe", "num_experts": 7, "mlp_only_layers": [1]},
    "glm4_moe": _GLM
    | _EXPERTS
    | {"model_type": "glm4_moe", "n_routed_experts": 12, "n_group": 4, "topk_group": 2}
    | {"n_shared_experts": 2, "routed_scaling_factor": 1.5}
    | {"use_qk_norm": True, "attention_bias": True},
    "qwen3_5_text": _DELTA_NET | {"model_type": "qwen3_5_text", "attention_bias": True},
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT | {"model_type": "qwen3_5_moe_text"},
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": _DELTA_NET | {"model_type": "qwen3_5_text", "vocab_size": VOCAB_SIZE},
        "vision_config": _QWEN_VISION | {"out_hidden_size": 78},
    },
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": _DELTA_NET
        | _SHARED_EXPERT
        | {"model_type": "qwen3_5_moe_text", "vocab_size": VOCAB_SIZE},
        "vision_config": _QWEN_VISION | {"out_hidden_size": 78},
    },
    "qwen3_next": _DELTA_NET
    | _SHARED_EXPERT
    | {"model_type": "qwen3_next", "mlp_only_layers": [1], "linear_conv_kernel_dim": 3},
    "nemotron_h": _NEMOTRON_H | {"time_step_limit": [0.6, 0.8], "use_bias": True},
    "granitemoehybrid": _GROUPED
    | {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]}
    | {"mamba_n_heads": 4, "mamba_d_state": 18, "num_local_experts": 5}
    | {"intermediate_size": 37, "shared_intermediate_size": 43}
    | {"embedding_multiplier": 12.0, "attention_multiplier": 0.11}
    | {"residual_multiplier": 0.22, "logits_scaling": 1.7},
    "lfm2": _LFM2
    | {"model_type": "lfm2", "full_attn_idxs": [1], "conv_bias": True}
    | {"block_multiple_of": 7, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": _LFM2
    | _EXPERTS
    | {"model_type": "lfm2_moe", "layer_types": ["conv", "conv", "full_attention"]}
    | {"num_dense_layers": 1, "num_experts": 7, "routed_scaling_factor": 1.5, "conv_L_cache": 4},
    "ministral3": _MINISTRAL3,
    "mistral3": {
        "model_type": "mistral3",
        "text_config": _MINISTRAL3,
        "vision_config": _VISION | {"model_type": "pixtral", "num_attention_heads": 1},
    },
    "gemma4_text": _GEMMA4,
    "gemma4": {
        "model_type": "gemma4",
        "text_config": _GEMMA4_EXPERTS,
        "vision_config": _VISION | {"head_dim": 4, "position_embedding_size": 4},
    },
    "gemma4_unified_text": _GEMMA4_LARGE | {"model_type": "gemma4_unified_text"},
    "gemma4_unified": {
        "model_type": "gemma4_unified",
        "text_config": _GEMMA4_LARGE | {"model_type": "gemma4_unified_text"},
        "vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4},
    },
    **{
        model_type: {
            "model_type": model_type,
            "text_config": _GROUPED | {"vocab_size": VOCAB_SIZE, "pad_token_id": None},
            "vision_config": _VISION | {"num_attention_heads": 1},
        }
        for model_type in ("idefics3", "smolvlm")
    },
    **{
        model_type: {
            "model_type": model_type,
            "text_config": _QWEN_VL | own | {"model_type": f"{model_type}_text"},
            "vision_config": _QWEN_VISION | {"out_hidden_size": 78},
        }
        for model_type, own in {
            "qwen3_vl": {},
            "qwen3_vl_moe": _EXPERTS | {"num_experts": 7},
        }.items()
    },
    "gpt_oss": _GROUPED
    | {"model_type": "gpt_oss", "intermediate_size": 37, "sliding_window": 9}
    | {"num_local_experts": 5, "num_experts_per_tok": 3}
    | _yarn(175, truncate=False),
    "deepseek_v3": _LATENT
    | {"model_type": "deepseek_v3", "q_lora_rank": 31, "attention_bias": True}
    | {"first_k_dense_replace": 2, "n_group": 3, "topk_group": 2}
    | _yarn(175, mscale=1.5, mscale_all_dim=0.8),
    "glm4_moe_lite": _LATENT
    | {"model_type": "glm4_moe_lite", "q_lora_rank": None, "rope_interleave": False}
    | {"num_hidden_layers": 2},
}
# These compute nothing that another does not, so the slower tests leave them out.
REPEATS = {"mistral3", "gemma4_unified", "gemma4_unified_text", "glm4_moe_lite"}
REPEATS |= {"qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "lfm2_moe"}
REPEATS |= {"idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe"}
TINY = FAMILIES | {
    "gemma4-experts": _GEMMA4_EXPERTS,
    "llama-biased-tied": _LLAMA
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.1},
    "llama-wide-heads": _LLAMA | {"num_key_value_heads": 5, "head_dim": 80, "hidden_act": "relu"},
    "llama3-rope": _LLAMA
    | _rope(
        "llama3",
        factor=4.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "linear-rope": _LLAMA | _rope("linear", factor=2.5),
    "gpt2-rescaled": _GPT2
    | {"n_inner": 90, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    "opt-350m": _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 41},
    "qwen3_moe-sparser": FAMILIES["qwen3_moe"]
    | {"mlp_only_layers": [], "decoder_sparse_step": 2, "norm_topk_prob": True}
    | {"use_sliding_window": True, "sliding_window": 20},
    "nemotron_h-latent": _NEMOTRON_H | {"moe_latent_size": 29, "use_conv_bias": False},
    "granitemoehybrid-dense": FAMILIES["granitemoehybrid"]
    | {"num_local_experts": 0, "position_embedding_type": "rope"},
}


def first_attention(config):
    return describe(config).blocks[0][0].branch
