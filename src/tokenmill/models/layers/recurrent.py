"""Layers that keep a state of fixed size in place of every token's keys and values."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from tokenmill.core.errors import UnsupportedModelError
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.base import Branch, Scope
from tokenmill.models.ops import Matmul, Op, Select
from tokenmill.models.options import MAX_HEAD_SIZE, MAX_HEADS, Options
from tokenmill.models.recurrence import (
    ConvConfig,
    ConvWeights,
    GatedConvolution,
    Scan,
    ScanConfig,
    ScanWeights,
)
from tokenmill.models.weights import Split, Vector

_MAX_TAPS = 8
_MAX_KEY_SIZE = 512


@dataclass(frozen=True, kw_only=True)
class _ScanLayer:
    module: str
    hidden_size: int
    config: ScanConfig
    has_bias: bool = False
    has_conv_bias: bool = False

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        scope, config = scope.nested(f"{self.module}."), self.config
        is_delta = config.rule == "delta"
        log_rates, step_bias, skip = (
            Vector(scope.prefix + name, config.num_heads) for name in ("A_log", "dt_bias", "D")
        )
        weights = ScanWeights(
            _conv_weights(f"{scope.prefix}conv1d", config.conv, self.has_conv_bias),
            log_rates,
            step_bias,
            None if is_delta else skip,
            Vector(
                f"{scope.prefix}norm.weight", config.value_size if is_delta else config.value_width
            ),
        )
        output = scope.matrix(
            ("out_proj",),
            (self.hidden_size,),
            config.value_width,
            split=Split("columns", (config.value_width,), config.value_size),
            has_bias=self.has_bias,
        )
        scanned = Scan(*self.project(x, scope), config, weights)
        return Matmul(scanned, output, residual=residual)

    def project(self, x: Op, scope: Scope) -> tuple[Op, Op]:
        """The two inputs of `Scan`."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Mamba2(_ScanLayer):
    def project(self, x: Op, scope: Scope) -> tuple[Op, Op]:
        config = self.config
        values, keys = config.value_width, config.key_width
        sizes = values, values, keys, keys, config.num_heads
        head_sizes = config.value_size, config.value_size, config.key_size, config.key_size, 1
        split = Split("rows", sizes, head_sizes)
        matrix = scope.matrix(
            ("in_proj",), sizes, self.hidden_size, split=split, has_bias=self.has_bias
        )
        projected = Matmul(x, matrix)
        return projected, Select(projected, matrix, (range(sum(sizes[:-1]), sum(sizes)),))


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(_ScanLayer):
    """The matrix of steps is small, and its errors build up in the state. So it is not rounded."""

    is_packed: bool = False  # its matrices hold all the rows of one key head together

    def project(self, x: Op, scope: Scope) -> tuple[Op, Op]:
        config = self.config
        if not self.is_packed:
            return self._project_channels(x, scope), self._project_steps(x, scope)
        heads = config.num_heads // config.num_key_heads
        steps = self._unpack(x, scope, "in_proj_ba", (heads, heads), (1, 0), "router")
        if f"{scope.prefix}in_proj_qkv.weight" in scope.tensors:  # as in most GGUF files
            return self._project_channels(x, scope), steps
        sizes = (config.key_size,) * 2 + (heads * config.value_size,) * 2
        return self._unpack(x, scope, "in_proj_qkvz", sizes, (3, 0, 1, 2), "layer"), steps

    def _project_channels(self, x: Op, scope: Scope) -> Op:
        config = self.config
        values, keys = config.value_width, config.key_width
        # With tiled heads, each GPU needs every key head.
        key_share = keys if config.has_tiled_heads else config.key_size
        head_sizes = config.value_size, key_share, key_share, config.value_size
        split = Split("rows", (values, keys, keys, values), head_sizes)
        modules, sizes = ("in_proj_z", "in_proj_qkv"), (values, 2 * keys + values)
        return Matmul(x, scope.matrix(modules, sizes, self.hidden_size, split=split))

    def _project_steps(self, x: Op, scope: Scope) -> Op:
        modules, split = ("in_proj_a", "in_proj_b"), Split("rows", (self.config.num_heads,) * 2, 1)
        matrix = scope.matrix(modules, split.parts, self.hidden_size, role="router", split=split)
        return Matmul(x, matrix)

    def _unpack(
        self,
        x: Op,
        scope: Scope,
        module: str,
        sizes: Sequence[int],
        order: Sequence[int],
        role: str,
    ) -> Op:
        """Each key head has parts of these sizes. Gives all the heads' parts, in that order."""
        *starts, size = itertools.accumulate(sizes, initial=0)
        count = self.config.num_key_heads
        split = Split("rows", (count * size,), size)
        matrix = scope.matrix((module,), split.parts, self.hidden_size, role=role, split=split)
        firsts = ((part, head * size + starts[part]) for part in order for head in range(count))
        columns = tuple(range(first, first + sizes[part]) for part, first in firsts)
        return Select(Matmul(x, matrix), matrix, columns)


@dataclass(frozen=True, kw_only=True)
class ShortConvolution:
    module: str
    config: ConvConfig
    has_bias: bool = False

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        scope, size = scope.nested(f"{self.module}."), self.config.num_channels
        rows, columns = Split("rows", (size,) * 3), Split("columns", (size,))
        first = scope.matrix(("in_proj",), rows.parts, size, split=rows, has_bias=self.has_bias)
        second = scope.matrix(("out_proj",), (size,), size, split=columns, has_bias=self.has_bias)
        weights = _conv_weights(f"{scope.prefix}conv", self.config, self.has_bias)
        convolved = GatedConvolution(Matmul(x, first), self.config, weights)
        return Matmul(convolved, second, residual=residual)


def read_num_taps(options: Options, key: str, default: int) -> int:
    return options.count(key, default, least=2, most=_MAX_TAPS)


def read_scan(options: Options, rule: Literal["delta", "mamba"], keys: Sequence[str]) -> ScanConfig:
    """`keys` name the heads, key heads, key size, value size, taps and epsilon."""
    heads, key_heads, key_size, value_size, taps, epsilon = keys
    config = ScanConfig(
        rule=rule,
        num_heads=options.count(heads, most=MAX_HEADS),
        num_key_heads=options.count(key_heads),
        key_size=options.count(key_size, most=_MAX_KEY_SIZE),
        value_size=options.count(value_size, most=MAX_HEAD_SIZE),
        num_taps=read_num_taps(options, taps, 4),
        epsilon=options.number(epsilon, 1e-6),
        step_limits=_read_step_limits(options) if rule == "mamba" else (0, math.inf),
    )
    options.require(
        config.num_heads % config.num_key_heads == 0, f"{key_heads} must divide {heads}"
    )
    return config


def require_attention(mixers: Iterable[Branch]) -> None:
    """States lie in pages whose size the attention layers decide."""
    if not any(isinstance(mixer, Attention) for mixer in mixers):
        raise UnsupportedModelError(
            "config.json has no attention layer, which Tokenmill does not support. "
            "Choose a model with at least one."
        )


def _read_step_limits(options: Options) -> tuple[float, float]:
    """transformers writes infinity as an object."""
    given = options.values.get("time_step_limit") or [0, math.inf]
    limits = given if isinstance(given, list | tuple) else []
    limits = [math.inf if limit == {"__float__": "Infinity"} else limit for limit in limits]
    options.require(
        [isinstance(limit, int | float) for limit in limits] == [True, True]
        and 0 <= limits[0] <= limits[1],
        "time_step_limit must be two rising numbers",
    )
    return limits[0], limits[1]


def _conv_weights(module: str, config: ConvConfig, has_bias: bool) -> ConvWeights:
    return ConvWeights(
        Vector(f"{module}.weight", config.num_channels, item_shape=(1, config.num_taps)),
        Vector(f"{module}.bias", config.num_channels) if has_bias else None,
    )
