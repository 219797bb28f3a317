"""ModernBERT: norms come first, and most layers see only nearby tokens."""

from dataclasses import replace

from tokenmill.models.encoders.bert import Bert
from tokenmill.models.encoders.heads import with_classifier
from tokenmill.models.layers.base import Residual
from tokenmill.models.layers.encoder import Encoder, Normalization
from tokenmill.models.layers.self_attention import SelfAttention
from tokenmill.models.ops import ACTIVATIONS, RopeAngles
from tokenmill.models.options import Options
from tokenmill.models.packed_ops import Pooling
from tokenmill.models.rope import read_rope, rope_options
from tokenmill.models.weights import Norm

_POOLINGS: dict[str, Pooling] = {"cls": "first", "mean": "mean"}


def describe(options: Options) -> Encoder:
    options = options.with_defaults(
        vocab_size=50_368,
        intermediate_size=1152,
        num_hidden_layers=22,
        max_position_embeddings=8192,
    )
    bert = Bert(
        options.with_values(
            hidden_act=options.values.get("hidden_activation"),
            layer_norm_eps=options.number("norm_eps", 1e-5),
        )
    )

    def norm(module: str) -> Norm:
        return replace(bert.norm(module), is_bias_stored=options.flag("norm_bias", False))

    mlp = replace(
        bert.mlp,
        up=("mlp.Wi",),
        down="mlp.Wo",
        is_gated=True,
        has_bias=options.flag("mlp_bias", False),
    )
    blocks = tuple(
        (Residual(attention, norm("attn_norm") if layer else None), Residual(mlp, norm("mlp_norm")))
        for layer, attention in enumerate(_attentions(bert))
    )
    encoder = Encoder(
        vocab_size=options.count("vocab_size"),
        max_positions=options.count("max_position_embeddings"),
        optional_prefix="model.",
        ignored=("head.*", "decoder.*"),
        embeddings=bert.words("embeddings.tok_embeddings"),
        input_layers=(Normalization(norm("embeddings.norm")),),
        blocks=blocks,
        block_prefix="layers.{}.",
        final_norm=norm("final_norm"),
        output_size=bert.hidden_size,
    )
    dense = bert.dense("head.dense", options.choice("classifier_activation", ACTIVATIONS, "gelu"))
    dense = replace(dense, has_bias=options.flag("classifier_bias", False))
    layers = dense, Normalization(norm("head.norm"))
    pooling = options.choice("classifier_pooling", _POOLINGS, "cls")
    return with_classifier(encoder, options, layers, pooling=pooling, token_layers=layers)


def _attentions(bert: Bert) -> list[SelfAttention]:
    options, has_bias = bert.options, bert.options.flag("attention_bias", False)

    def attention(kind: str, base: float, reach: int | None) -> SelfAttention:
        own = options.section("rope_parameters").values.get(kind)
        rope = rope_options(options.with_values(rope_parameters=own, rope_theta=base))
        return replace(
            bert.attention,
            qkv=("attn.Wqkv",),
            output="attn.Wo",
            has_qkv_bias=has_bias,
            has_output_bias=has_bias,
            angles=RopeAngles(read_rope(rope, bert.attention.head_size)),
            reach=reach,
        )

    full = attention("full_attention", options.number("global_rope_theta", 160_000), None)
    reach = options.count("local_attention", 128) // 2
    sliding = attention("sliding_attention", options.number("local_rope_theta", 10_000), reach)
    if "layer_types" in options:
        kinds = {"full_attention": full, "sliding_attention": sliding}
        return options.choices("layer_types", kinds, len(bert.layers))
    period = options.count("global_attn_every_n_layers", 3)
    return [sliding if layer % period else full for layer in bert.layers]
