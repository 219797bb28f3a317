"""Llama, and the models that keep its layout, such as SmolLM2."""

from tokenmill.models.options import Options
from tokenmill.models.rope import rope_frequencies
from tokenmill.models.spec import ACTIVATIONS, DecoderSpec, WeightNames

_NAMES = WeightNames(
    optional_prefix="model.",
    embeddings="embed_tokens",
    attention_norm="layers.{}.input_layernorm",
    qkv=("layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"),
    attention_output="layers.{}.self_attn.o_proj",
    mlp_norm="layers.{}.post_attention_layernorm",
    mlp_input=("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
    mlp_output="layers.{}.mlp.down_proj",
    final_norm="norm",
    ignored_suffixes=("rotary_emb.inv_freq",),
)


def describe(options: Options) -> DecoderSpec:
    num_layers = options.count("num_hidden_layers")
    hidden_size = options.count("hidden_size")
    num_heads = options.count("num_attention_heads")
    num_kv_heads = options.count("num_key_value_heads", num_heads)
    head_size = options.count("head_dim", hidden_size // num_heads)
    options.require(
        num_heads % num_kv_heads == 0, "num_key_value_heads must divide num_attention_heads"
    )
    options.require(not options.flag("rope_interleaved", False), "rope_interleaved must be false")
    return DecoderSpec(
        names=_NAMES,
        vocab_size=options.count("vocab_size"),
        max_positions=options.count("max_position_embeddings", 2048),
        num_layers=num_layers,
        hidden_size=hidden_size,
        mlp_size=options.count("intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        attention_scales=(head_size**-0.5,) * num_layers,
        rope_frequencies=rope_frequencies(options, head_size),
        norm="rms",
        norm_epsilon=options.number("rms_norm_eps", 1e-6),
        activation=options.choice("hidden_act", ACTIVATIONS, "silu"),
        is_mlp_gated=True,
        has_qkv_bias=options.flag("attention_bias", False),
        has_attention_output_bias=options.flag("attention_bias", False),
        has_mlp_bias=options.flag("mlp_bias", False),
        is_head_tied=options.flag("tie_word_embeddings", False),
    )
