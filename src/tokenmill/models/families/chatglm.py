"""ChatGLM2 and 3, GLM-4 and CodeGeeX in their original layout: `glm` under other names."""

from dataclasses import replace

from tokenmill.models.families import glm
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.options import MAX_HEAD_SIZE, MAX_LAYERS, Options

# Its `rope_ratio` divides the positions, where every later model's multiplies the base. Only its
# name, or else this ratio and vocabulary, tell it from them.
_CHATGLM2_32K = (16, 65_024)


def describe(options: Options) -> Decoder:
    # Without multi-query attention, the default, each head's three parts would lie together.
    options.with_defaults(multi_query_attention=False).refuse_unless(
        position_encoding_2d=None,  # the first ChatGLM
        multi_query_attention=True,
        rmsnorm=True,
        post_layer_norm=True,
        apply_residual_connection_post_layernorm=False,
        pre_seq_len=None,
        vision_config=None,
    )
    vocab_size, ratio = options.count("padded_vocab_size", 65_024), options.number("rope_ratio", 1)
    rope = {"rope_type": "default", "rope_theta": 10_000 * ratio}
    name = str(options.values.get("_name_or_path")).lower()
    if "chatglm2" in name or ("chatglm3" not in name and (ratio, vocab_size) == _CHATGLM2_32K):
        rope = {"rope_type": "linear", "factor": ratio}
    has_bias = options.flag("add_bias_linear", False)
    as_glm = {
        "vocab_size": vocab_size,
        "hidden_size": options.count("hidden_size", 4096),
        "intermediate_size": options.count("ffn_hidden_size", 13_696),
        "num_hidden_layers": options.count("num_layers", 28, most=MAX_LAYERS),
        "num_attention_heads": options.count("num_attention_heads", 32),
        "num_key_value_heads": options.count("multi_query_group_num", 1),
        "head_dim": options.count("kv_channels", 128, most=MAX_HEAD_SIZE),
        "max_position_embeddings": options.count("seq_length", 2048),
        "rope_parameters": rope,
        "rms_norm_eps": options.number("layernorm_epsilon", 1e-5),
        "attention_bias": has_bias or options.flag("add_qkv_bias", False),
        "mlp_bias": has_bias,
    }
    llama = glm.read_glm(Options(as_glm))
    attention = replace(
        llama.attention,
        qkv=("self_attention.query_key_value",),
        output="self_attention.dense",
        has_output_bias=has_bias,
    )
    mlp = replace(llama.mlp, up=("mlp.dense_h_to_4h",), down="mlp.dense_4h_to_h")
    return llama.decoder(
        (llama.block(attention, mlp) for _ in llama.layers),
        optional_prefix="transformer.",
        ignored=("rotary_pos_emb.inv_freq",),
        embeddings="embedding.word_embeddings",
        block_prefix="encoder.layers.{}.",
        final_norm=llama.norm("encoder.final_layernorm"),
        head="output_layer",
    )
