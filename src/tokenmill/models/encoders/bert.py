"""BERT, and the models that keep its layout: RoBERTa and XLM-R, MPNet and DistilBERT."""

from dataclasses import replace
from typing import Any

from tokenmill.models.encoders.heads import with_classifier
from tokenmill.models.layers.base import Residual
from tokenmill.models.layers.decoder import Block
from tokenmill.models.layers.encoder import Dense, Encoder, Normalization, Table
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.self_attention import SelfAttention
from tokenmill.models.ops import ACTIVATIONS, Activation
from tokenmill.models.options import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, Options
from tokenmill.models.packed_ops import RelativeBias
from tokenmill.models.weights import Matrix, Norm

# Buffers, and the heads of pretraining.
_UNUSED = ("*.position_ids", "*.token_type_ids", "pooler.*", "cls.*", "lm_head.*", "vocab_*")
_MPNET_BUCKETS, _MPNET_MAX_DISTANCE = 32, 128  # whatever its config says
_MPNET_MAX_POSITIONS = 2**14  # each layer holds a term for each distance


def describe_bert(options: Options) -> Encoder:
    bert = Bert(options)
    encoder = bert.encoder(bert.block(), optional_prefix="bert.")
    return with_classifier(encoder, options, (bert.dense("pooler.dense", "tanh"),))


def describe_roberta(options: Options) -> Encoder:
    bert = Bert(options.with_defaults(vocab_size=50_265))
    encoder = bert.encoder(bert.block(), optional_prefix="roberta.")
    return _as_roberta(bert, encoder, options.count("pad_token_id", 1, least=0))


def describe_mpnet(options: Options) -> Encoder:
    options.refuse_unless(relative_attention_num_buckets=_MPNET_BUCKETS)
    bert = Bert(options.with_defaults(vocab_size=30_527).with_values(type_vocab_size=0))
    bias = RelativeBias(
        "encoder.relative_attention_bias.weight",
        bert.attention.num_heads,
        _MPNET_BUCKETS,
        _MPNET_MAX_DISTANCE,
        bert.options.count("max_position_embeddings", most=_MPNET_MAX_POSITIONS),
    )
    qkv = tuple(f"attention.attn.{name}" for name in "qkv")
    attention = replace(bert.attention, qkv=qkv, output="attention.attn.o", bias=bias)
    block = bert.block(attention, norms=("attention.LayerNorm", "output.LayerNorm"))
    return _as_roberta(bert, bert.encoder(block, optional_prefix="mpnet."), padding_id=1)


def describe_distilbert(options: Options) -> Encoder:
    bert = Bert(
        options.with_values(
            hidden_size=options.count("dim", 768),
            intermediate_size=options.count("hidden_dim", 3072),
            num_hidden_layers=options.count("n_layers", 6),
            num_attention_heads=options.count("n_heads", 12),
            hidden_act=options.values.get("activation"),
            type_vocab_size=0,
        )
    )
    qkv = tuple(f"attention.{name}_lin" for name in "qkv")
    block = bert.block(
        replace(bert.attention, qkv=qkv, output="attention.out_lin"),
        replace(bert.mlp, up=("ffn.lin1",), down="ffn.lin2"),
        ("sa_layer_norm", "output_layer_norm"),
    )
    encoder = bert.encoder(
        block, optional_prefix="distilbert.", block_prefix="transformer.layer.{}."
    )
    return with_classifier(encoder, options, (bert.dense("pre_classifier", "relu"),))


class Bert:
    """BERT's parts, as a config sizes them. Another family changes some, and joins them."""

    def __init__(self, options: Options) -> None:
        options.refuse_unless(add_cross_attention=False)
        self.options = options = options.with_defaults(
            vocab_size=30_522, max_position_embeddings=512
        )
        self.hidden_size = hidden_size = options.count("hidden_size", 768)
        num_heads = options.count("num_attention_heads", 12, most=MAX_HEADS)
        head_size = options.count("head_dim", hidden_size // num_heads, most=MAX_HEAD_SIZE)
        self.attention = SelfAttention(
            hidden_size=hidden_size,
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_size=head_size,
            scale=head_size**-0.5,
            qkv=tuple(f"attention.self.{name}" for name in ("query", "key", "value")),
            output="attention.output.dense",
            has_qkv_bias=True,
            has_output_bias=True,
        )
        self.mlp = Mlp(
            hidden_size=hidden_size,
            size=options.count("intermediate_size", 3072),
            up=("intermediate.dense",),
            down="output.dense",
            activation=options.choice("hidden_act", ACTIVATIONS, "gelu"),
            has_bias=True,
        )
        self.layers = range(options.count("num_hidden_layers", 12, most=MAX_LAYERS))

    def norm(self, module: str) -> Norm:
        return Norm(module, self.hidden_size, "layer", self.options.number("layer_norm_eps", 1e-12))

    def dense(self, module: str, activation: Activation) -> Dense:
        return Dense(module, self.hidden_size, self.hidden_size, activation)

    def words(self, module: str) -> Matrix:
        return Matrix((module,), (self.options.count("vocab_size"),), self.hidden_size, "table")

    def block(
        self,
        attention: SelfAttention | None = None,
        mlp: Mlp | None = None,
        norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm"),
    ) -> Block:
        return (
            Residual(attention or self.attention, sum_norm=self.norm(norms[0])),
            Residual(mlp or self.mlp, sum_norm=self.norm(norms[1])),
        )

    def encoder(self, block: Block, norm: str = "embeddings.LayerNorm", **changes: Any) -> Encoder:
        """With rope, there is no table of positions."""
        options, width = self.options, self.hidden_size
        num_positions = options.count("max_position_embeddings")
        num_types = options.count("type_vocab_size", 2, least=0)
        tables = []
        if num_types:
            tables.append(
                Table("token_types", "embeddings.token_type_embeddings", num_types, width)
            )
        if self.attention.angles is None:
            options.refuse_unless(position_embedding_type="absolute")
            tables.append(
                Table("positions", "embeddings.position_embeddings", num_positions, width)
            )
        encoder = Encoder(
            vocab_size=options.count("vocab_size"),
            max_positions=num_positions,
            optional_prefix="",
            ignored=_UNUSED,
            embeddings=self.words("embeddings.word_embeddings"),
            input_layers=(*tables, Normalization(self.norm(norm))),
            blocks=(block,) * len(self.layers),
            block_prefix="encoder.layer.{}.",
            num_token_types=max(num_types, 1),
            output_size=width,
        )
        return replace(encoder, **changes)


def _as_roberta(bert: Bert, encoder: Encoder, padding_id: int) -> Encoder:
    max_positions = encoder.max_positions - padding_id - 1
    bert.options.require(max_positions > 0, "max_position_embeddings must exceed pad_token_id + 1")
    encoder = replace(encoder, padding_id=padding_id, max_positions=max_positions)
    layers = (bert.dense("classifier.dense", "tanh"),)
    return with_classifier(encoder, bert.options, layers, "classifier.out_proj")
