"""Phi-3, Phi-3.5 and Phi-4."""

from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.options import Options
from tokenmill.models.rope import rope_options


def describe(options: Options) -> Decoder:
    options = options.with_defaults(
        vocab_size=32_064,
        hidden_size=3072,
        intermediate_size=8192,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    )
    rope = rope_options(options)
    if rope.values["rope_type"] in ("su", "yarn"):  # its early names for LongRoPE
        options = options.with_values(rope_scaling={**rope.values, "rope_type": "longrope"})
    llama = Llama(options, allows_partial_rope=True)
    window = options.optional("sliding_window", options.count)
    attention = replace(llama.attention, qkv=("self_attn.qkv_proj",), window=window)
    mlp = replace(llama.mlp, up=("mlp.gate_up_proj",))
    return llama.decoder(llama.block(attention, mlp) for _ in llama.layers)
