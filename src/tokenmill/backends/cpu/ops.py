"""Records a graph's ops into a native program, packing each matrix as it is first used."""

from typing import Any

import numpy as np

from tokenmill.backends.base import BackendConfig
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.parts import as_part, as_parts
from tokenmill.backends.cpu.recurrence import conv_layer, scan_layer
from tokenmill.backends.state_layout import StateLayout
from tokenmill.models.cache import KvCache
from tokenmill.models.ops import Activation, AttentionConfig, Experts
from tokenmill.models.packed_ops import Bounds, Pooling, RelativeBias, SelfAttentionConfig
from tokenmill.models.recurrence import ConvConfig, ConvWeights, ScanConfig, ScanWeights
from tokenmill.models.rope import Rope
from tokenmill.models.weights import Matrix, Norm, Scalar, Vector

Value = _native.Value


class CpuOps:
    def __init__(self, program: _native.Program, config: BackendConfig) -> None:
        self.packed: dict[Matrix, _native.Matrix] = {}
        self.states = StateLayout.plan(config.model)
        self._program = program
        self._tensors = config.open_tensors()
        self._formats = config.formats
        self._cache_places = config.cache.places

    def embed(
        self, ids: _native.Input, table: Matrix, offset: int, residual: Value | None
    ) -> Value:
        if table in self._formats.mapped:
            (stored,), _ = table.read(self._tensors)
            return self._program.embed_mapped(as_part(stored))
        return self._program.embed(ids, self._pack(table), offset, residual)

    def rope_angles(self, rope: Rope) -> Value:
        return self._program.rope_angles(rope.frequencies, rope.magnitude, rope.axes)

    def scale(self, rows: Value, factor: float | Scalar, residual: Value | None) -> Value:
        by = factor.read(self._tensors).item() if isinstance(factor, Scalar) else factor
        return self._program.scale(rows, by, residual)

    def multiply(
        self, rows: Value, factors: Value, activation: Activation, residual: Value | None
    ) -> Value:
        return self._program.multiply(rows, factors, _native.Activation[activation], residual)

    def slice(self, rows: Value, start: int, stop: int) -> Value:
        return self._program.slice(rows, start, stop)

    def select(self, rows: Value, matrix: Matrix, columns: tuple[range, ...]) -> Value:
        return self._program.select(rows, [c.start for c in columns], [c.stop for c in columns])

    def concat(self, left: Value, right: Value) -> Value:
        return self._program.concat(left, right)

    def normalize(self, rows: Value, norm: Norm) -> Value:
        weight, bias = norm.read(self._tensors)
        return self._program.normalize(
            rows, weight.tolist(), bias.tolist(), norm.epsilon, norm.kind == "layer"
        )

    def matmul(
        self, rows: Value, matrix: Matrix, activation: Activation, residual: Value | None
    ) -> Value:
        packed = self._pack(matrix)
        return self._program.matmul(rows, packed, _native.Activation[activation], residual)

    def matmul_heads(self, rows: Value, matrices: tuple[Matrix, ...], num_passed: int) -> Value:
        return self._program.matmul_heads(rows, [self._pack(own) for own in matrices], num_passed)

    def paged_attention(
        self,
        qkv: Value,
        angles: Value | None,
        config: AttentionConfig,
        rope: Rope | None,
        head_norms: tuple[Norm, Norm] | None,
        cache: KvCache,
        sinks: Vector | None,
        is_cache_shared: bool,
    ) -> Value:
        norms = [norm.read(self._tensors)[0].tolist() for norm in head_norms or ()] or [[], []]
        scaling = config.query_scaling
        layer = _native.AttentionLayer(
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_size=config.head_size,
            scale=config.scale,
            window=config.window or 0,
            soft_cap=config.soft_cap or 0,
            alibi_slopes=config.alibi_slopes,
            sees_ahead=config.sees_ahead,
            log_scaling_start=config.log_scaling_start or 0,
            has_adjacent_pairs=bool(rope and rope.has_adjacent_pairs),
            query_norm=norms[0],
            key_norm=norms[1],
            norm_epsilon=head_norms[0].epsilon if head_norms else 0,
            cache_place=_native.CachePlace(*self._cache_places[cache]),
            value_size=config.value_size,
            sinks=sinks.read(self._tensors).tolist() if sinks else [],
            values_are_keys=bool(config.latent_size),
            rope_offset=rope.offset if rope else 0,
            is_cache_shared=is_cache_shared,
            query_scaling_beta=scaling.beta if scaling else 0,
            query_scaling_period=scaling.period if scaling else 0,
        )
        return self._program.paged_attention(qkv, angles, layer)

    def mix_experts(
        self, rows: Value, logits: Value, experts: Experts, residual: Value | None
    ) -> Value:
        routing, bias, scales = experts.routing, experts.selection_bias, experts.scales
        layer = _native.ExpertsLayer(
            _native.RouterConfig(
                num_chosen=routing.num_chosen,
                is_sigmoid=routing.scoring == "sigmoid",
                is_normalized=routing.is_normalized,
                scale=routing.scale,
                num_groups=routing.num_groups,
                num_chosen_groups=routing.num_chosen_groups,
                selection_bias=bias.read(self._tensors).tolist() if bias else [],
                expert_scales=scales.read(self._tensors).tolist() if scales else [],
            ),
            [self._pack(matrix) for matrix in experts.inputs],
            [self._pack(matrix) for matrix in experts.outputs],
            _native.Activation[experts.activation],
        )
        return self._program.mix_experts(rows, logits, layer, residual)

    def scan(
        self, projected: Value, steps: Value, config: ScanConfig, weights: ScanWeights
    ) -> Value:
        layer = scan_layer(config, weights, self._tensors, self.states.offsets[weights])
        return self._program.scan(projected, steps, layer)

    def gated_convolution(
        self, projected: Value, config: ConvConfig, weights: ConvWeights
    ) -> Value:
        layer = conv_layer(config, weights, self._tensors, self.states.offsets[weights])
        return self._program.gated_convolution(projected, layer)

    def insert_features(self, rows: Value, start: int, is_added: bool) -> Value:
        return self._program.insert_features(rows, start, is_added)

    def clamp(self, rows: Value, bounds: Bounds) -> Value:
        return self._program.clamp(rows, *bounds.read(self._tensors).tolist())

    def save_hidden(self, rows: Value, is_draft: bool) -> Value:
        return self._program.save_hidden(rows, is_draft)

    def load_hidden(self, width: int) -> Value:
        return self._program.load_hidden(width)

    def sampled_rows(self, rows: Value) -> Value:
        return self._program.sampled_rows(rows)

    def logits(self, rows: Value, head: Matrix, soft_cap: float | None) -> int:
        """Ends the graph, and returns its number in the program."""
        return self._program.logits(rows, self._pack(head), soft_cap or 0)

    def input_rows(self, index: int, width: int) -> Value:
        return self._program.input_rows(index, width)

    def self_attend(
        self,
        qkv: Value,
        angles: Value | None,
        config: SelfAttentionConfig,
        head_norms: tuple[Norm, Norm] | None,
        bias: RelativeBias | None,
    ) -> Value:
        norms = [norm.read(self._tensors)[0].tolist() for norm in head_norms or ()] or [[], []]
        if config.is_long and self._formats.dtype_name != "float32":
            paged = _native.AttentionLayer(
                num_heads=config.num_heads,
                num_kv_heads=config.num_kv_heads,
                head_size=config.head_size,
                scale=config.scale,
                has_adjacent_pairs=config.has_adjacent_pairs,
                query_norm=norms[0],
                key_norm=norms[1],
                norm_epsilon=head_norms[0].epsilon if head_norms else 0,
                sees_ahead=True,
                window=0,
                soft_cap=0,
                alibi_slopes=(),
                log_scaling_start=0,
                cache_place=_native.CachePlace(0, 0),
            )
            return self._program.attend_long(qkv, angles, paged)
        layer = _native.SelfAttentionLayer(
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_size=config.head_size,
            scale=config.scale,
            reach=2**31 - 1 if config.reach is None else config.reach,
            is_causal=config.is_causal,
            is_segmented=config.is_segmented,
            has_adjacent_pairs=config.has_adjacent_pairs,
            query_norm=norms[0],
            key_norm=norms[1],
            norm_epsilon=head_norms[0].epsilon if head_norms else 0,
            bias=bias.read(self._tensors).tolist() if bias else [],
        )
        return self._program.self_attend(qkv, angles, layer)

    def pool(self, rows: Value, modes: tuple[Pooling, ...]) -> Value:
        return self._program.pool(rows, [_native.Pooling[mode] for mode in modes])

    def end(self, outputs: dict[str, Any]) -> int:
        """The number of the graph whose outputs these are."""
        if "logits" in outputs:
            return int(outputs["logits"])
        return self._program.output_rows(outputs["rows"])

    def _pack(self, matrix: Matrix) -> _native.Matrix:
        if matrix in self.packed:
            return self.packed[matrix]
        stored, bias = matrix.read(self._tensors)
        norm = matrix.input_norm
        self.packed[matrix] = self._program.pack(
            as_parts(matrix, stored, self._formats.modules[matrix]),
            bias,
            np.abs(norm.read(self._tensors)[0]) if norm else np.empty(0, np.float32),
            _native.Format[self._formats.format_of(matrix)],
            matrix.is_gated,
        )
        return self.packed[matrix]
