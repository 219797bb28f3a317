"""OPT."""

from tokenmill.models.options import MAX_LAYERS, Options
from tokenmill.models.spec import ACTIVATIONS, Attention, DecoderSpec, MlpNames, WeightNames


def describe(options: Options) -> DecoderSpec:
    options.refuse_unless(layer_norm_elementwise_affine=True)
    hidden_size = options.count("hidden_size", 768)
    num_heads = options.count("num_attention_heads", 12)
    options.require(hidden_size % num_heads == 0, "num_attention_heads must divide hidden_size")
    head_size = hidden_size // num_heads
    embedding_size = options.count("word_embed_proj_dim", hidden_size)
    is_projected = embedding_size != hidden_size
    norms_come_first = options.flag("do_layer_norm_before", True)
    has_final_norm = norms_come_first and not options.flag("_remove_final_layer_norm", False)
    has_bias = options.flag("enable_bias", True)
    names = WeightNames(
        optional_prefix="model.",
        roots=("decoder.",),
        embeddings="embed_tokens",
        embeddings_input="project_in" if is_projected else None,
        position_embeddings="embed_positions",
        final_norm="final_layer_norm" if has_final_norm else None,
        embeddings_output="project_out" if is_projected else None,
        ignored=("decoder.version", "decoder.final_layer_norm.*"),
        layer="layers.{}.",
        attention_norm="self_attn_layer_norm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_output="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp=MlpNames(("fc1",), "fc2"),
    )
    attention = Attention(
        num_heads=num_heads, num_kv_heads=num_heads, head_size=head_size, scale=head_size**-0.5
    )
    return DecoderSpec(
        names=names,
        vocab_size=options.count("vocab_size", 50_272),
        max_positions=options.count("max_position_embeddings", 2048),
        hidden_size=hidden_size,
        attention=(attention,) * options.count("num_hidden_layers", 12, most=MAX_LAYERS),
        has_qkv_bias=has_bias,
        has_attention_output_bias=has_bias,
        mlp_size=options.count("ffn_dim", 3072),
        activation=options.choice("activation_function", ACTIVATIONS, "relu"),
        is_mlp_gated=False,
        has_mlp_bias=has_bias,
        norm="layer",
        norm_epsilon=1e-5,
        norms_follow_residual=not norms_come_first,
        embedding_size=embedding_size if is_projected else None,
        position_offset=2,
        is_head_tied=options.flag("tie_word_embeddings", True),
    )
