"""Gemma 4."""

from tokenmill.checkpoints.gguf.architectures.base import (
    EXPERTS,
    Architecture,
    Config,
    Names,
    list_per_layer,
)
from tokenmill.checkpoints.gguf.architectures.gemma import NORMS
from tokenmill.checkpoints.gguf.metadata import Metadata

_NEVER_TURNS = 1e20  # a pair whose frequency is divided by more stands still


def _read_config(metadata: Metadata, names: Names, config: Config) -> Config:
    """The keys that end in `_swa` are of the layers with a window, and the others of the rest."""
    is_sliding = metadata.get_list("attention.sliding_window_pattern", bool)
    kv_heads = list_per_layer(metadata, "attention.head_count_kv")
    sizes = list_per_layer(metadata, "feed_forward_length")
    first_full = is_sliding.index(False) if False in is_sliding else 0
    divisors = (config["rope_scaling"] or {}).get("short_factor") or [1]
    return {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if own else "full_attention" for own in is_sliding],
        "sliding_window": metadata.get("attention.sliding_window", int),
        "head_dim": metadata.get("attention.key_length_swa", int),
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": next(iter(kv_heads), None),
        "num_global_key_value_heads": next(reversed(kv_heads), None),
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in names,
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", int, 0),
        "intermediate_size": min(sizes, default=None),
        "use_double_wide_mlp": len(set(sizes)) > 1,
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in names,
        "num_experts": metadata.values.get("expert_count"),
        "top_k_experts": metadata.values.get("expert_used_count"),
        "moe_intermediate_size": metadata.values.get("expert_feed_forward_length"),
        "final_logit_softcapping": metadata.get("final_logit_softcapping", float, 0.0) or None,
        "rope_scaling": None,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": metadata.get("rope.freq_base_swa", float, 1e4)},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": config["rope_theta"],
                # The half keeps the product from being rounded down to one too few.
                "partial_rotary_factor": (sum(own < _NEVER_TURNS for own in divisors) + 0.5)
                / len(divisors),
            },
        },
    }


GEMMA4 = Architecture(
    _read_config,
    layer_names={
        **NORMS,
        **{name: original.removeprefix("mlp.") for name, original in EXPERTS.items()},
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
    outer_names={
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
)
