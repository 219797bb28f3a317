"""The operations that layers are made of. Each op stands for the value that it computes.

A value is [rows, width], with one row for each token of a step. No op may let a row's result depend
on how many rows there are, or on their order. backends/reference/ops.py computes each in numpy.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, dataclass_transform

from tokenmill.models.cache import CacheSpec, KvCache
from tokenmill.models.rope import Rope
from tokenmill.models.weights import Matrix, Norm, Scalar, Vector

# clamped_swiglu is gpt-oss's, for gates g and values u: with g at most 7 and u within ±7, it gives
# quick_gelu(g) * (u + 1).
Activation = Literal[
    "none", "silu", "gelu_tanh", "relu", "gelu", "tanh", "relu2", "sigmoid", "quick_gelu",
    "clamped_swiglu",
]  # fmt: skip

# By their names in config.json.
ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
}


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's: queries are multiplied by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """A score is scaled, then capped, then sloped."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # a query sees this many keys, ending with its own
    soft_cap: float | None = None  # a score becomes cap * tanh(score / cap)
    alibi_slopes: tuple[float, ...] = ()  # per head: taken off a score for each token back
    # The nth token's queries are multiplied by log(n) / log(start), where that is above 1.
    log_scaling_start: int | None = None
    sees_ahead: bool = False  # an image's token also sees the later ones of its image
    query_scaling: QueryScaling | None = None
    latent_size: int | None = None  # if set, a value is that many first dimensions of its key

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(self.num_kv_heads, self.head_size, self.window, bool(self.latent_size))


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


@dataclass(frozen=True)
class Experts:
    routing: RouterConfig
    selection_bias: Vector | None  # added to the scores, only for choosing
    inputs: tuple[Matrix, ...]  # each expert's first matrix
    outputs: tuple[Matrix, ...]
    activation: Activation
    scales: Vector | None = None  # a chosen expert's weight is multiplied by its own, last of all


@dataclass_transform(eq_default=False)
class Op:
    """A backend computes `MixExperts` in its method `mix_experts`, which takes the op's fields."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.name = re.sub("(?<=.)([A-Z])", r"_\1", cls.__name__).lower()
        dataclass(eq=False, repr=False)(cls)

    @property
    def arguments(self) -> list[Any]:
        return list(vars(self).values())

    @property
    def inputs(self) -> list["Op"]:
        return [value for value in self.arguments if isinstance(value, Op)]

    def with_inputs(self, change: Callable[["Op"], "Op"]) -> "Op":
        return type(self)(*(change(a) if isinstance(a, Op) else a for a in self.arguments))


class Input(Op):
    """One whole number for each row, which the step supplies."""

    key: Literal["token_ids", "positions", "token_types"]


class Embed(Op):
    """table[ids + offset] + residual."""

    ids: Input
    table: Matrix
    offset: int = 0
    residual: Op | None = None


class InsertFeatures(Op):
    """An image's rows become their features' columns from `start`, or have them added."""

    rows: Op
    start: int
    is_added: bool


class Scale(Op):
    """rows * factor + residual."""

    rows: Op
    factor: float | Scalar
    residual: Op | None = None


class Multiply(Op):
    """rows * activation(factors) + residual. `factors` is as wide as `rows`, or has one column."""

    rows: Op
    factors: Op
    activation: Activation = "none"
    residual: Op | None = None


class Normalize(Op):
    """Normalizes each `norm.width` columns: a whole row, or each of its heads."""

    rows: Op
    norm: Norm


class Matmul(Op):
    """activation(rows @ matrix.T + bias) + residual. A gated matrix activates its gates."""

    rows: Op
    matrix: Matrix
    activation: Activation = "none"
    residual: Op | None = None


class MatmulHeads(Op):
    """Multiplies each head by its own matrix. Its last `num_passed` columns follow the product."""

    rows: Op
    matrices: tuple[Matrix, ...]
    num_passed: int = 0


class Slice(Op):
    """rows[:, start:stop]."""

    rows: Op
    start: int
    stop: int


class Select(Op):
    """Runs of a product's columns, side by side. Each of several GPUs takes those that it has."""

    rows: Op
    matrix: Matrix  # whose product `rows` is
    columns: tuple[range, ...]


class Concat(Op):
    """Each row of `left`, followed by its row of `right`."""

    left: Op
    right: Op


class Rotate(Op):
    """Turns each head by its row's position."""

    rows: Op
    rope: Rope
    head_size: int


class RopeAngles(Op):
    """The cosines, then the sines, of each row's position times the frequencies."""

    rope: Rope


class CacheWrite(Op):
    """Stores each row's keys and values at its position. Its value is the updated cache."""

    keys: Op
    values: Op | None  # None if they are part of the keys
    cache: KvCache


class Attend(Op):
    """Each query attends to the cached keys of its sequence, up to its own position.

    Several layers may attend to one write.
    """

    queries: Op
    cache: CacheWrite
    config: AttentionConfig
    sinks: Vector | None = None  # for each head, a score that joins the softmax and has no value


class MixExperts(Op):
    """Adds to `residual` each row's chosen experts, weighted, in the order of their choice."""

    rows: Op
    logits: Op  # the router's
    experts: Experts
    residual: Op | None = None


class Logits(Op):
    """soft_cap * tanh(rows @ head.T / soft_cap), for the rows that the step samples or scores."""

    rows: Op
    head: Matrix
    soft_cap: float | None = None
