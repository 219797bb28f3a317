"""Gemma 2, Gemma 3, and the text part of Gemma 3's multimodal checkpoints."""

from dataclasses import replace

from tokenmill.models.families import llama
from tokenmill.models.options import Options
from tokenmill.models.rope import read_rope, rope_options
from tokenmill.models.spec import ACTIVATIONS, DecoderSpec


def describe_gemma2(options: Options) -> DecoderSpec:
    options = options.with_defaults(
        vocab_size=256_000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50,
        final_logit_softcapping=30,
    )
    spec = _describe(options, layers_per_full_layer=2)
    return spec.with_attention(soft_cap=options.optional("attn_logit_softcapping", options.number))


def describe_gemma3_text(options: Options) -> DecoderSpec:
    options.refuse_unless(attn_logit_softcapping=None)
    options = options.with_defaults(
        vocab_size=262_208, max_position_embeddings=131_072, rope_theta=1e6
    )
    # Layers with a window have a rope of their own, which `rope_scaling` leaves alone.
    ropes = options.section("rope_parameters")
    ropes.refuse_unless(rope_type=None, rope_theta=None)  # either belongs to one kind of layer
    scaling = {**ropes.section("full_attention").values, **options.section("rope_scaling").values}
    full = options.with_values(rope_parameters=None, rope_scaling=scaling)
    local = options.with_values(
        rope_parameters=ropes.values.get("sliding_attention"),
        rope_scaling=None,
        rope_theta=options.number("rope_local_base_freq", 10_000),
    )
    spec = _describe(full, options.count("sliding_window_pattern", 6))
    return spec.with_names(head_norms=llama.HEAD_NORMS).with_attention(
        (layer for layer, attention in enumerate(spec.attention) if attention.window),
        rope=read_rope(rope_options(local), spec.attention[0].head_size),
    )


def describe_gemma3(options: Options) -> DecoderSpec:
    text = options.section("text_config")
    text.refuse_unless(final_logit_softcapping=None)
    text = text.with_values(tie_word_embeddings=options.flag("tie_word_embeddings", True))
    return describe_gemma3_text(text).with_names(
        roots=("language_model.model.", "language_model."),
        head="language_model.lm_head",
        ignored=("vision_tower.*", "multi_modal_projector.*"),
    )


def _describe(options: Options, layers_per_full_layer: int) -> DecoderSpec:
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
    spec = llama.describe(options.with_values(hidden_act=None))
    spec = replace(
        spec,
        activation=options.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        norm_weight_offset=1,
        embedding_scale=spec.hidden_size**0.5,
        logit_soft_cap=options.optional("final_logit_softcapping", options.number),
    ).with_names(
        attention_output_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_output_norm="post_feedforward_layernorm",
    )
    layers = llama.sliding_layers(options, spec, lambda i: (i + 1) % layers_per_full_layer > 0)
    spec = spec.with_attention(scale=options.number("query_pre_attn_scalar", 256) ** -0.5)
    return spec.with_attention(layers, window=options.count("sliding_window")) if layers else spec
