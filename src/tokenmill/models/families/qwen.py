"""Qwen2 and Qwen2.5; Qwen3, which norms each head; and Qwen3 with experts."""

from dataclasses import replace

from tokenmill.models.families import llama
from tokenmill.models.options import Options
from tokenmill.models.routing import read_routing
from tokenmill.models.spec import DecoderSpec, MoeConfig


def describe_qwen2(options: Options) -> DecoderSpec:
    return replace(_describe(options), has_qkv_bias=True, has_attention_output_bias=False)


def describe_qwen3(options: Options) -> DecoderSpec:
    return _describe(options.with_defaults(head_dim=128)).with_names(head_norms=llama.HEAD_NORMS)


def describe_qwen3_moe(options: Options) -> DecoderSpec:
    options = options.with_defaults(
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=24,
        num_key_value_heads=4,
        head_dim=None,
    )
    # Its window, if it has one, is on every layer.
    spec = describe_qwen3(options.with_values(max_window_layers=0, layer_types=None))
    step = options.count("decoder_sparse_step", 1)
    layers = frozenset(range(step - 1, spec.num_layers, step))
    mixture = MoeConfig(
        layers=layers.difference(options.integers("mlp_only_layers")),
        routing=read_routing(options, "num_experts", 128),
        router_name="mlp.gate",
        expert_names=llama.EXPERTS,
        expert_size=options.count("moe_intermediate_size", 768),
    )
    return replace(spec, mixture=mixture)


def _describe(options: Options) -> DecoderSpec:
    options = options.with_defaults(
        vocab_size=151_936,
        intermediate_size=22_016,
        num_key_value_heads=32,
        max_position_embeddings=32_768,
        sliding_window=4096,
    )
    spec = llama.describe(options)
    if "dual_chunk_attention_config" in options:  # within one chunk, it is plain attention
        chunk_size = options.section("dual_chunk_attention_config").count("chunk_size")
        spec = replace(spec, max_positions=min(spec.max_positions, chunk_size))
    if not options.flag("use_sliding_window", False):
        return spec
    first = options.count("max_window_layers", 28, least=0)
    layers = llama.sliding_layers(options, spec, lambda layer: layer >= first)
    return llama.with_window(options, spec, layers)
