"""Mistral, and Mixtral, which is Mistral with experts."""

from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.moe import Moe, read_routing
from tokenmill.models.options import Options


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


def _read(options: Options) -> Llama:
    return Llama(
        options.with_defaults(
            intermediate_size=14_336, num_key_value_heads=8, max_position_embeddings=131_072
        )
    )
