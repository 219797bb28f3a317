"""OPT."""

from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.base import Branch, Linear, Residual
from tokenmill.models.layers.decoder import Decoder, PositionEmbeddings
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.ops import ACTIVATIONS
from tokenmill.models.options import MAX_LAYERS, Options
from tokenmill.models.weights import Norm


def describe(options: Options) -> Decoder:
    options.refuse_unless(layer_norm_elementwise_affine=True)
    hidden_size = options.count("hidden_size", 768)
    num_heads = options.count("num_attention_heads", 12)
    options.require(hidden_size % num_heads == 0, "num_attention_heads must divide hidden_size")
    has_bias = options.flag("enable_bias", True)
    attention = Attention(
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=hidden_size // num_heads,
        scale=(hidden_size // num_heads) ** -0.5,
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.out_proj",
        has_qkv_bias=has_bias,
        has_output_bias=has_bias,
    )
    mlp = Mlp(
        hidden_size=hidden_size,
        size=options.count("ffn_dim", 3072),
        up=("fc1",),
        down="fc2",
        activation=options.choice("activation_function", ACTIVATIONS, "relu"),
        has_bias=has_bias,
    )
    norms_come_first = options.flag("do_layer_norm_before", True)

    def residual(branch: Branch, norm_module: str) -> Residual:
        norm = Norm(norm_module, hidden_size, "layer", 1e-5)
        return Residual(branch, norm) if norms_come_first else Residual(branch, sum_norm=norm)

    block = residual(attention, "self_attn_layer_norm"), residual(mlp, "final_layer_norm")
    has_final_norm = norms_come_first and not options.flag("_remove_final_layer_norm", False)
    max_positions = options.count("max_position_embeddings", 2048)
    positions = PositionEmbeddings("embed_positions", max_positions, hidden_size, offset=2)
    width = options.count("word_embed_proj_dim", hidden_size)
    project_in = (Linear("project_in", width, hidden_size),) if width != hidden_size else ()
    return Decoder(
        vocab_size=options.count("vocab_size", 50_272),
        max_positions=max_positions,
        optional_prefix="model.decoder.",
        ignored=("version", "final_layer_norm.*"),
        embeddings="embed_tokens",
        embedding_size=width,
        input_layers=(*project_in, positions),
        blocks=(block,) * options.count("num_hidden_layers", 12, most=MAX_LAYERS),
        block_prefix="layers.{}.",
        final_norm=Norm("final_layer_norm", hidden_size, "layer", 1e-5) if has_final_norm else None,
        output_layers=(Linear("project_out", hidden_size, width),) if project_in else (),
        is_head_tied=options.flag("tie_word_embeddings", True),
    )
