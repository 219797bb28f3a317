"""The description of a model: the decoder's options, and where a checkpoint keeps each weight."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

Activation = Literal["none", "silu", "gelu_tanh", "relu"]

ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class MlpNames:
    input: tuple[str, ...]  # if gated: one fused module, or the gate and what it multiplies
    output: str


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Module names, without `.weight` or `.bias`. A module that is None does not exist.

    Where several are listed, their rows are stacked.
    """

    optional_prefix: str  # which some checkpoints put before the names
    roots: tuple[str, ...] = ("",)  # one of them precedes every name but the head's
    embeddings: str
    embeddings_input: str | None = None  # from the embeddings' width to the layers'
    position_embeddings: str | None = None
    final_norm: str | None
    embeddings_output: str | None = None  # and back, for the head
    head: str = "lm_head"
    ignored: tuple[str, ...] = ()  # shell patterns of stored tensors that the decoder does not use

    layer: str  # precedes the names below, with `{}` for the layer's number
    attention_norm: str
    qkv: tuple[str, ...]  # one fused module, or queries, keys and values
    head_norms: tuple[str, str] | None = None  # of each query head and each key head, before rope
    attention_output: str
    attention_output_norm: str | None = None  # before the residual is added
    mlp_norm: str
    mlp: MlpNames
    mlp_output_norm: str | None = None
    is_transposed: bool = False  # layers' matrices are stored as [inputs, outputs]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair; the rest of a head stays
    magnitude: float = 1  # multiplies the cosines and sines
    has_adjacent_pairs: bool = False  # or else dimension i pairs with i + len(frequencies)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """One layer's. A score is scaled, then capped, then sloped."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None
    window: int | None = None  # a query sees this many keys, ending with its own
    soft_cap: float | None = None  # a score becomes cap * tanh(score / cap)
    alibi_slopes: tuple[float, ...] = ()  # per head: taken off a score for each token back
    # The nth token's queries are multiplied by log(n) / log(start), where that is above 1.
    log_scaling_start: int | None = None


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """How a token chooses experts by the router's logits. Ties go to the lower id."""

    num_experts: int
    num_chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    is_normalized: bool  # the chosen experts' scores are brought to a sum of 1
    scale: float = 1  # and then multiplied by this
    # Only experts of the best groups can be chosen. A group's best two speak for it.
    num_groups: int = 1
    num_chosen_groups: int = 1


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """Experts, in place of some layers' MLP. They join the residual with no norm or scale."""

    layers: frozenset[int]
    routing: RouterConfig
    router_name: str
    selection_bias_name: str | None = None  # a tensor added to the scores, only for choosing
    expert_names: MlpNames  # `{}` stands for the expert's number
    expert_size: int
    shared_names: MlpNames | None = None  # an MLP that every token passes as well
    shared_size: int = 0


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    names: WeightNames
    vocab_size: int
    max_positions: int
    hidden_size: int
    attention: tuple[Attention, ...]  # per layer
    has_qkv_bias: bool
    has_attention_output_bias: bool

    mlp_size: int
    activation: Activation
    is_mlp_gated: bool
    has_mlp_bias: bool
    mixture: MoeConfig | None = None

    norm: Literal["rms", "layer"]
    norm_epsilon: float
    norm_weight_offset: float = 0  # added to the stored weights
    norms_follow_residual: bool = False  # instead of preceding attention and the MLP
    residual_scale: float = 1  # of what attention and the MLP add

    embedding_size: int | None = None  # if it is not `hidden_size`
    embedding_scale: float = 1
    position_offset: int = 0  # the row of the position embeddings that the first token takes
    is_head_tied: bool
    is_head_normalized: bool = False  # each of its rows is brought to a length of 1
    logit_scale: float = 1
    logit_soft_cap: float | None = None

    @property
    def num_layers(self) -> int:
        return len(self.attention)

    @property
    def cache_values_per_token(self) -> int:
        return sum(2 * layer.num_kv_heads * layer.head_size for layer in self.attention)

    def with_names(self, **changes: Any) -> "DecoderSpec":
        return replace(self, names=replace(self.names, **changes))

    def with_attention(self, layers: Iterable[int] | None = None, **changes: Any) -> "DecoderSpec":
        """Changes the attention of some layers, or of all."""
        changed = set(range(self.num_layers) if layers is None else layers)
        attention = (
            replace(own, **changes) if layer in changed else own
            for layer, own in enumerate(self.attention)
        )
        return replace(self, attention=tuple(attention))
