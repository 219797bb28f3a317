"""Granite 3: Llama with four multipliers."""

from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.options import Options


def describe(options: Options) -> Decoder:
    llama = Llama(options)
    attention = replace(llama.attention, scale=options.number("attention_multiplier", 1))
    residual_scale = options.number("residual_multiplier", 1)
    return llama.decoder(
        (llama.block(attention, llama.mlp, residual_scale) for _ in llama.layers),
        embedding_scale=options.number("embedding_multiplier", 1),
        logit_scale=1 / options.number("logits_scaling", 1),
    )
