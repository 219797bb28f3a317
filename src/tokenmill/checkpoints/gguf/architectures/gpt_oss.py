"""gpt-oss."""

from tokenmill.checkpoints.gguf.architectures.base import EXPERTS, Architecture, Config, Names
from tokenmill.checkpoints.gguf.metadata import Metadata


def _read_config(metadata: Metadata, names: Names, config: Config) -> Config:
    """The file has no place for `truncate`, which every published model turns off."""
    return {
        "model_type": "gpt_oss",
        "num_local_experts": metadata.get("expert_count", int),
        "intermediate_size": metadata.get("expert_feed_forward_length", int),
        "sliding_window": metadata.get("attention.sliding_window", int),
        "rope_scaling": (config["rope_scaling"] or {"rope_type": "default"}) | {"truncate": False},
    }


GPT_OSS = Architecture(
    _read_config,
    layer_names={
        **EXPERTS,
        "ffn_gate_inp": "mlp.router",
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
    },
)
