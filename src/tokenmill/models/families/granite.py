"""Granite 3: Llama with four multipliers."""

from dataclasses import replace

from tokenmill.models.families import llama
from tokenmill.models.options import Options
from tokenmill.models.spec import DecoderSpec


def describe(options: Options) -> DecoderSpec:
    return replace(
        llama.describe(options).with_attention(scale=options.number("attention_multiplier", 1)),
        embedding_scale=options.number("embedding_multiplier", 1),
        residual_scale=options.number("residual_multiplier", 1),
        logit_scale=1 / options.number("logits_scaling", 1),
    )
