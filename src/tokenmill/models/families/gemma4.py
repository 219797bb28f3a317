"""Gemma 4: dense, with per-layer embeddings and shared caches (E2B, E4B), or with experts."""

from dataclasses import dataclass, replace
from typing import Literal

from tokenmill.models.families.llama import Llama
from tokenmill.models.families.wrapped import wrapped
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.base import Branch, Layer, LearnedScale, Residual, Scope
from tokenmill.models.layers.decoder import Block, Decoder
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.moe import Moe, read_routing
from tokenmill.models.layers.per_layer_inputs import PerLayerGate, PerLayerInputs
from tokenmill.models.ops import ACTIVATIONS, Op, Scale
from tokenmill.models.options import Options
from tokenmill.models.weights import Norm

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
}
_TOWERS = ("vision_*", "audio_tower.*", "embed_vision.*", "embed_audio.*")


def describe_text(options: Options) -> Decoder:
    options.choice("use_bidirectional_attention", {"vision": None}, "vision")  # text is causal
    options = options.with_defaults(
        vocab_size=262_144,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=30,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131_072,
        sliding_window=512,
        hidden_size_per_layer_input=256,
        tie_word_embeddings=True,
    )
    llama = _read(options, "sliding_attention")
    windows = llama.windows(lambda layer: (layer + 1) % 6 > 0, is_required=True)
    windows[-1] = None  # as in transformers, whatever `layer_types` says
    attentions = [_attention(options, layer, window) for layer, window in enumerate(windows)]
    num_own = len(windows) - options.count("num_kv_shared_layers", 0, least=0, most=len(windows))
    caches = {attention.window: attention.cache_spec for attention in attentions[:num_own]}
    options.require(
        all(caches.get(own.window) == own.cache_spec for own in attentions[num_own:]),
        "num_kv_shared_layers must leave a layer of each type, with the heads of those that share",
    )
    for layer in llama.layers[num_own:]:
        attentions[layer] = replace(attentions[layer], projects="q", key_norm=None, value_norm=None)
    per_layer = _per_layer_inputs(llama)
    decoder = llama.decoder(
        (_block(llama, attention, layer, per_layer) for layer, attention in enumerate(attentions)),
        embedding_scale=llama.hidden_size**0.5,
        input_layers=(per_layer,) if per_layer else (),
        logit_soft_cap=options.optional("final_logit_softcapping", options.number),
    )
    unused = (f"layers.{layer}.self_attn.[kv]_*" for layer in llama.layers[num_own:])
    return replace(decoder, ignored=(*decoder.ignored, *unused))


def describe_unified_text(options: Options) -> Decoder:
    options = options.with_defaults(max_position_embeddings=262_144, sliding_window=1024)
    return describe_text(options.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


describe = wrapped(describe_text, _TOWERS, is_tied=True)
describe_unified = wrapped(describe_unified_text, _TOWERS, is_tied=True)


@dataclass(frozen=True, kw_only=True)
class _MlpAndExperts:
    """The two run side by side, each between norms of its own, and their results are added."""

    mlp: Mlp
    mlp_norms: tuple[Norm, Norm]
    moe: Moe
    moe_norms: tuple[Norm, Norm]
    router_norm: Norm

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        logits = self.moe.route(scope.normalize(x, self.router_norm), scope)
        logits = Scale(logits, self.mlp.hidden_size**-0.5)
        dense = self.mlp.forward(scope.normalize(x, self.mlp_norms[0]), scope)
        mixed = self.moe.mix(scope.normalize(x, self.moe_norms[0]), logits, scope)
        dense = scope.normalize(dense, self.mlp_norms[1])
        total = Scale(scope.normalize(mixed, self.moe_norms[1]), 1, residual=dense)
        return Scale(total, 1, residual) if residual else total


def _read(options: Options, layer_type: str) -> Llama:
    ropes = options.values.get("rope_parameters") or _ROPES
    rope = options.with_values(rope_parameters=ropes).section("rope_parameters").section(layer_type)
    options.require("rope_theta" in rope, f"rope_parameters must give {layer_type} a rope_theta")
    options.refuse_unless(rope_scaling=None)
    llama = Llama(
        options.with_values(rope_parameters=rope.values, per_layer_config=None, hidden_act=None)
    )
    activation = options.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    llama.mlp = replace(llama.mlp, activation=activation)
    return llama


def _attention(options: Options, layer: int, window: int | None) -> Attention:
    projects: Literal["qkv", "qk"] = "qkv"
    if options.flag("attention_k_eq_v", False) and not window:
        projects = "qk"
    heads = {}
    if "per_layer_config" in options:  # as transformers saves it
        layers = options.section("per_layer_config")
        key = next((key for key in layers.values if str(key).lstrip("0") == str(layer or "")), "")
        heads = dict(layers.section(key).values)
        others = heads.keys() - {"head_dim", "num_key_value_heads"}
        layers.section(key).refuse_unless(**dict.fromkeys(others))
    elif not window:
        heads["head_dim"] = options.count("global_head_dim", 512)
        if projects == "qk" and "num_global_key_value_heads" in options:
            heads["num_key_value_heads"] = options.count("num_global_key_value_heads")
    llama = _read(options.with_values(**heads), "sliding_attention" if window else "full_attention")
    return replace(
        llama.with_head_norms(llama.attention),
        value_norm=replace(llama.norm("v_norm", llama.attention.head_size), weight_name=None),
        projects=projects,
        scale=1,
        window=window,
    )


def _per_layer_inputs(llama: Llama) -> PerLayerInputs | None:
    if not (size := llama.options.count("hidden_size_per_layer_input", 0, least=0)):
        return None
    least = llama.options.count("vocab_size")
    return PerLayerInputs(
        hidden_size=llama.hidden_size,
        vocab_size=llama.options.count("vocab_size_per_layer_input", 262_144, least=least),
        num_layers=len(llama.layers),
        norm=llama.norm("per_layer_projection_norm", size),
    )


def _block(
    llama: Llama, attention: Attention, layer: int, per_layer: PerLayerInputs | None
) -> Block:
    options, norm, mlp = llama.options, llama.norm, llama.mlp
    if attention.projects == "q" and options.flag("use_double_wide_mlp", False):
        mlp = replace(mlp, size=2 * mlp.size)
    branch: Branch = mlp
    input_norm: Norm | None = norm("pre_feedforward_layernorm")
    if options.flag("enable_moe_block", False):
        branch, input_norm = _with_experts(llama, mlp), None
    layers: list[Layer] = [
        Residual(attention, norm("input_layernorm"), norm("post_attention_layernorm")),
        Residual(branch, input_norm, norm("post_feedforward_layernorm")),
    ]
    if per_layer:
        size, activation = per_layer.norm.width, mlp.activation
        gate = PerLayerGate(
            hidden_size=mlp.hidden_size, size=size, layer=layer, activation=activation
        )
        layers.append(Residual(gate, output_norm=norm("post_per_layer_input_norm")))
    return (*layers, LearnedScale("layer_scalar"))


def _with_experts(llama: Llama, mlp: Mlp) -> _MlpAndExperts:
    options, norm = llama.options, llama.norm
    num_chosen = options.count("top_k_experts", most=options.count("num_experts"))
    routing = options.with_values(num_experts_per_tok=num_chosen, norm_topk_prob=True)
    moe = Moe(
        module="",
        router="router.proj",
        routing=read_routing(routing, "num_experts", num_chosen),
        expert_scales="router.per_expert_scale",
        expert=llama.expert(options.count("moe_intermediate_size")),
    )
    return _MlpAndExperts(
        mlp=mlp,
        mlp_norms=(norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm_1")),
        moe=moe,
        moe_norms=(norm("pre_feedforward_layernorm_2"), norm("post_feedforward_layernorm_2")),
        router_norm=replace(norm("router"), weight_name="scale"),
    )
