"""GPT-2."""

from tokenmill.models.options import MAX_LAYERS, Options
from tokenmill.models.spec import ACTIVATIONS, Attention, DecoderSpec, MlpNames, WeightNames

_NAMES = WeightNames(
    optional_prefix="transformer.",
    embeddings="wte",
    position_embeddings="wpe",
    final_norm="ln_f",
    ignored=("*.attn.bias", "*.attn.masked_bias"),
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_output="attn.c_proj",
    mlp_norm="ln_2",
    mlp=MlpNames(("mlp.c_fc",), "mlp.c_proj"),
    is_transposed=True,
)


def describe(options: Options) -> DecoderSpec:
    hidden_size = options.count("n_embd", 768)
    num_heads = options.count("n_head", 12)
    options.require(hidden_size % num_heads == 0, "n_head must divide n_embd")
    head_size = hidden_size // num_heads
    scale = head_size**-0.5 if options.flag("scale_attn_weights", True) else 1.0
    is_scaled_by_depth = options.flag("scale_attn_by_inverse_layer_idx", False)
    return DecoderSpec(
        names=_NAMES,
        vocab_size=options.count("vocab_size", 50_257),
        max_positions=options.count("n_positions", 1024),
        hidden_size=hidden_size,
        attention=tuple(
            Attention(
                num_heads=num_heads,
                num_kv_heads=num_heads,
                head_size=head_size,
                scale=scale / (layer + 1) if is_scaled_by_depth else scale,
            )
            for layer in range(options.count("n_layer", 12, most=MAX_LAYERS))
        ),
        has_qkv_bias=True,
        has_attention_output_bias=True,
        mlp_size=options.count("n_inner", 4 * hidden_size),
        activation=options.choice("activation_function", ACTIVATIONS, "gelu_new"),
        is_mlp_gated=False,
        has_mlp_bias=True,
        norm="layer",
        norm_epsilon=options.number("layer_norm_epsilon", 1e-5),
        is_head_tied=options.flag("tie_word_embeddings", True),
    )
