"""Qwen2 and Qwen2.5; Qwen3, which norms each head; and Qwen3 with experts."""

from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.base import Branch
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.moe import Moe, read_routing
from tokenmill.models.options import Options


def describe_qwen2(options: Options) -> Decoder:
    llama = _read(options)
    attention = replace(llama.attention, has_qkv_bias=True, has_output_bias=False)
    return _decoder(llama, attention, [llama.mlp for _ in llama.layers])


def describe_qwen3(options: Options) -> Decoder:
    llama = _read(options.with_defaults(head_dim=128))
    attention = llama.with_head_norms(llama.attention)
    return _decoder(llama, attention, [llama.mlp for _ in llama.layers])


def describe_qwen3_moe(options: Options) -> Decoder:
    options = options.with_defaults(
        hidden_size=2048, intermediate_size=6144, num_hidden_layers=24, num_key_value_heads=4
    )
    # Its window, if it has one, is on every layer.
    llama = _read(options.with_values(max_window_layers=0, layer_types=None))
    moe = Moe(
        routing=read_routing(options, "num_experts", 128),
        expert=llama.expert(options.count("moe_intermediate_size", 768)),
    )
    period, dense = options.count("decoder_sparse_step", 1), options.integers("mlp_only_layers")
    mlps: list[Branch] = [
        llama.mlp if (i + 1) % period or i in dense else moe for i in llama.layers
    ]
    return _decoder(llama, llama.with_head_norms(llama.attention), mlps)


def _read(options: Options) -> Llama:
    options = options.with_defaults(
        vocab_size=151_936,
        intermediate_size=22_016,
        num_key_value_heads=32,
        max_position_embeddings=32_768,
        sliding_window=4096,
    )
    return Llama(options)


def _decoder(llama: Llama, attention: Attention, mlps: list[Branch]) -> Decoder:
    options = llama.options
    windows: list[int | None] = [None for _ in llama.layers]
    if options.flag("use_sliding_window", False):
        first = options.count("max_window_layers", 28, least=0)
        windows = llama.windows(lambda layer: layer >= first)
    decoder = llama.decoder(
        llama.block(replace(attention, window=window), mlp)
        for window, mlp in zip(windows, mlps, strict=True)
    )
    if "dual_chunk_attention_config" not in options:
        return decoder
    # Within one chunk, it is plain attention.
    chunk_size = options.section("dual_chunk_attention_config").count("chunk_size")
    return replace(decoder, max_positions=min(decoder.max_positions, chunk_size))
