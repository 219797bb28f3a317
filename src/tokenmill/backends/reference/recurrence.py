"""The recurrent ops, token by token. Each also gives its state after every row that is wanted."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tokenmill.checkpoints.tensors import Tensor, Tensors
from tokenmill.models.recurrence import ConvConfig, ConvWeights, ScanConfig, ScanWeights


@dataclass(frozen=True)
class LayerState:
    """Views of one layer's values in whole states."""

    before: Tensor
    after: Mapping[int, Tensor]  # by row

    def skip(self, num_values: int) -> "LayerState":
        after = {row: values[num_values:] for row, values in self.after.items()}
        return LayerState(self.before[num_values:], after)

    def read(self, *shape: int) -> Tensor:
        return self.before[: np.prod(shape)].reshape(shape).copy()

    def write(self, row: int, values: Tensor) -> None:
        if row in self.after:
            self.after[row][: values.size] = values.ravel()


def convolve(
    rows: Tensor, config: ConvConfig, weights: ConvWeights, tensors: Tensors, state: LayerState
) -> Tensor:
    taps = weights.taps.read(tensors)[:, 0].T
    inputs = np.concatenate([state.read(config.num_taps - 1, config.num_channels), rows])
    for row in state.after:
        state.write(row, inputs[row + 1 : row + config.num_taps])
    total = sum(tap * inputs[first : first + len(rows)] for first, tap in enumerate(taps))
    return np.asarray(total + (weights.bias.read(tensors) if weights.bias else 0))


def scan(
    projected: Tensor,
    steps: Tensor,
    config: ScanConfig,
    weights: ScanWeights,
    tensors: Tensors,
    state: LayerState,
) -> Tensor:
    width, is_delta = config.value_width, config.rule == "delta"
    gates, channels, _ = np.split(projected, [width, width + config.conv.num_channels], axis=1)
    channels = _silu(convolve(channels, config.conv, weights.conv, tensors, state))
    state = state.skip(config.conv.state_values)

    def heads(start: int, count: int, size: int) -> Tensor:
        return channels[:, start : start + count * size].reshape(-1, count, size)

    *key_starts, value_start = config.channel_starts
    queries, keys = (
        heads(start, config.num_key_heads, config.key_size)[:, config.key_heads]
        for start in key_starts
    )
    values = heads(value_start, config.num_heads, config.value_size)
    steps, strengths = np.split(steps, [config.num_heads], axis=1)
    steps = np.logaddexp(0, steps + weights.step_bias.read(tensors)).clip(*config.step_limits)
    decays = np.exp(-np.exp(weights.log_rates.read(tensors)) * steps)
    if is_delta:
        queries, keys = (x / np.sqrt((x * x).sum(-1)[..., None] + 1e-6) for x in (queries, keys))
        queries, steps = queries * config.key_size**-0.5, _sigmoid(strengths)

    matrices = state.read(config.num_heads, config.key_size, config.value_size)
    results = values * (weights.skip.read(tensors)[:, None] if weights.skip else 0)
    for row, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        matrices *= decays[row, :, None, None]
        update = value[:, None] - key[:, None] @ matrices if is_delta else value[:, None]
        matrices += key[:, :, None] * steps[row, :, None, None] * update
        results[row] += (query[:, None] @ matrices)[:, 0]
        state.write(row, matrices)

    x = results.reshape(gates.shape) * (1 if is_delta else _silu(gates))
    x = x.reshape(-1, config.norm_width)
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + config.epsilon)
    x = x.reshape(gates.shape) * np.resize(weights.norm.read(tensors), width)
    return np.asarray(x * (_silu(gates) if is_delta else 1))


def _sigmoid(x: Tensor) -> Tensor:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def _silu(x: Tensor) -> Tensor:
    return np.asarray(x * _sigmoid(x))
