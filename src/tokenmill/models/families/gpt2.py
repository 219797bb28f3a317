"""GPT-2."""

from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.base import Residual
from tokenmill.models.layers.decoder import Block, Decoder, PositionEmbeddings
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.ops import ACTIVATIONS
from tokenmill.models.options import MAX_LAYERS, Options
from tokenmill.models.weights import Norm


def describe(options: Options) -> Decoder:
    hidden_size, num_heads = options.count("n_embd", 768), options.count("n_head", 12)
    options.require(hidden_size % num_heads == 0, "n_head must divide n_embd")
    head_size, max_positions = hidden_size // num_heads, options.count("n_positions", 1024)
    scale = head_size**-0.5 if options.flag("scale_attn_weights", True) else 1.0
    is_scaled_by_depth = options.flag("scale_attn_by_inverse_layer_idx", False)
    mlp = Mlp(
        hidden_size=hidden_size,
        size=options.count("n_inner", 4 * hidden_size),
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        activation=options.choice("activation_function", ACTIVATIONS, "gelu_new"),
        has_bias=True,
        is_transposed=True,
    )

    def norm(module: str) -> Norm:
        return Norm(module, hidden_size, "layer", options.number("layer_norm_epsilon", 1e-5))

    def block(layer: int) -> Block:
        attention = Attention(
            hidden_size=hidden_size,
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_size=head_size,
            scale=scale / (layer + 1) if is_scaled_by_depth else scale,
            qkv=("attn.c_attn",),
            output="attn.c_proj",
            has_qkv_bias=True,
            has_output_bias=True,
            is_transposed=True,
        )
        return Residual(attention, norm("ln_1")), Residual(mlp, norm("ln_2"))

    return Decoder(
        vocab_size=options.count("vocab_size", 50_257),
        max_positions=max_positions,
        optional_prefix="transformer.",
        ignored=("*.attn.bias", "*.attn.masked_bias"),
        embeddings="wte",
        embedding_size=hidden_size,
        input_layers=(PositionEmbeddings("wpe", max_positions, hidden_size),),
        blocks=tuple(map(block, range(options.count("n_layer", 12, most=MAX_LAYERS)))),
        block_prefix="h.{}.",
        final_norm=norm("ln_f"),
        is_head_tied=options.flag("tie_word_embeddings", True),
    )
