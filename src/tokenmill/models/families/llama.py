"""Llama, and the models that keep its layout, such as SmolLM2. Most families start from here."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.base import Branch, Residual
from tokenmill.models.layers.decoder import Block, Decoder
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.ops import ACTIVATIONS
from tokenmill.models.options import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, Options
from tokenmill.models.rope import read_rope, rope_context, rope_options
from tokenmill.models.weights import Norm

_IS_SLIDING = {"full_attention": False, "sliding_attention": True}


def describe(options: Options) -> Decoder:
    llama = Llama(options)
    return llama.decoder(llama.block(llama.attention, llama.mlp) for _ in llama.layers)


def describe_xverse(options: Options) -> Decoder:
    options.refuse_unless(num_experts=None)
    return describe(options.with_defaults(max_position_embeddings=8192))


class Llama:
    """Llama's parts, as a config sizes them. Another family changes some, and joins them."""

    def __init__(
        self, options: Options, allows_partial_rope: bool = False, norm_weight_offset: float = 0
    ) -> None:
        # It comes from a trainer, whose exporter may or may not have reordered the weights for it.
        options.refuse_unless(rope_interleaved=False)
        options.refuse_unless(per_layer_config=None)
        self.options = options = options.with_defaults(
            vocab_size=32_000,
            hidden_size=4096,
            intermediate_size=11_008,
            num_hidden_layers=32,
            num_attention_heads=32,
            max_position_embeddings=2048,
        )
        self.layers = range(options.count("num_hidden_layers", most=MAX_LAYERS))
        self.hidden_size = hidden_size = options.count("hidden_size")
        num_heads = options.count("num_attention_heads", most=MAX_HEADS)
        num_kv_heads = options.count("num_key_value_heads", num_heads)
        head_size = options.count("head_dim", hidden_size // num_heads, most=MAX_HEAD_SIZE)
        options.require(
            num_heads % num_kv_heads == 0, "num_key_value_heads must divide num_attention_heads"
        )
        self.attention = Attention(
            hidden_size=hidden_size,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=head_size,
            scale=head_size**-0.5,
            rope=read_rope(rope_options(options), head_size, allows_partial_rope),
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.o_proj",
            has_qkv_bias=options.flag("attention_bias", False),
            has_output_bias=options.flag("attention_bias", False),
        )
        self.mlp = Mlp(
            hidden_size=hidden_size,
            size=options.count("intermediate_size"),
            up=("mlp.gate_proj", "mlp.up_proj"),
            down="mlp.down_proj",
            activation=options.choice("hidden_act", ACTIVATIONS, "silu"),
            is_gated=True,
            has_bias=options.flag("mlp_bias", False),
        )
        self._norm_weight_offset = norm_weight_offset

    def norm(self, module: str, width: int | None = None) -> Norm:
        epsilon = self.options.number("rms_norm_eps", 1e-6)
        return Norm(module, width or self.hidden_size, "rms", epsilon, self._norm_weight_offset)

    def block(self, attention: Branch, mlp: Branch, residual_scale: float = 1) -> Block:
        return (
            Residual(attention, self.norm("input_layernorm"), scale=residual_scale),
            Residual(mlp, self.norm("post_attention_layernorm"), scale=residual_scale),
        )

    def decoder(self, blocks: Iterable[Block], **changes: Any) -> Decoder:
        decoder = Decoder(
            vocab_size=self.options.count("vocab_size"),
            max_positions=rope_context(rope_options(self.options)),
            optional_prefix="model.",
            ignored=("*rotary_emb.inv_freq",),
            embeddings="embed_tokens",
            embedding_size=self.hidden_size,
            blocks=tuple(blocks),
            block_prefix="layers.{}.",
            final_norm=self.norm("norm"),
            is_head_tied=self.options.flag("tie_word_embeddings", False),
        )
        return replace(decoder, **changes)

    # What several other families add.

    def with_head_norms(self, attention: Attention) -> Attention:
        queries, keys = (self.norm(f"self_attn.{n}_norm", attention.head_size) for n in "qk")
        return replace(attention, query_norm=queries, key_norm=keys)

    def expert(self, size: int) -> Mlp:
        return replace(self.mlp, size=size, up=("gate_proj", "up_proj"), down="down_proj")

    def windows(
        self, pattern: Callable[[int], bool], is_required: bool = False
    ) -> list[int | None]:
        """By layer. The layers that `layer_types` marks have one, or else those of the pattern."""
        options, is_sliding = self.options, list(map(pattern, self.layers))
        if "layer_types" in options:
            is_sliding = options.choices("layer_types", _IS_SLIDING, len(self.layers))
        has_window = is_required or "sliding_window" in options
        return [options.count("sliding_window") if has_window and s else None for s in is_sliding]
