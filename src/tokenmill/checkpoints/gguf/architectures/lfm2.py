"""LFM2, dense or with experts."""

from tokenmill.checkpoints.gguf.architectures.base import Architecture, Config, Names
from tokenmill.checkpoints.gguf.architectures.recurrent import attention_layers, restore_recurrent
from tokenmill.checkpoints.gguf.metadata import Metadata


def _lfm2(metadata: Metadata, names: Names, config: Config) -> Config:
    return attention_layers(metadata, names, "conv") | {
        "model_type": "lfm2",
        "norm_eps": config.get("rms_norm_eps"),
        "conv_L_cache": metadata.get("shortconv.l_cache", int),
        "block_auto_adjust_ff_dim": False,
        "sliding_window": metadata.get("attention.sliding_window", int, 0) or None,
    }


def _lfm2_moe(metadata: Metadata, names: Names, config: Config) -> Config:
    return _lfm2(metadata, names, config) | {
        "model_type": "lfm2_moe",
        "num_experts": metadata.get("expert_count", int),
        "moe_intermediate_size": metadata.get("expert_feed_forward_length", int),
        "num_dense_layers": metadata.get("leading_dense_block_count", int, 0),
        "routed_scaling_factor": metadata.get("expert_weights_scale", float, 0.0) or None,
    }


_NAMES = {
    **{f"shortconv.{module}": f"conv.{module}" for module in ("conv", "in_proj", "out_proj")},
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
    "ffn_gate_inp": "feed_forward.gate",
    "ffn_gate_exps": "feed_forward.experts.{}.w1",
    "ffn_down_exps": "feed_forward.experts.{}.w2",
    "ffn_up_exps": "feed_forward.experts.{}.w3",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_OUTER_NAMES = dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm")

LFM2 = Architecture(_lfm2, _NAMES, _OUTER_NAMES, restore_recurrent)
LFM2_MOE = Architecture(_lfm2_moe, _NAMES, _OUTER_NAMES, restore_recurrent)
