"""Gemma 2, Gemma 3, and the text part of Gemma 3's multimodal checkpoints."""

from collections.abc import Iterable
from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.families.wrapped import wrapped
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.base import Residual
from tokenmill.models.layers.decoder import Block, Decoder
from tokenmill.models.ops import ACTIVATIONS
from tokenmill.models.options import Options
from tokenmill.models.rope import read_rope, rope_options


def describe_gemma2(options: Options) -> Decoder:
    options = options.with_defaults(
        vocab_size=256_000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50,
        final_logit_softcapping=30,
    )
    llama, soft_cap = _read(options), options.optional("attn_logit_softcapping", options.number)
    windows = llama.windows(lambda layer: layer % 2 == 0, is_required=True)
    return _decoder(llama, (replace(llama.attention, window=w, soft_cap=soft_cap) for w in windows))


def describe_gemma3_text(options: Options) -> Decoder:
    options.refuse_unless(attn_logit_softcapping=None)
    options = options.with_defaults(
        vocab_size=262_208, max_position_embeddings=131_072, rope_theta=1e6
    )
    # Layers with a window have a rope of their own, which `rope_scaling` leaves alone.
    ropes = options.section("rope_parameters")
    ropes.refuse_unless(rope_type=None, rope_theta=None)  # either belongs to one kind of layer
    scaling = {**ropes.section("full_attention").values, **options.section("rope_scaling").values}
    local = options.with_values(
        rope_parameters=ropes.values.get("sliding_attention"),
        rope_scaling=None,
        rope_theta=options.number("rope_local_base_freq", 10_000),
    )
    llama = _read(options.with_values(rope_parameters=None, rope_scaling=scaling))
    full = llama.with_head_norms(llama.attention)
    sliding = replace(full, rope=read_rope(rope_options(local), full.head_size))
    period = options.count("sliding_window_pattern", 6)
    windows = llama.windows(lambda layer: (layer + 1) % period > 0, is_required=True)
    return _decoder(llama, (replace(sliding, window=w) if w else full for w in windows))


def _describe_wrapped_text(options: Options) -> Decoder:
    """Gemma 3's wrapper has its own head, which caps nothing."""
    options.refuse_unless(final_logit_softcapping=None)
    return describe_gemma3_text(options)


describe_gemma3 = wrapped(
    _describe_wrapped_text, ("vision_tower.*", "multi_modal_projector.*"), is_tied=True
)


def _read(options: Options) -> Llama:
    options.refuse_unless(use_bidirectional_attention=False)
    options = options.with_defaults(
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    return Llama(options.with_values(hidden_act=None), norm_weight_offset=1)


def _decoder(llama: Llama, attentions: Iterable[Attention]) -> Decoder:
    options, norm = llama.options, llama.norm
    scale = options.number("query_pre_attn_scalar", 256) ** -0.5
    activation = options.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")

    def block(attention: Attention) -> Block:
        attention, mlp = replace(attention, scale=scale), replace(llama.mlp, activation=activation)
        return (
            Residual(attention, norm("input_layernorm"), norm("post_attention_layernorm")),
            Residual(mlp, norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")),
        )

    return llama.decoder(
        map(block, attentions),
        embedding_scale=llama.hidden_size**0.5,
        logit_soft_cap=options.optional("final_logit_softcapping", options.number),
    )
