"""Nemotron-H and Nemotron 3. Each layer is one mixer: Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from tokenmill.models.families.glm import ignore_drafting_layers
from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.base import Branch, Linear, Residual
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.moe import LatentMoe, Moe, read_grouped_routing
from tokenmill.models.layers.recurrent import Mamba2, read_scan, require_attention
from tokenmill.models.ops import ACTIVATIONS
from tokenmill.models.options import Options

# As `hybrid_override_pattern` spells them.
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_LETTERS |= {"mlp": "-", "moe": "E"}
_SCAN_DEFAULTS = {
    "mamba_num_heads": 128,
    "n_groups": 8,
    "ssm_state_size": 128,
    "mamba_head_dim": 64,
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-5,
}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def describe(options: Options) -> Decoder:
    options.refuse_unless(mamba_hidden_act="silu", attention_bias=False, sliding_window=None)
    pattern = _read_pattern(options)
    options = options.with_defaults(
        vocab_size=131_072,
        intermediate_size=21_504,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=4096,
        **_SCAN_DEFAULTS,
    ).with_values(
        num_hidden_layers=len(pattern),
        **{new: options.values[old] for old, new in _OLDER_KEYS.items() if old in options},
    )
    llama = Llama(options.with_values(rms_norm_eps=options.number("layer_norm_epsilon")))
    mlp = replace(
        llama.mlp,
        up=("mixer.up_proj",),
        down="mixer.down_proj",
        activation=options.choice("mlp_hidden_act", ACTIVATIONS, "relu2"),
        is_gated=False,
    )
    qkv = "mixer.q_proj", "mixer.k_proj", "mixer.v_proj"
    mixers: dict[str, Branch] = {
        "M": Mamba2(
            module="mixer",
            hidden_size=llama.hidden_size,
            config=read_scan(options, "mamba", list(_SCAN_DEFAULTS)),
            has_bias=options.flag("use_bias", False),
            has_conv_bias=options.flag("use_conv_bias", True),
        ),
        "*": replace(llama.attention, qkv=qkv, output="mixer.o_proj", rope=None),
        "-": mlp,
    }
    if "E" in pattern:
        mixers["E"] = _read_moe(options, mlp)
    require_attention(mixers[letter] for letter in pattern)
    decoder = llama.decoder(
        ((Residual(mixers[letter], llama.norm("norm")),) for letter in pattern),
        optional_prefix="backbone.model.",
        ignored=("mtp.*",),
        embeddings="embeddings",
        final_norm=llama.norm("norm_f"),
    )
    return ignore_drafting_layers(decoder, options.with_defaults(num_nextn_predict_layers=0))


def _read_pattern(options: Options) -> str:
    for key in ("layers_block_type", "layer_types"):
        if key in options:
            return "".join(options.choices(key, _LETTERS))
    pattern = options.values.get("hybrid_override_pattern", "ME*-")
    options.require(
        isinstance(pattern, str) and set(pattern) <= set(_LETTERS.values()),
        "hybrid_override_pattern must be made of M, *, - and E",
    )
    return str(pattern)


def _read_moe(options: Options, mlp: Mlp) -> Branch:
    options = options.with_defaults(num_experts_per_tok=2, norm_topk_prob=True)
    latent_size = options.optional("moe_latent_size", options.count)
    moe = Moe(
        routing=read_grouped_routing(options, 8),
        expert=replace(
            mlp,
            hidden_size=latent_size or mlp.hidden_size,
            size=options.count("moe_intermediate_size", 7688),
            up=("up_proj",),
            down="down_proj",
            has_bias=False,
        ),
        module="mixer",
        selection_bias="gate.e_score_correction_bias",
        shared=replace(
            mlp,
            size=options.count("moe_shared_expert_intermediate_size", 7688),
            up=("mixer.shared_experts.up_proj",),
            down="mixer.shared_experts.down_proj",
        ),
    )
    if not latent_size:
        return moe
    options.refuse_unless(mlp_bias=False)
    down = Linear("mixer.fc1_latent_proj", mlp.hidden_size, latent_size)
    return LatentMoe(moe, down, Linear("mixer.fc2_latent_proj", latent_size, mlp.hidden_size))
