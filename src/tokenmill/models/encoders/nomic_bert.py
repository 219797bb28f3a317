"""nomic-bert: BERT with rope and a gated MLP. Its own config uses GPT-2's names."""

from dataclasses import replace

from tokenmill.models.encoders.bert import Bert
from tokenmill.models.encoders.heads import with_classifier
from tokenmill.models.layers.encoder import Encoder
from tokenmill.models.ops import RopeAngles
from tokenmill.models.options import Options
from tokenmill.models.rope import read_rope, rope_options

_RENAMED = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "layer_norm_epsilon": "layer_norm_eps",
    "max_trained_positions": "max_position_embeddings",
    "rotary_emb_base": "rope_theta",
}


def describe(options: Options) -> Encoder:
    options.refuse_unless(
        activation_function="swiglu",
        causal=False,
        prenorm=False,
        parallel_block=False,
        use_rms_norm=False,
        moe_every_n_layers=0,
        rotary_emb_fraction=1,
        rotary_emb_interleaved=False,
    )
    renamed = {new: options.values[old] for old, new in _RENAMED.items() if old in options}
    options = options.with_defaults(**renamed).with_defaults(
        vocab_size=30_528, max_position_embeddings=2048, rope_theta=1000, hidden_act="silu"
    )
    bert, has_bias = Bert(options), options.flag("qkv_proj_bias", False)
    bert.attention = replace(
        bert.attention,
        qkv=("attn.Wqkv",),
        output="attn.out_proj",
        has_qkv_bias=has_bias,
        has_output_bias=has_bias,
        angles=RopeAngles(read_rope(rope_options(options), bert.attention.head_size)),
    )
    mlp = replace(
        bert.mlp,
        up=("mlp.fc12", "mlp.fc11"),
        down="mlp.fc2",
        is_gated=True,
        has_bias=options.flag("mlp_fc1_bias", False),
    )
    encoder = bert.encoder(
        bert.block(mlp=mlp, norms=("norm1", "norm2")),
        norm="emb_ln",
        optional_prefix="bert.nomic_bert.",
        block_prefix="encoder.layers.{}.",
    )
    return with_classifier(encoder, options, (bert.dense("pooler.dense", "tanh"),))
