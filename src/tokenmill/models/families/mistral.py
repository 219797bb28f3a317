"""Mistral; Mixtral, which has experts; and Ministral 3, which scales late queries."""

from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.families.wrapped import by_model_type, wrapped
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.moe import Moe, read_routing
from tokenmill.models.ops import QueryScaling
from tokenmill.models.options import Options
from tokenmill.models.rope import rope_options

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}
_MISTRAL_SMALL_3 = {
    "vocab_size": 131_072,
    "hidden_size": 5120,
    "intermediate_size": 32_768,
    "num_hidden_layers": 40,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}


def describe_mistral(options: Options) -> Decoder:
    llama = _read(options.with_defaults(sliding_window=4096))
    attentions = (replace(llama.attention, window=w) for w in llama.windows(lambda _: True))
    return llama.decoder(llama.block(attention, llama.mlp) for attention in attentions)


def describe_mixtral(options: Options) -> Decoder:
    options = options.with_defaults(rms_norm_eps=1e-5, rope_theta=1e6, num_experts_per_tok=2)
    llama = _read(options)
    attention = replace(llama.attention, window=options.optional("sliding_window", options.count))
    moe = Moe(
        module="block_sparse_moe",
        routing=read_routing(options.with_values(norm_topk_prob=True), "num_experts", 8),
        expert=replace(llama.mlp, up=("w1", "w3"), down="w2"),
    )
    return llama.decoder(llama.block(attention, moe) for _ in llama.layers)


def describe_ministral3(options: Options) -> Decoder:
    options = options.with_defaults(
        vocab_size=131_072,
        num_hidden_layers=34,
        head_dim=128,
        max_position_embeddings=262_144,
        rms_norm_eps=1e-5,
        rope_parameters=_MINISTRAL3_ROPE,
    )
    llama, window = _read(options), options.optional("sliding_window", options.count)
    attention, rope = replace(llama.attention, window=window), rope_options(options)
    if rope.values.get("llama_4_scaling_beta"):
        period = rope.count("original_max_position_embeddings")
        scaling = QueryScaling(rope.number("llama_4_scaling_beta"), period)
        attention = replace(attention, query_scaling=scaling)
    return llama.decoder(llama.block(attention, llama.mlp) for _ in llama.layers)


def describe_mistral3(options: Options) -> Decoder:
    """Mistral Small 3.1 and later, and Ministral 3, as they are published: with a vision tower."""
    text = by_model_type("mistral", mistral=describe_mistral, ministral3=describe_ministral3)
    describe = wrapped(text, ("vision_tower.*", "multi_modal_projector.*"), is_tied=True)
    return describe(options.with_defaults(text_config=_MISTRAL_SMALL_3))


def _read(options: Options) -> Llama:
    return Llama(
        options.with_defaults(
            intermediate_size=14_336, num_key_value_heads=8, max_position_embeddings=131_072
        )
    )
