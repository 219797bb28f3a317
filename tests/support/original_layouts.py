"""Tiny checkpoints of the families that transformers lacks.

Each holds the weights of an equivalent transformers model, laid out as the family's makers do.
"""

import json
import re
from dataclasses import dataclass, field

from tests.support.tiny_configs import TINY, VOCAB_SIZE

_UNGROUPED = {"hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 10}


@dataclass(frozen=True)
class Layout:
    equivalent: str  # in TINY
    changes: dict  # to the equivalent's config
    config: dict
    # If there are any, each layer's queries, keys and values are first fused as `qkv`.
    renames: dict = field(default_factory=dict)
    buffers: tuple = ()

    def save(self, model, folder, **changes):
        import safetensors.torch
        import torch

        tensors = model.state_dict()
        for name in [name for name in tensors if self.renames and ".q_proj." in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
        for old, new in self.renames.items():
            tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
        tensors |= {name: torch.ones(5) for name in self.buffers}
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config | changes))
        return folder


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0} | parameters}


LAYOUTS = {
    "chatglm": Layout(
        "glm",
        {"rms_norm_eps": 0.01},
        {
            "model_type": "chatglm",
            "padded_vocab_size": VOCAB_SIZE,
            "num_layers": 2,
            "hidden_size": 78,
            "ffn_hidden_size": 133,
            "num_attention_heads": 6,
            "kv_channels": 20,
            "multi_query_attention": True,
            "multi_query_group_num": 2,
            "add_qkv_bias": True,
            "apply_query_key_layer_scaling": True,
            "layernorm_epsilon": 0.01,
            "seq_length": 700,
            "quantization_bit": 0,
        },
        {
            "model.embed_tokens": "transformer.embedding.word_embeddings",
            "model.layers": "transformer.encoder.layers",
            "model.norm": "transformer.encoder.final_layernorm",
            "lm_head": "transformer.output_layer",
            "self_attn.qkv": "self_attention.query_key_value",
            "self_attn.o_proj": "self_attention.dense",
            "gate_up_proj": "dense_h_to_4h",
            "down_proj": "dense_4h_to_h",
        },
        ("transformer.rotary_pos_emb.inv_freq",),
    ),
    "qwen": Layout(
        "qwen2",
        _UNGROUPED | {"use_sliding_window": False, "rms_norm_eps": 0.01} | rope(rope_theta=900.0),
        {
            "model_type": "qwen",
            "vocab_size": VOCAB_SIZE,
            "num_hidden_layers": 2,
            "hidden_size": 60,
            "intermediate_size": 266,
            "num_attention_heads": 6,
            "kv_channels": 10,
            "layer_norm_epsilon": 0.01,
            "rotary_emb_base": 900,
            "seq_length": 200,
            "max_position_embeddings": 700,
        },
        {
            "model.embed_tokens": "transformer.wte",
            "model.layers": "transformer.h",
            "model.norm": "transformer.ln_f",
            "input_layernorm": "ln_1",
            "post_attention_layernorm": "ln_2",
            "self_attn.qkv": "attn.c_attn",
            "self_attn.o_proj": "attn.c_proj",
            "up_proj": "w1",
            "gate_proj": "w2",
            "down_proj": "c_proj",
        },
    ),
    # Configured as the 13B is, which has ALiBi.
    "baichuan": Layout(
        "llama",
        _UNGROUPED,
        {
            "model_type": "baichuan",
            "vocab_size": VOCAB_SIZE,
            "num_hidden_layers": 2,
            "hidden_size": 60,
            "intermediate_size": 133,
            "num_attention_heads": 6,
            "model_max_length": 700,
        },
        {"qkv": "W_pack"},
    ),
    "xverse": Layout(
        "llama", {}, TINY["llama"] | {"model_type": "xverse", "vocab_size": VOCAB_SIZE}
    ),
}
