"""GLM-4 in transformers' layout; GLM-4-0414, with more norms; and GLM-4.5, with experts."""

from dataclasses import replace

from tokenmill.models.families import llama
from tokenmill.models.options import MAX_LAYERS, Options
from tokenmill.models.routing import read_routing
from tokenmill.models.spec import DecoderSpec, MlpNames, MoeConfig, RouterConfig

_SHARED = "mlp.shared_experts."


def describe_glm(options: Options) -> DecoderSpec:
    options = options.with_defaults(
        intermediate_size=13_696,
        num_hidden_layers=40,
        num_key_value_heads=2,
        head_dim=128,
        rms_norm_eps=1.5625e-7,
        attention_bias=True,
    )
    spec = _describe(options).with_names(mlp=llama.FUSED_MLP)
    rope = spec.attention[0].rope
    return spec.with_attention(rope=rope and replace(rope, has_adjacent_pairs=True))


def describe_glm4(options: Options) -> DecoderSpec:
    return describe_glm(options).with_names(
        attention_output_norm="post_self_attn_layernorm", mlp_output_norm="post_mlp_layernorm"
    )


def describe_glm4_moe(options: Options) -> DecoderSpec:
    options = options.with_defaults(
        intermediate_size=10_944,
        num_hidden_layers=46,
        num_attention_heads=96,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        norm_topk_prob=True,
    )
    spec = _describe(options)
    expert_size = options.count("moe_intermediate_size", 1408)
    num_shared = options.count("n_shared_experts", 1)
    num_dense = options.count("first_k_dense_replace", 1, least=0)
    mixture = MoeConfig(
        layers=frozenset(range(num_dense, spec.num_layers)),
        routing=_read_grouped_routing(options),
        router_name="mlp.gate",
        selection_bias_name="mlp.gate.e_score_correction_bias",
        expert_names=llama.EXPERTS,
        expert_size=expert_size,
        shared_names=MlpNames((_SHARED + "gate_proj", _SHARED + "up_proj"), _SHARED + "down_proj"),
        shared_size=num_shared * expert_size,
    )
    # Past the last layer come those that draft further tokens.
    num_drafting = options.count("num_nextn_predict_layers", 1, least=0, most=MAX_LAYERS)
    drafting = (f"layers.{spec.num_layers + i}.*" for i in range(num_drafting))
    return replace(spec, mixture=mixture).with_names(
        head_norms=llama.HEAD_NORMS if options.flag("use_qk_norm", False) else None,
        ignored=(*spec.names.ignored, *drafting),
    )


def _describe(options: Options) -> DecoderSpec:
    options = options.with_defaults(
        vocab_size=151_552, max_position_embeddings=131_072, partial_rotary_factor=0.5
    )
    spec = llama.describe(options, allows_partial_rope=True)
    return replace(spec, has_attention_output_bias=False)


def _read_grouped_routing(options: Options) -> RouterConfig:
    routing = read_routing(options, "n_routed_experts", 128)
    num_groups = options.count("n_group", 1)
    num_chosen_groups = options.count("topk_group", 1, most=num_groups)
    group_size, remainder = divmod(routing.num_experts, num_groups)
    options.require(
        remainder == 0 and routing.num_chosen <= num_chosen_groups * group_size,
        "n_group must divide n_routed_experts, and topk_group groups hold num_experts_per_tok",
    )
    options.require(num_groups == 1 or group_size > 1, "n_group must leave two experts to a group")
    return replace(
        routing,
        scoring="sigmoid",
        scale=options.number("routed_scaling_factor", 1),
        num_groups=num_groups,
        num_chosen_groups=num_chosen_groups,
    )
