"""GLM-4 in transformers' layout; GLM-4-0414, with more norms; and GLM-4.5, with experts."""

from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.base import Residual
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.moe import Moe, read_grouped_routing
from tokenmill.models.layers.mtp import MtpLayer
from tokenmill.models.options import MAX_LAYERS, Options


def describe_glm(options: Options) -> Decoder:
    llama = read_glm(options)
    return llama.decoder(llama.block(llama.attention, llama.mlp) for _ in llama.layers)


def describe_glm4(options: Options) -> Decoder:
    llama = read_glm(options)
    norm = llama.norm
    block = (
        Residual(llama.attention, norm("input_layernorm"), norm("post_self_attn_layernorm")),
        Residual(llama.mlp, norm("post_attention_layernorm"), norm("post_mlp_layernorm")),
    )
    return llama.decoder(block for _ in llama.layers)


def describe_glm4_moe(options: Options) -> Decoder:
    options = options.with_defaults(
        intermediate_size=10_944,
        num_hidden_layers=46,
        num_attention_heads=96,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        norm_topk_prob=True,
    )
    llama = _read(options)
    attention = llama.attention
    if options.flag("use_qk_norm", False):
        attention = llama.with_head_norms(attention)
    moe, num_dense = read_shared_moe(llama, 128), options.count("first_k_dense_replace", 1, least=0)
    blocks = (llama.block(attention, llama.mlp if i < num_dense else moe) for i in llama.layers)
    return with_mtp_layers(llama.decoder(blocks), llama)


def read_shared_moe(llama: Llama, default_num_experts: int) -> Moe:
    """Grouped sigmoid routing, beside experts that every token passes."""
    expert_size = llama.options.count("moe_intermediate_size", 1408)
    return Moe(
        routing=read_grouped_routing(llama.options, default_num_experts),
        selection_bias="gate.e_score_correction_bias",
        expert=llama.expert(expert_size),
        shared=replace(
            llama.mlp,
            size=llama.options.count("n_shared_experts", 1) * expert_size,
            up=("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
            down="mlp.shared_experts.down_proj",
        ),
    )


def ignore_drafting_layers(decoder: Decoder, options: Options) -> Decoder:
    """Past the last layer come those that draft further tokens."""
    num_drafting = options.count("num_nextn_predict_layers", 1, least=0, most=MAX_LAYERS)
    drafting = (f"layers.{len(decoder.blocks) + i}.*" for i in range(num_drafting))
    return replace(decoder, ignored=(*decoder.ignored, *drafting))


def with_mtp_layers(decoder: Decoder, llama: Llama) -> Decoder:
    """They are like the last layer. Only the first is ever used."""
    mtp = MtpLayer(
        prefix=f"layers.{len(decoder.blocks)}.",
        embedding_norm=llama.norm("enorm"),
        hidden_norm=llama.norm("hnorm"),
        projection="eh_proj",
        block=decoder.blocks[-1],
        final_norm=llama.norm("shared_head.norm"),
    )
    has_one = llama.options.count("num_nextn_predict_layers", 1, least=0)
    return ignore_drafting_layers(replace(decoder, mtp=mtp if has_one else None), llama.options)


def read_glm(options: Options) -> Llama:
    options = options.with_defaults(
        intermediate_size=13_696,
        num_hidden_layers=40,
        num_key_value_heads=2,
        head_dim=128,
        rms_norm_eps=1.5625e-7,
        attention_bias=True,
    )
    llama = _read(options)
    rope = llama.attention.rope
    llama.attention = replace(llama.attention, rope=rope and replace(rope, has_adjacent_pairs=True))
    llama.mlp = replace(llama.mlp, up=("mlp.gate_up_proj",))
    return llama


def _read(options: Options) -> Llama:
    options = options.with_defaults(
        vocab_size=151_552, max_position_embeddings=131_072, partial_rotary_factor=0.5
    )
    llama = Llama(options, allows_partial_rope=True)
    llama.attention = replace(llama.attention, has_output_bias=False)
    return llama
