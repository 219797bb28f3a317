"""LFM2, dense or with experts: short convolutions between attention."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.base import Branch, Residual
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.moe import Moe, read_routing
from tokenmill.models.layers.recurrent import ShortConvolution, read_num_taps, require_attention
from tokenmill.models.options import Options
from tokenmill.models.recurrence import ConvConfig

_ATTENDS = {"full_attention": True, "conv": False}


def describe_lfm2(options: Options) -> Decoder:
    options = options.with_defaults(hidden_size=2560, block_ffn_dim_multiplier=1)
    size = options.count("block_ff_dim", options.count("intermediate_size", 12_288))
    if options.flag("block_auto_adjust_ff_dim", True):
        size = 2 * size // 3
        if "block_ffn_dim_multiplier" in options:
            multiple = options.count("block_multiple_of", 256)
            size = int(options.number("block_ffn_dim_multiplier") * size)
            size = math.ceil(size / multiple) * multiple
    llama = _read(options.with_values(intermediate_size=size))
    return _decoder(llama, (llama.mlp for _ in llama.layers))


def describe_lfm2_moe(options: Options) -> Decoder:
    options = options.with_defaults(
        hidden_size=2048, intermediate_size=7168, num_experts_per_tok=4, norm_topk_prob=True
    )
    llama = _read(options)
    routing, scale = read_routing(options, "num_experts", 32), "routed_scaling_factor"
    size = options.count("moe_intermediate_size", 1792)
    moe = Moe(
        routing=replace(routing, scoring="sigmoid", scale=options.number(scale, 1)),
        expert=replace(llama.mlp, size=size, up=("w1", "w3"), down="w2"),
        module="feed_forward",
        selection_bias="expert_bias" if options.flag("use_expert_bias", True) else None,
    )
    num_dense = options.count("num_dense_layers", 2, least=0)
    return _decoder(llama, (llama.mlp if i < num_dense else moe for i in llama.layers))


def _read(options: Options) -> Llama:
    options.refuse_unless(sliding_window=None)
    options = options.with_defaults(
        vocab_size=65_536, num_key_value_heads=8, max_position_embeddings=128_000, rope_theta=1e6
    ).with_values(
        rms_norm_eps=options.number("norm_eps", 1e-5),
        tie_word_embeddings=options.flag(
            "tie_embedding", options.flag("tie_word_embeddings", True)
        ),
    )
    llama = Llama(options)
    up = "feed_forward.w1", "feed_forward.w3"
    llama.mlp = replace(llama.mlp, up=up, down="feed_forward.w2")
    return llama


def _decoder(llama: Llama, mlps: Iterable[Branch]) -> Decoder:
    options, head_size = llama.options, llama.attention.head_size
    attention = replace(
        llama.attention,
        output="self_attn.out_proj",
        query_norm=llama.norm("self_attn.q_layernorm", head_size),
        key_norm=llama.norm("self_attn.k_layernorm", head_size),
    )
    convolution = ShortConvolution(
        module="conv",
        config=ConvConfig(llama.hidden_size, read_num_taps(options, "conv_L_cache", 3)),
        has_bias=options.flag("conv_bias", False),
    )
    listed = options.integers("full_attn_idxs") if "full_attn_idxs" in options else llama.layers
    attends = [i in listed for i in llama.layers]
    if "layer_types" in options:
        attends = options.choices("layer_types", _ATTENDS, len(llama.layers))
    mixers: list[Branch] = [attention if own else convolution for own in attends]
    require_attention(mixers)
    blocks = (
        (Residual(mixer, llama.norm("operator_norm")), Residual(mlp, llama.norm("ffn_norm")))
        for mixer, mlp in zip(mixers, mlps, strict=True)
    )
    return llama.decoder(blocks, final_norm=llama.norm("embedding_norm"))
