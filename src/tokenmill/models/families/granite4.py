"""Granite 4: Granite's multipliers, with Mamba-2 between attention, and optional experts."""

from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.base import Branch
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.moe import Moe, read_routing
from tokenmill.models.layers.recurrent import Mamba2, read_scan, require_attention
from tokenmill.models.options import Options

_ATTENDS = {"attention": True, "full_attention": True, "mamba": False, "linear_attention": False}
_SCAN_KEYS = "mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv"


def describe(options: Options) -> Decoder:
    options.refuse_unless(hidden_act="silu")
    llama = Llama(options)
    has_rope = options.choice("position_embedding_type", {"rope": True, "nope": False}, "nope")
    attention = replace(
        llama.attention,
        scale=options.number("attention_multiplier", 1),
        rope=llama.attention.rope if has_rope else None,
    )
    attends = []
    if "layer_types" in options:
        attends = options.choices("layer_types", _ATTENDS, len(llama.layers))
    mixers: list[Branch] = [attention if own else _read_mamba(llama) for own in attends]
    require_attention(mixers)
    mlp, residual_scale = _read_mlp(llama), options.number("residual_multiplier", 1)
    return llama.decoder(
        (llama.block(mixer, mlp, residual_scale) for mixer in mixers),
        embedding_scale=options.number("embedding_multiplier", 1),
        logit_scale=1 / options.number("logits_scaling", 1),
    )


def _read_mamba(llama: Llama) -> Mamba2:
    options = llama.options.with_defaults(mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256)
    if options.values.get("mamba_d_head") in (None, "auto"):
        width = options.count("mamba_expand", 2) * llama.hidden_size
        options = options.with_values(mamba_d_head=width // options.count("mamba_n_heads"))
    return Mamba2(
        module="mamba",
        hidden_size=llama.hidden_size,
        config=read_scan(options, "mamba", (*_SCAN_KEYS, "rms_norm_eps")),
        has_bias=options.flag("mamba_proj_bias", False),
        has_conv_bias=options.flag("mamba_conv_bias", True),
    )


def _read_mlp(llama: Llama) -> Branch:
    options = llama.options.with_defaults(num_experts_per_tok=2).with_values(norm_topk_prob=True)
    is_split = options.flag("shared_mlp_is_split", False)  # as in a GGUF file
    up = ("gate_proj", "up_proj") if is_split else ("input_linear",)
    shared = replace(
        llama.mlp,
        size=options.count("shared_intermediate_size", 1024),
        up=tuple(f"shared_mlp.{module}" for module in up),
        down="shared_mlp.output_linear",
    )
    if not options.count("num_local_experts", 8, least=0):
        return shared
    return Moe(
        routing=read_routing(options, "num_local_experts", 8),
        expert=llama.expert(llama.mlp.size),
        module="block_sparse_moe",
        router="router.layer",
        shared=shared,
    )
