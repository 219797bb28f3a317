"""The decoder's ops, each launching its kernels at once. A graph records one pass of them.

The residual stream and plain products are float32. What feeds a matmul has the weights' type.
"""

from typing import TypeAlias

import torch

from tokenmill.backends.cuda.input_buffers import Inputs
from tokenmill.backends.cuda.kernels import experts as expert_kernels
from tokenmill.backends.cuda.kernels import rowwise
from tokenmill.backends.cuda.kernels.attention import attend
from tokenmill.backends.cuda.kernels.cache import rotate_and_store
from tokenmill.backends.cuda.kernels.matmul import matmul
from tokenmill.backends.cuda.sampler import Sampler
from tokenmill.backends.cuda.sharding import Rank
from tokenmill.backends.cuda.weights import DeviceWeights
from tokenmill.models.spec import Activation, Attention, Rope
from tokenmill.models.weights import Experts, Matrix, Norm

Rows: TypeAlias = torch.Tensor


class CudaOps:
    def __init__(
        self,
        store: DeviceWeights,
        rank: Rank,
        inputs: Inputs,
        cache: torch.Tensor,
        sampler: Sampler,
    ) -> None:
        self._store = store
        self._rank = rank
        self._inputs = inputs
        self._layer_caches = iter(cache)
        self._sampler = sampler

    def embed_tokens(self, table: Matrix) -> Rows:
        first_id = self._store.shards[table].rows[0].start
        packed, sampled_ids = self._store.matrices[table,], self._sampler.sampled_ids
        rows = rowwise.look_up(packed, self._inputs.token_ids, -first_id, sampled_ids)
        return self._sum_over_gpus(rows, None) if self._rank.count > 1 else rows

    def add_positions(self, rows: Rows, table: Matrix, offset: int) -> Rows:
        positions = self._inputs.paging.positions
        return rowwise.look_up(self._store.matrices[table,], positions, offset, residual=rows)

    def rope_angles(self, rope: Rope) -> Rows:
        frequencies = self._store.constant(rope.frequencies)
        return rowwise.rope_angles(self._inputs.paging.positions, frequencies, rope.magnitude)

    def scale(self, rows: Rows, factor: float, residual: Rows | None = None) -> Rows:
        return rowwise.add_up(rows[None], factor, residual)

    def norm(self, rows: Rows, norm: Norm) -> Rows:
        return rowwise.normalize(rows, *self._store.norms[norm], norm.epsilon, self._store.dtype)

    def matmul(
        self,
        rows: Rows,
        matrix: Matrix,
        activation: Activation = "none",
        residual: Rows | None = None,
    ) -> Rows:
        packed = self._store.matrices[matrix,]
        if rows.dtype != self._store.dtype:
            rows = rowwise.add_up(rows[None], dtype=self._store.dtype)
        if self._store.shards[matrix].is_partial:
            return self._sum_over_gpus(matmul(rows, packed), residual)
        return matmul(rows, packed, activation, residual)

    def attention(
        self,
        qkv: Rows,
        angles: Rows | None,
        attention: Attention,
        head_norms: tuple[Norm, Norm] | None,
    ) -> Rows:
        store, cache, own = self._store, next(self._layer_caches), self._rank.narrow(attention)
        _, slots, paging = self._inputs
        norms = store.head_norms[head_norms] if head_norms else None
        epsilon = head_norms[0].epsilon if head_norms else 0
        queries = rotate_and_store(qkv, angles, paging.positions, slots, cache, own, norms, epsilon)
        slopes = store.constant(own.alibi_slopes) if own.alibi_slopes else None
        return attend(queries, cache, paging, own, slopes)

    def mix_experts(
        self, rows: Rows, logits: Rows, experts: Experts, activation: Activation, residual: Rows
    ) -> Rows:
        store = self._store
        bias = store.vectors[experts.selection_bias] if experts.selection_bias else None
        ids, weights = expert_kernels.route(logits, experts.routing, bias)
        assignment = expert_kernels.assign(ids, experts.routing.num_experts)
        inputs = store.matrices[tuple(mlp.input for mlp in experts.mlps)]
        outputs = store.matrices[tuple(mlp.output for mlp in experts.mlps)]
        expanded = matmul(rows, inputs, activation, assignment=assignment)
        results = matmul(expanded, outputs, assignment=assignment)
        if self._rank.count > 1:
            return self._sum_over_gpus(expert_kernels.combine(results, weights, None), residual)
        return expert_kernels.combine(results, weights, residual)

    def picked_rows(self, rows: Rows) -> Rows:
        """The picks are not known until the pass is under way, so every row goes on."""
        return rows

    def sample(self, rows: Rows, head: Matrix, soft_cap: float | None) -> None:
        self._sampler.hold(rows, self._store.matrices[head,], soft_cap)

    def _sum_over_gpus(self, term: Rows, residual: Rows | None) -> Rows:
        return rowwise.add_up(self._rank.gather(term), residual=residual)
