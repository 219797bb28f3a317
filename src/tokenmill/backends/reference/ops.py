"""What each op computes, for consecutive tokens of one sequence. All in float32, with no fusion."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenmill.backends.base import NO_IMAGES, ImageRows, Ints
from tokenmill.backends.reference import recurrence
from tokenmill.checkpoints.tensors import Tensor, Tensors, to_float32
from tokenmill.models.adapters import LowRank
from tokenmill.models.cache import KvCache
from tokenmill.models.ops import Activation, AttentionConfig, Experts, RouterConfig
from tokenmill.models.recurrence import ConvConfig, ConvWeights, ScanConfig, ScanWeights
from tokenmill.models.rope import Rope
from tokenmill.models.weights import Matrix, Norm, Scalar, Vector


def _sigmoid(x: Tensor) -> Tensor:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def _softmax(x: Tensor) -> Tensor:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return cap * np.tanh(x / cap) if cap else x


def _add(x: Tensor, residual: Tensor | None) -> Tensor:
    return x if residual is None else x + residual


_ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf, [x.dtype])(x * 0.5**0.5)),
    "tanh": np.tanh,
}


def _gate(activation: Activation, gates: Tensor, values: Tensor) -> Tensor:
    if activation == "clamped_swiglu":
        return _gate("quick_gelu", np.minimum(gates, 7), np.clip(values, -7, 7) + 1)
    return np.asarray(_ACTIVATIONS[activation](gates) * values)


@dataclass(frozen=True)
class ReferenceOps:
    tensors: Tensors
    positions: Ints  # [row]
    caches: Mapping[KvCache, Tensor]  # [place, key or value, KV head, dimension]
    places: Mapping[KvCache, Ints]  # where each of the sequence's positions is in a cache
    adapter: Sequence[LowRank] = ()
    states: Mapping[ConvWeights | ScanWeights, recurrence.LayerState] = field(default_factory=dict)
    images: ImageRows = NO_IMAGES  # of these rows
    loaded_hidden: Tensor | None = None
    saved_hidden: list[Tensor] = field(default_factory=list)

    def embed(self, ids: Ints, table: Matrix, offset: int, residual: Tensor | None) -> Tensor:
        return _add(self._read(table, is_table=True)[0][ids + offset], residual)

    def scale(self, rows: Tensor, factor: float | Scalar, residual: Tensor | None) -> Tensor:
        by = factor.read(self.tensors) if isinstance(factor, Scalar) else factor
        return _add(rows * by, residual)

    def multiply(
        self, rows: Tensor, factors: Tensor, activation: Activation, residual: Tensor | None
    ) -> Tensor:
        return _add(_gate(activation, factors, rows), residual)

    def normalize(self, rows: Tensor, norm: Norm) -> Tensor:
        weight, bias = norm.read(self.tensors)
        x = rows.reshape(-1, norm.width)
        if norm.kind == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon) * weight
        return _add(x, bias if len(bias) else None).reshape(rows.shape)

    def matmul(
        self,
        rows: Tensor,
        matrix: Matrix,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        weights, bias = self._read(matrix)
        x = _add(rows @ weights.T, bias if matrix.has_bias else None)
        if not matrix.is_gated:
            return _add(_ACTIVATIONS[activation](x), residual)
        gates, values = np.split(x, 2, axis=-1)
        return _add(_gate(activation, gates, values), residual)

    def matmul_heads(self, rows: Tensor, matrices: tuple[Matrix, ...], num_passed: int) -> Tensor:
        parts = []
        for head, matrix in zip(np.split(rows, len(matrices), 1), matrices, strict=True):
            multiplied, passed = np.split(head, [head.shape[1] - num_passed], 1)
            parts += [self.matmul(multiplied, matrix), passed]
        return np.concatenate(parts, 1)

    def insert_features(self, rows: Tensor, start: int, is_added: bool) -> Tensor:
        indexes, rows = self.images.rows["feature"], rows.copy()
        if len(own := np.flatnonzero(indexes >= 0)):
            features = self.images.features[indexes[own], start : start + rows.shape[1]]
            rows[own] = rows[own] + features if is_added else features
        return rows

    def slice(self, rows: Tensor, start: int, stop: int) -> Tensor:
        return rows[:, start:stop]

    def concat(self, left: Tensor, right: Tensor) -> Tensor:
        return np.concatenate([left, right], 1)

    def select(self, rows: Tensor, matrix: Matrix, columns: tuple[range, ...]) -> Tensor:
        return rows[:, np.concatenate(columns)]

    def scan(
        self, projected: Tensor, steps: Tensor, config: ScanConfig, weights: ScanWeights
    ) -> Tensor:
        state = self.states[weights]
        return recurrence.scan(projected, steps, config, weights, self.tensors, state)

    def gated_convolution(
        self, projected: Tensor, config: ConvConfig, weights: ConvWeights
    ) -> Tensor:
        (first, second, third), state = np.split(projected, 3, axis=1), self.states[weights]
        convolved = recurrence.convolve(first * third, config, weights, self.tensors, state)
        return np.asarray(second * convolved)

    def rotate(self, rows: Tensor, rope: Rope, head_size: int) -> Tensor:
        frequencies = np.array(rope.frequencies, np.float32)
        positions = self.positions[:, None]
        if rope.axes and len(self.images.rows):
            positions = positions + self.images.rows["rope_offsets"][:, rope.axes]
        angles = positions.astype(np.float32)[:, None] * frequencies
        cosines, sines = np.cos(angles) * rope.magnitude, np.sin(angles) * rope.magnitude
        pairs = np.arange(len(frequencies))
        i, j = (
            (2 * pairs, 2 * pairs + 1) if rope.has_adjacent_pairs else (pairs, pairs + len(pairs))
        )
        heads = rows.reshape(len(rows), -1, head_size).copy()
        i, j = i + rope.offset, j + rope.offset
        a, b = heads[..., i], heads[..., j]
        heads[..., i], heads[..., j] = a * cosines - b * sines, b * cosines + a * sines
        return heads.reshape(rows.shape)

    def cache_write(self, keys: Tensor, values: Tensor | None, cache: KvCache) -> Tensor:
        """Returns the whole sequence's: [position, key or value, KV head, dimension]."""
        stored, places = self.caches[cache], self.places[cache]
        pairs = np.stack([keys, keys if values is None else values], 1)
        stored[places[self.positions]] = pairs.reshape(-1, *stored.shape[1:])
        return stored[places]

    def attend(
        self, queries: Tensor, cached: Tensor, config: AttentionConfig, sinks: Vector | None
    ) -> Tensor:
        # The cache may hold anything before the first row's window.
        window = config.window or len(cached)
        first = max(self.positions[0] + 1 - window, 0)
        cached = cached[first:].repeat(config.num_heads // config.num_kv_heads, axis=2)
        keys, values = cached.transpose(1, 2, 0, 3)  # each [head, key, dimension]
        heads = queries.reshape(len(queries), config.num_heads, -1).transpose(1, 0, 2)
        distances = self.positions[:, None] - np.arange(first, first + len(cached))  # [row, key]

        scores = heads @ keys.transpose(0, 2, 1) * config.scale  # [head, row, key]
        if start := config.log_scaling_start:
            scores *= np.maximum(np.log(self.positions + 1) / np.log(start), 1)[:, None]
        if scaling := config.query_scaling:
            scores *= 1 + scaling.beta * np.log1p(self.positions // scaling.period)[:, None]
        scores = _soft_cap(scores, config.soft_cap)
        if config.alibi_slopes:
            scores -= np.array(config.alibi_slopes)[:, None, None] * distances
        sees_ahead = config.sees_ahead and len(self.images.rows)
        nearest = -self.images.rows["num_ahead"][:, None] if sees_ahead else 0
        scores = np.where((distances >= nearest) & (distances < window), scores, -np.inf)
        if sinks:
            scores = np.insert(scores, len(cached), sinks.read(self.tensors)[:, None], axis=-1)
        results = _softmax(scores)[..., : len(cached)] @ values[..., : config.value_size]
        return np.asarray(results).transpose(1, 0, 2).reshape(len(queries), -1)

    def mix_experts(
        self, rows: Tensor, logits: Tensor, experts: Experts, residual: Tensor | None
    ) -> Tensor:
        bias = experts.selection_bias.read(self.tensors) if experts.selection_bias else None
        weights = _route(logits, experts.routing, bias)
        if experts.scales:
            weights *= experts.scales.read(self.tensors)
        total = np.zeros_like(rows)
        for expert, (up, down) in enumerate(zip(experts.inputs, experts.outputs, strict=True)):
            own = np.flatnonzero(weights[:, expert])
            results = self.matmul(self.matmul(rows[own], up, experts.activation), down)
            total[own] += weights[own, expert, None] * results
        return _add(total, residual)

    def save_hidden(self, rows: Tensor, is_draft: bool) -> Tensor:
        self.saved_hidden.append(rows)
        return rows

    def load_hidden(self, width: int) -> Tensor | None:
        return self.loaded_hidden

    def logits(self, rows: Tensor, head: Matrix, soft_cap: float | None) -> Tensor:
        return _soft_cap(self.matmul(rows, head), soft_cap)

    def _read(self, matrix: Matrix, is_table: bool = False) -> tuple[Tensor, Tensor]:
        parts, bias = matrix.read(self.tensors)
        weights = np.concatenate([to_float32(part) for part in parts])
        for change in self.adapter:
            if (change.target.matrix, change.target.is_table) == (matrix, is_table):
                difference = change.up @ change.down
                weights[change.target.rows] += difference.T if is_table else difference
        return weights, bias


def _route(logits: Tensor, routing: RouterConfig, selection_bias: Tensor | None) -> Tensor:
    """[row, expert]: the chosen experts' weights, and zeros."""

    def is_among_best(merits: Tensor, count: int) -> Tensor:
        return np.argsort(-merits, kind="stable").argsort() < count

    scores = _softmax(logits) if routing.scoring == "softmax" else _sigmoid(logits)
    groups = _add(scores, selection_bias).reshape(len(scores), routing.num_groups, -1)
    is_open = is_among_best(np.sort(groups)[..., -2:].sum(-1), routing.num_chosen_groups)
    merits = np.where(is_open[..., None], groups, -np.inf).reshape(scores.shape)
    weights = scores * is_among_best(merits, routing.num_chosen)
    if routing.is_normalized:
        weights /= weights.sum(-1, keepdims=True)
    return np.asarray(weights * routing.scale)
