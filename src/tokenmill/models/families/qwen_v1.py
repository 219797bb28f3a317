"""The first Qwen: Qwen2 under other names, with its own way to a longer context."""

import math
from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.base import Residual
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.options import MAX_HEAD_SIZE, Options


def describe(options: Options) -> Decoder:
    options.refuse_unless(
        no_bias=True, scale_attn_weights=True, use_cache_quantization=False, visual=None, audio=None
    )
    head_size = options.count("kv_channels", 128, most=MAX_HEAD_SIZE)
    rotated_share = options.number("rotary_pct", 1)
    base = options.number("rotary_emb_base", 10_000)
    # A stretched rope would apply to short requests too, so the user has to ask for one.
    max_positions = trained = options.count("seq_length", 8192, least=2)
    if (options.context or 0) > trained:
        max_positions = max(trained, options.count("max_position_embeddings", 8192))
        if options.flag("use_dynamic_ntk", True):
            base *= _ntk_factor((options.context or 0) / trained, int(head_size * rotated_share))
    as_llama = options.with_defaults(vocab_size=151_936).with_values(
        intermediate_size=options.count("intermediate_size", 22_016, least=2) // 2,
        head_dim=head_size,
        max_position_embeddings=max_positions,
        rope_theta=base,
        partial_rotary_factor=rotated_share,
        rms_norm_eps=options.number("layer_norm_epsilon", 1e-6),
    )
    llama = Llama(as_llama, allows_partial_rope=True)
    attention = replace(
        llama.attention,
        qkv=("attn.c_attn",),
        output="attn.c_proj",
        has_qkv_bias=True,
        log_scaling_start=trained if options.flag("use_logn_attn", True) else None,
    )
    mlp = replace(llama.mlp, up=("mlp.w2", "mlp.w1"), down="mlp.c_proj")
    block = Residual(attention, llama.norm("ln_1")), Residual(mlp, llama.norm("ln_2"))
    return llama.decoder(
        (block for _ in llama.layers),
        optional_prefix="transformer.",
        embeddings="wte",
        block_prefix="h.{}.",
        final_norm=llama.norm("ln_f"),
    )


def _ntk_factor(stretch: float, rotated_size: int) -> float:
    """The original takes the stretch from each prompt's length, and we from the served context."""
    alpha = 2 ** math.ceil(math.log2(stretch) + 1) - 1
    return math.pow(alpha, rotated_size / max(rotated_size - 2, 1))
