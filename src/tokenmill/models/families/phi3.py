"""Phi-3, Phi-3.5 and Phi-4."""

from tokenmill.models.families import llama
from tokenmill.models.options import Options
from tokenmill.models.rope import rope_options
from tokenmill.models.spec import DecoderSpec


def describe(options: Options) -> DecoderSpec:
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
    spec = llama.describe(options, allows_partial_rope=True)
    spec = spec.with_names(qkv=("self_attn.qkv_proj",), mlp=llama.FUSED_MLP)
    return llama.with_window(options, spec, layers=None)
