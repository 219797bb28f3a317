"""GPT-2."""

from tokenmill.models.options import Options
from tokenmill.models.spec import ACTIVATIONS, DecoderSpec, WeightNames

_NAMES = WeightNames(
    optional_prefix="transformer.",
    embeddings="wte",
    position_embeddings="wpe",
    attention_norm="h.{}.ln_1",
    qkv=("h.{}.attn.c_attn",),
    attention_output="h.{}.attn.c_proj",
    mlp_norm="h.{}.ln_2",
    mlp_input=("h.{}.mlp.c_fc",),
    mlp_output="h.{}.mlp.c_proj",
    final_norm="ln_f",
    is_transposed=True,
    ignored_suffixes=(".attn.bias", ".attn.masked_bias"),
)


def describe(options: Options) -> DecoderSpec:
    num_layers = options.count("n_layer")
    hidden_size = options.count("n_embd")
    num_heads = options.count("n_head")
    options.require(hidden_size % num_heads == 0, "n_head must divide n_embd")
    head_size = hidden_size // num_heads
    scale = head_size**-0.5 if options.flag("scale_attn_weights", True) else 1.0
    is_scaled_by_depth = options.flag("scale_attn_by_inverse_layer_idx", False)
    return DecoderSpec(
        names=_NAMES,
        vocab_size=options.count("vocab_size"),
        max_positions=options.count("n_positions", 1024),
        num_layers=num_layers,
        hidden_size=hidden_size,
        mlp_size=options.count("n_inner", 4 * hidden_size),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=head_size,
        attention_scales=tuple(
            scale / (layer + 1) if is_scaled_by_depth else scale for layer in range(num_layers)
        ),
        rope_frequencies=None,
        norm="layer",
        norm_epsilon=options.number("layer_norm_epsilon", 1e-5),
        activation=options.choice("activation_function", ACTIVATIONS, "gelu_new"),
        is_mlp_gated=False,
        has_qkv_bias=True,
        has_attention_output_bias=True,
        has_mlp_bias=True,
        is_head_tied=options.flag("tie_word_embeddings", True),
    )
