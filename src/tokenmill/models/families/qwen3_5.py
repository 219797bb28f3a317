"""Qwen3.5 and later, dense or with experts, and Qwen3-Next: gated delta nets between attention."""

from collections.abc import Iterable
from dataclasses import replace

from tokenmill.models.families.glm import ignore_drafting_layers
from tokenmill.models.families.llama import Llama
from tokenmill.models.families.wrapped import wrapped
from tokenmill.models.layers.base import Branch
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.moe import Moe, read_routing
from tokenmill.models.layers.mtp import MtpLayer
from tokenmill.models.layers.recurrent import GatedDeltaNet, read_scan, require_attention
from tokenmill.models.options import Options

_ATTENDS = {"full_attention": True, "linear_attention": False}
_SCAN_DEFAULTS = {
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
}


def describe_qwen3_5_text(options: Options) -> Decoder:
    llama = _read(options.with_defaults(intermediate_size=12_288, num_key_value_heads=4))
    return _decoder(llama, (llama.mlp for _ in llama.layers))


def describe_qwen3_5_moe_text(options: Options) -> Decoder:
    options = options.with_defaults(hidden_size=2048, num_hidden_layers=40)
    llama = _read(options.with_values(norm_topk_prob=True))
    moe = _read_moe(llama, default_num_experts=256)
    return _decoder(llama, (moe for _ in llama.layers))


def describe_qwen3_next(options: Options) -> Decoder:
    options = options.with_defaults(
        vocab_size=151_936,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=48,
        num_experts_per_tok=10,
        norm_topk_prob=True,
    )
    llama = _read(options)
    moe = _read_moe(llama, default_num_experts=512)
    period, dense = options.count("decoder_sparse_step", 1), options.integers("mlp_only_layers")
    mlps = (llama.mlp if (i + 1) % period or i in dense else moe for i in llama.layers)
    return _decoder(llama, mlps, is_packed=True)


describe_qwen3_5 = wrapped(describe_qwen3_5_text, ("visual.*",))
describe_qwen3_5_moe = wrapped(describe_qwen3_5_moe_text, ("visual.*",))


def _read(options: Options) -> Llama:
    options.refuse_unless(attn_output_gate=True, hidden_act="silu", use_sliding_window=False)
    options.choice("output_gate_type", dict.fromkeys(("silu", "swish")), "silu")  # the delta net's
    options = options.with_defaults(
        vocab_size=248_320,
        num_attention_heads=16,
        num_key_value_heads=2,
        head_dim=256,
        partial_rotary_factor=0.25,
        max_position_embeddings=32_768,
        **_SCAN_DEFAULTS,
    )
    return Llama(options, allows_partial_rope=True, norm_weight_offset=1)


def _read_moe(llama: Llama, default_num_experts: int) -> Moe:
    options = llama.options
    return Moe(
        routing=read_routing(options, "num_experts", default_num_experts),
        expert=llama.expert(options.count("moe_intermediate_size", 512)),
        shared=replace(
            llama.mlp,
            size=options.count("shared_expert_intermediate_size", 512),
            up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
            down="mlp.shared_expert.down_proj",
        ),
        shared_gate="mlp.shared_expert_gate",
    )


def _decoder(llama: Llama, mlps: Iterable[Branch], is_packed: bool = False) -> Decoder:
    options = llama.options
    scan = read_scan(options, "delta", list(_SCAN_DEFAULTS))
    # A GGUF file has the heads in another order.
    scan = replace(scan, has_tiled_heads=options.flag("linear_value_heads_are_tiled", False))
    delta_net = GatedDeltaNet(
        module="linear_attn", hidden_size=llama.hidden_size, config=scan, is_packed=is_packed
    )
    attention = replace(llama.with_head_norms(llama.attention), is_gated=True)
    period = options.count("full_attention_interval", 4)
    attends = [(i + 1) % period == 0 for i in llama.layers]
    if "layer_types" in options:
        attends = options.choices("layer_types", _ATTENDS, len(llama.layers))
    mixers: list[Branch] = [attention if own else delta_net for own in attends]
    require_attention(mixers)
    mlps = list(mlps)
    mtp = MtpLayer(
        prefix="mtp.",
        embedding_norm=llama.norm("pre_fc_norm_embedding"),
        hidden_norm=llama.norm("pre_fc_norm_hidden"),
        projection="fc",
        block=llama.block(attention, mlps[-1]),
        block_prefix="layers.0.",
        final_norm=llama.norm("norm"),
    )
    decoder = llama.decoder(map(llama.block, mixers, mlps), mtp=mtp, ignored=("mtp.*",))
    return ignore_drafting_layers(decoder, options.with_defaults(num_nextn_predict_layers=0))
