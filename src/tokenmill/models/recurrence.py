"""Ops that carry a state from each token of a sequence to the next.

They go token by token, in float32. So a state does not depend on how its tokens came in steps.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tokenmill.models.ops import Op
from tokenmill.models.weights import Vector

# Backends keep a head's matrix in tiles of this many columns, each of which goes on by itself.
TILE_COLUMNS = 32


class ConvWeights(NamedTuple):
    """Of a causal convolution in which each channel has its own taps."""

    taps: Vector  # [channel, 1, tap]; the last tap takes the newest token
    bias: Vector | None


@dataclass(frozen=True)
class ConvConfig:
    num_channels: int
    num_taps: int

    @property
    def state_values(self) -> int:
        """[tap but the last, channel]: the inputs before the next token's."""
        return _padded((self.num_taps - 1) * self.num_channels)


class ScanWeights(NamedTuple):
    conv: ConvWeights
    log_rates: Vector  # [head]
    step_bias: Vector  # [head]
    skip: Vector | None  # [head]: multiplies the values, which are added to the result
    norm: Vector  # for the columns of one head, or for all


@dataclass(frozen=True, kw_only=True)
class ScanConfig:
    """Each head has a matrix S of [key_size, value_size]. For each token:

        step = softplus(step + step_bias), within step_limits
        S *= exp(-exp(log_rate) * step)
        S += outer(key, step * value)                             by Mamba-2's rule
        S += outer(key, sigmoid(strength) * (value - key @ S))    by the delta rule
        result = query @ S

    The delta rule first gives keys a length of 1, and queries a length of key_size ** -0.5.
    """

    rule: Literal["delta", "mamba"]
    num_heads: int
    num_key_heads: int  # Mamba's groups
    key_size: int
    value_size: int
    num_taps: int
    epsilon: float
    step_limits: tuple[float, float] = (0, math.inf)
    has_tiled_heads: bool = False  # heads take key heads in turn, and not in runs

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_size

    @property
    def conv(self) -> ConvConfig:
        return ConvConfig(2 * self.key_width + self.value_width, self.num_taps)

    @property
    def channel_starts(self) -> tuple[int, int, int]:
        """Of the queries, keys and values. Mamba calls them C, B and x, and has them reversed."""
        if self.rule == "delta":
            return 0, self.key_width, 2 * self.key_width
        return self.value_width + self.key_width, self.value_width, 0

    @property
    def key_heads(self) -> tuple[int, ...]:
        """By head."""
        heads, count = range(self.num_heads), self.num_key_heads
        return tuple(h % count if self.has_tiled_heads else h * count // len(heads) for h in heads)

    @property
    def norm_width(self) -> int:
        return self.value_size if self.rule == "delta" else self.value_width // self.num_key_heads

    @property
    def state_values(self) -> int:
        """The convolution's, and then the heads'."""
        return self.conv.state_values + self.num_heads * self.key_size * _padded(self.value_size)


class Scan(Op):
    """A gated delta net, or Mamba-2, between its two matrices.

    The channels pass the convolution and SiLU, and then the scan. Its result gets an RMS norm, and
    is multiplied by SiLU of the gates: after the norm by the delta rule, and before it by Mamba's.
    """

    projected: Op  # the gates, then the channels, then any columns that are not read
    steps: Op  # one for each head; by the delta rule, each head's strength follows
    config: ScanConfig
    weights: ScanWeights


class GatedConvolution(Op):
    """second * convolution(first * third), of the three equal parts of each row."""

    projected: Op
    config: ConvConfig
    weights: ConvWeights


RecurrentOp = Scan | GatedConvolution


def _padded(count: int) -> int:
    return -(-count // TILE_COLUMNS) * TILE_COLUMNS
