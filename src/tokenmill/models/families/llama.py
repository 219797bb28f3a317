"""Llama, and the models that keep its layout, such as SmolLM2. Most families start from here."""

from collections.abc import Callable

from tokenmill.models.options import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, Options
from tokenmill.models.rope import read_rope, rope_context, rope_options
from tokenmill.models.spec import ACTIVATIONS, Attention, DecoderSpec, MlpNames, WeightNames

_NAMES = WeightNames(
    optional_prefix="model.",
    embeddings="embed_tokens",
    final_norm="norm",
    ignored=("*rotary_emb.inv_freq",),
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp=MlpNames(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
)
# What several other families call the parts that they add or fuse.
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
FUSED_MLP = MlpNames(("mlp.gate_up_proj",), "mlp.down_proj")
EXPERTS = MlpNames(
    ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"), "mlp.experts.{}.down_proj"
)

_IS_SLIDING = {"full_attention": False, "sliding_attention": True}


def describe(options: Options, allows_partial_rope: bool = False) -> DecoderSpec:
    # It comes from a trainer, whose exporter may or may not have reordered the weights for it.
    options.refuse_unless(rope_interleaved=False)
    options = options.with_defaults(
        vocab_size=32_000,
        hidden_size=4096,
        intermediate_size=11_008,
        num_hidden_layers=32,
        num_attention_heads=32,
        max_position_embeddings=2048,
    )
    hidden_size = options.count("hidden_size")
    num_heads = options.count("num_attention_heads", most=MAX_HEADS)
    num_kv_heads = options.count("num_key_value_heads", num_heads)
    head_size = options.count("head_dim", hidden_size // num_heads, most=MAX_HEAD_SIZE)
    options.require(
        num_heads % num_kv_heads == 0, "num_key_value_heads must divide num_attention_heads"
    )
    rope = rope_options(options)
    attention = Attention(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        rope=read_rope(rope, head_size, allows_partial_rope),
    )
    return DecoderSpec(
        names=_NAMES,
        vocab_size=options.count("vocab_size"),
        max_positions=rope_context(rope),
        hidden_size=hidden_size,
        attention=(attention,) * options.count("num_hidden_layers", most=MAX_LAYERS),
        has_qkv_bias=options.flag("attention_bias", False),
        has_attention_output_bias=options.flag("attention_bias", False),
        mlp_size=options.count("intermediate_size"),
        activation=options.choice("hidden_act", ACTIVATIONS, "silu"),
        is_mlp_gated=True,
        has_mlp_bias=options.flag("mlp_bias", False),
        norm="rms",
        norm_epsilon=options.number("rms_norm_eps", 1e-6),
        is_head_tied=options.flag("tie_word_embeddings", False),
    )


def describe_xverse(options: Options) -> DecoderSpec:
    options.refuse_unless(num_experts=None)
    return describe(options.with_defaults(max_position_embeddings=8192))


def sliding_layers(
    options: Options, spec: DecoderSpec, by_default: Callable[[int], bool]
) -> list[int]:
    """The layers with a window: those that `layer_types` marks, or else the family's pattern."""
    layers = range(spec.num_layers)
    if "layer_types" not in options:
        return list(filter(by_default, layers))
    is_sliding = options.choices("layer_types", _IS_SLIDING, spec.num_layers)
    return [layer for layer in layers if is_sliding[layer]]


def with_window(options: Options, spec: DecoderSpec, layers: list[int] | None) -> DecoderSpec:
    """Gives some layers, or all, the config's `sliding_window`, if it has one."""
    return spec.with_attention(layers, window=options.optional("sliding_window", options.count))
