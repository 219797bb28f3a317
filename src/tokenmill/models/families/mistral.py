"""Mistral, and Mixtral, which is Mistral with experts."""

from dataclasses import replace

from tokenmill.models.families import llama
from tokenmill.models.options import Options
from tokenmill.models.routing import read_routing
from tokenmill.models.spec import DecoderSpec, MlpNames, MoeConfig

_EXPERT = "block_sparse_moe.experts.{}."


def describe_mistral(options: Options) -> DecoderSpec:
    options = options.with_defaults(
        intermediate_size=14_336,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        sliding_window=4096,
    )
    spec = llama.describe(options)
    return llama.with_window(options, spec, llama.sliding_layers(options, spec, lambda _: True))


def describe_mixtral(options: Options) -> DecoderSpec:
    options = options.with_defaults(
        rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None, num_experts_per_tok=2
    )
    spec = describe_mistral(options.with_values(layer_types=None))
    mixture = MoeConfig(
        layers=frozenset(range(spec.num_layers)),
        routing=read_routing(options.with_values(norm_topk_prob=True), "num_experts", 8),
        router_name="block_sparse_moe.gate",
        expert_names=MlpNames((_EXPERT + "w1", _EXPERT + "w3"), _EXPERT + "w2"),
        expert_size=spec.mlp_size,
    )
    return replace(spec, mixture=mixture)
