"""The model's ops, each launching its kernels at once. A CUDA graph records one pass of them.

The residual stream and plain products are float32. What feeds a matmul has the model's dtype.
"""

from dataclasses import dataclass
from typing import TypeAlias

import torch

from tokenmill.backends.compiler import PagedAttention
from tokenmill.backends.cuda.adapters import AdaptedRows
from tokenmill.backends.cuda.hidden_states import HiddenStates
from tokenmill.backends.cuda.input_buffers import Inputs
from tokenmill.backends.cuda.kernels import experts as expert_kernels
from tokenmill.backends.cuda.kernels import rowwise
from tokenmill.backends.cuda.kernels.attention import attend
from tokenmill.backends.cuda.kernels.cache import LayerStep, rotate_and_store
from tokenmill.backends.cuda.kernels.formats import MixedMatrices
from tokenmill.backends.cuda.kernels.int8_cache import quantize_and_store
from tokenmill.backends.cuda.kernels.matmul import Addend, matmul, matmul_heads
from tokenmill.backends.cuda.kernels.tiles import MAX_DECODE_ROWS
from tokenmill.backends.cuda.kv_cache import PagedCache
from tokenmill.backends.cuda.recurrence import RecurrentLayers
from tokenmill.backends.cuda.sampler import Sampler
from tokenmill.backends.cuda.sharding import Rank
from tokenmill.backends.cuda.weights import DeviceWeights, Stack
from tokenmill.models.cache import KvCache
from tokenmill.models.ops import Activation, AttentionConfig, Experts, Matmul, Op, RopeAngles
from tokenmill.models.recurrence import ConvConfig, ConvWeights, ScanConfig, ScanWeights
from tokenmill.models.rope import Rope
from tokenmill.models.weights import Matrix, Norm, Scalar, Vector

Rows: TypeAlias = torch.Tensor


class ProjectAndAttend(Op):
    """`PagedAttention` of `rows @ matrix.T + bias`."""

    rows: Op
    matrix: Matrix
    angles: RopeAngles | None
    config: AttentionConfig
    rope: Rope | None
    cache: KvCache


def fuse_projection(op: Op) -> Op:
    """A head's norm is left out: how its sum is grouped would depend on the tile."""
    if not (isinstance(op, PagedAttention) and isinstance(qkv := op.qkv, Matmul)):
        return op
    if op.head_norms or op.sinks or op.is_cache_shared or op.config.head_size % 2:
        return op
    if op.config.log_scaling_start or op.config.query_scaling:
        return op
    if qkv.activation != "none" or qkv.residual:
        return op
    return ProjectAndAttend(qkv.rows, qkv.matrix, op.angles, op.config, op.rope, op.cache)


@dataclass(frozen=True)
class RowOps:
    """The ops that work row by row, which any graph can use."""

    _weights: DeviceWeights
    _dtype: torch.dtype
    _rank: Rank

    @property
    def positions(self) -> torch.Tensor:
        raise NotImplementedError

    @property
    def _sampled_ids(self) -> torch.Tensor | None:
        return None

    def embed(self, ids: torch.Tensor, table: Matrix, offset: int, residual: Rows | None) -> Rows:
        packed, sampled_ids = self._weights.table(table), self._sampled_ids
        offset -= self._weights.shards[table].rows[0].start
        if table.split and self._rank.count > 1:
            return self._sum_over_gpus(rowwise.look_up(packed, ids, offset, sampled_ids), residual)
        return rowwise.look_up(packed, ids, offset, sampled_ids, residual)

    def rope_angles(self, rope: Rope) -> Rows:
        frequencies = self._weights.constant(rope.frequencies)
        return rowwise.rope_angles(self.positions, frequencies, rope.magnitude)

    def scale(self, rows: Rows, factor: float | Scalar, residual: Rows | None) -> Rows:
        by = self._weights.scalars[factor] if isinstance(factor, Scalar) else factor
        return rowwise.add_up(rows[None], by, residual)

    def multiply(
        self, rows: Rows, factors: Rows, activation: Activation, residual: Rows | None
    ) -> Rows:
        return rowwise.multiply(rows, factors, activation, residual)

    def slice(self, rows: Rows, start: int, stop: int) -> Rows:
        return rows[:, start:stop].clone(memory_format=torch.contiguous_format)

    def select(self, rows: Rows, matrix: Matrix, columns: tuple[range, ...]) -> Rows:
        return rows.index_select(1, self._weights.column_ids(matrix, columns))

    def concat(self, left: Rows, right: Rows) -> Rows:
        return torch.cat([left, right], 1)

    def normalize(self, rows: Rows, norm: Norm) -> Rows:
        vectors, (weight, bias) = rows.view(-1, norm.width), self._weights.norms[norm]
        return rowwise.normalize(vectors, weight, bias, norm.epsilon, self._dtype).view_as(rows)

    def matmul(
        self, rows: Rows, matrix: Matrix, activation: Activation, residual: Rows | None
    ) -> Rows:
        rows, packed = self._narrowed(rows), self._weights.matrices[matrix,]
        addend = self._addend(rows, (matrix,))
        if self._weights.shards[matrix].is_partial:
            return self._sum_over_gpus(matmul(rows, packed, addend=addend), residual)
        return matmul(rows, packed, activation, residual, addend=addend)

    def matmul_heads(self, rows: Rows, matrices: tuple[Matrix, ...], num_passed: int) -> Rows:
        heads, depth = rows.view(len(rows) * len(matrices), -1), matrices[0].num_columns
        multiplied = self._narrowed(self.slice(heads, 0, depth) if num_passed else heads)
        products = matmul_heads(multiplied, self._weights.matrices[matrices], len(matrices))
        if num_passed:
            products = self.concat(products, heads[:, depth:])
        return products.view(len(rows), -1)

    def mix_experts(
        self, rows: Rows, logits: Rows, experts: Experts, residual: Rows | None
    ) -> Rows:
        matrices = self._weights.matrices
        bias = self._weights.vectors[experts.selection_bias] if experts.selection_bias else None
        scales = self._weights.vectors[experts.scales] if experts.scales else None
        ids, weights = expert_kernels.route(logits, experts.routing, bias, scales)
        assignment = expert_kernels.assign(ids, experts.routing.num_experts)

        def multiply(rows: Rows, stack: Stack, activation: Activation) -> Rows:
            addend = self._addend(rows, stack, ids)
            return matmul(rows, matrices[stack], activation, assignment=assignment, addend=addend)

        expanded = multiply(self._narrowed(rows), experts.inputs, experts.activation)
        results = multiply(expanded, experts.outputs, "none")
        if self._weights.shards[experts.outputs[0]].is_partial:
            return self._sum_over_gpus(expert_kernels.combine(results, weights, None), residual)
        return expert_kernels.combine(results, weights, residual)

    def _addend(self, rows: Rows, stack: Stack, expert_ids: Rows | None = None) -> Addend | None:
        """What adapters add to the product."""
        return None

    def _narrowed(self, rows: Rows) -> Rows:
        return rows if rows.dtype == self._dtype else rowwise.add_up(rows[None], dtype=self._dtype)

    def _sum_over_gpus(self, term: Rows, residual: Rows | None) -> Rows:
        return rowwise.add_up(self._rank.gather(term), residual=residual)


@dataclass(frozen=True)
class CudaOps(RowOps):
    _inputs: Inputs
    _cache: PagedCache
    _sampler: Sampler
    _adapted: AdaptedRows | None
    _recurrent: RecurrentLayers
    _features: torch.Tensor
    _hidden: HiddenStates | None

    @property
    def positions(self) -> torch.Tensor:
        return self._inputs.positions

    @property
    def _sampled_ids(self) -> torch.Tensor:
        return self._sampler.sampled_ids

    def embed(self, ids: torch.Tensor, table: Matrix, offset: int, residual: Rows | None) -> Rows:
        rows = super().embed(ids, table, offset, residual)
        if not self._adapted:
            return rows
        ids = torch.where(ids < 0, self._sampled_ids[(~ids).clamp(min=0)], ids)
        return self._adapted.add_to_embeddings(rows, ids, (table,))

    def rope_angles(self, rope: Rope) -> Rows:
        if not rope.axes:
            return super().rope_angles(rope)
        offsets = self._inputs.image_rows[2:, : len(self.positions)]
        by_pair = (self.positions + offsets).index_select(
            0, self._weights.constant(rope.axes).int()
        )
        frequencies = self._weights.constant(rope.frequencies)
        return rowwise.rope_angles(by_pair.T.contiguous(), frequencies, rope.magnitude)

    def insert_features(self, rows: Rows, start: int, is_added: bool) -> Rows:
        indexes = self._inputs.image_rows[0]
        return rowwise.insert_features(rows, indexes, self._features, start, is_added)

    def paged_attention(
        self,
        qkv: Rows,
        angles: Rows | None,
        config: AttentionConfig,
        rope: Rope | None,
        head_norms: tuple[Norm, Norm] | None,
        cache: KvCache,
        sinks: Vector | None,
        is_cache_shared: bool,
    ) -> Rows:
        step = self._layer_step(angles, config, rope, cache)
        norms = [self._weights.norms[norm][0] for norm in head_norms or ()]
        epsilon = head_norms[0].epsilon if head_norms else 0
        queries = self._store(qkv, step, epsilon, *norms, offset=rope.offset if rope else 0)
        if not sinks:
            return self._attend(queries, step)
        heads = self._rank.heads_of(config.num_heads)
        return self._attend(queries, step, self._weights.vectors[sinks][heads.start : heads.stop])

    def project_and_attend(
        self,
        rows: Rows,
        matrix: Matrix,
        angles: Rows | None,
        config: AttentionConfig,
        rope: Rope | None,
        cache: KvCache,
    ) -> Rows:
        """With many rows the epilogue would spill registers. Both ways give the same bits."""
        rows, packed = self._narrowed(rows), self._weights.matrices[matrix,]
        step, addend = self._layer_step(angles, config, rope, cache), self._addend(rows, (matrix,))
        can_fuse = step.scales is None and not isinstance(packed, MixedMatrices)
        if can_fuse and len(rows) <= MAX_DECODE_ROWS:
            return self._attend(matmul(rows, packed, layer=step, addend=addend), step)
        return self._attend(self._store(matmul(rows, packed, addend=addend), step), step)

    def scan(self, projected: Rows, steps: Rows, config: ScanConfig, weights: ScanWeights) -> Rows:
        return self._recurrent.scan(projected, steps, config, weights, self._dtype)

    def gated_convolution(self, projected: Rows, config: ConvConfig, weights: ConvWeights) -> Rows:
        return self._recurrent.gated_convolution(projected, weights)

    def save_hidden(self, rows: Rows, is_draft: bool) -> Rows:
        assert self._hidden
        self._hidden.save(rows, is_draft)
        return rows

    def load_hidden(self, width: int) -> Rows:
        assert self._hidden
        return self._hidden.load(len(self.positions))

    def sampled_rows(self, rows: Rows) -> Rows:
        """They are not known until the pass is under way, so every row goes on."""
        return rows

    def logits(self, rows: Rows, head: Matrix, soft_cap: float | None) -> None:
        packed, adapted = self._weights.matrices[head,], self._adapted

        def project(held: Rows, row_ids: torch.Tensor) -> Rows:
            addend = adapted.select(row_ids).addend(held, (head,)) if adapted else None
            return matmul(
                held, packed, soft_cap=float(soft_cap) if soft_cap else None, addend=addend
            )

        self._sampler.hold(rows, project)

    def _addend(self, rows: Rows, stack: Stack, expert_ids: Rows | None = None) -> Addend | None:
        return self._adapted.addend(rows, stack, expert_ids) if self._adapted else None

    def _layer_step(
        self, angles: Rows | None, config: AttentionConfig, rope: Rope | None, cache: KvCache
    ) -> LayerStep:
        inputs, own = self._inputs, self._rank.narrow(config)
        are_adjacent = bool(rope and rope.has_adjacent_pairs)
        pages, tables = self._cache.layer(cache)
        return LayerStep(
            own, angles, are_adjacent, inputs.positions, inputs.table_starts, tables, pages
        )

    def _store(
        self, qkv: Rows, step: LayerStep, epsilon: float = 0, *norms: Rows, offset: int = 0
    ) -> torch.Tensor:
        """Returns the queries."""
        heads = rotate_and_store(qkv, step, epsilon, *norms, offset=offset)
        return heads if step.scales is None else quantize_and_store(heads, step, self._dtype)

    def _attend(
        self, queries: torch.Tensor, step: LayerStep, sinks: torch.Tensor | None = None
    ) -> Rows:
        slopes = step.config.alibi_slopes
        on_gpu = self._weights.constant(slopes) if slopes else None
        num_ahead = self._inputs.image_rows[1] if step.config.sees_ahead else None
        return attend(queries, step, self._inputs.tiles, on_gpu, sinks, num_ahead)
