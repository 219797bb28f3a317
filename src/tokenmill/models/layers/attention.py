"""Causal self-attention, with grouped queries."""

from dataclasses import dataclass
from typing import Literal, cast

from tokenmill.models.cache import KvCache
from tokenmill.models.layers.base import Scope
from tokenmill.models.ops import (
    Attend,
    AttentionConfig,
    CacheWrite,
    Matmul,
    Multiply,
    Op,
    Rotate,
    Select,
    Slice,
)
from tokenmill.models.rope import Rope
from tokenmill.models.weights import Matrix, Norm, Split, Vector


@dataclass(frozen=True, kw_only=True)
class Attention(AttentionConfig):
    hidden_size: int
    qkv: tuple[str, ...]  # one fused module, or queries, keys and values
    output: str
    # With "qk", the values are the keys before their norm and rope. With "q", the layer reads the
    # cache of the latest one that has the same window and heads.
    projects: Literal["qkv", "qk", "q"] = "qkv"
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    is_transposed: bool = False  # its matrices are stored as [inputs, outputs]
    query_norm: Norm | None = None  # of each head, before rope
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    rope: Rope | None = None
    sinks: str | None = None  # a tensor
    is_gated: bool = False  # each head's queries are followed by gates for its result

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        query_size, key_size = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        qkv_matrix = self._qkv_matrix(scope)
        qkv: Op = Matmul(x, qkv_matrix)
        if self.is_gated:
            runs = [range(i, i + self.head_size) for i in range(0, 2 * query_size, self.head_size)]
            gates = Select(qkv, qkv_matrix, tuple(runs[1::2]))
            others = range(2 * query_size, sum(qkv_matrix.num_rows))
            qkv = Select(qkv, qkv_matrix, (*runs[::2], others))
        queries = self._rotate(scope.normalize(Slice(qkv, 0, query_size), self.query_norm))
        if self.projects != "q":
            end = query_size + key_size
            keys = Slice(qkv, query_size, end)
            values = Slice(qkv, end, end + key_size) if self.projects == "qkv" else keys
            scope.shared[self.cache_spec] = CacheWrite(
                self._rotate(scope.normalize(keys, self.key_norm)),
                scope.normalize(values, self.value_norm),
                KvCache(qkv_matrix.modules[0], self.cache_spec),
            )
        sinks = Vector(scope.prefix + self.sinks, self.num_heads) if self.sinks else None
        attended: Op = Attend(queries, cast(CacheWrite, scope.shared[self.cache_spec]), self, sinks)
        if self.is_gated:
            attended = Multiply(attended, gates, "sigmoid")
        return Matmul(attended, self._output_matrix(scope), residual=residual)

    def _qkv_matrix(self, scope: Scope) -> Matrix:
        stride = self.head_size * (2 if self.is_gated else 1)  # from one head's queries to the next
        head_sizes = (stride, self.head_size, self.head_size)[: len(self.projects)]
        counts = self.num_heads, self.num_kv_heads, self.num_kv_heads
        sizes = tuple(size * count for size, count in zip(head_sizes, counts, strict=False))
        return scope.matrix(
            self.qkv[: len(sizes)],
            sizes,
            self.hidden_size,
            split=Split("rows", sizes, head_sizes),
            has_bias=self.has_qkv_bias,
            is_transposed=self.is_transposed,
        )

    def _rotate(self, heads: Op) -> Op:
        return Rotate(heads, self.rope, self.head_size) if self.rope else heads

    def _output_matrix(self, scope: Scope) -> Matrix:
        size = self.num_heads * self.head_size
        return scope.matrix(
            (self.output,),
            (self.hidden_size,),
            size,
            split=Split("columns", (size,), self.head_size),
            has_bias=self.has_output_bias,
            is_transposed=self.is_transposed,
        )
