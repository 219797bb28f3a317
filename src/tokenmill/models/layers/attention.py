"""Causal self-attention, with grouped queries."""

from dataclasses import dataclass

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
from tokenmill.models.weights import Norm, Split


@dataclass(frozen=True, kw_only=True)
class Attention(AttentionConfig):
    hidden_size: int
    qkv: tuple[str, ...]  # one fused module, or queries, keys and values
    output: str
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    is_transposed: bool = False  # its matrices are stored as [inputs, outputs]
    query_norm: Norm | None = None  # of each head, before rope
    key_norm: Norm | None = None
    rope: Rope | None = None
    is_gated: bool = False  # each head's queries are followed by gates for its result

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        query_size, key_size = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        sizes = query_size, key_size, key_size
        stride = self.head_size * (2 if self.is_gated else 1)  # from one head's queries to the next
        stored_sizes = self.num_heads * stride, key_size, key_size
        qkv_matrix = scope.matrix(
            self.qkv,
            stored_sizes,
            self.hidden_size,
            split=Split("rows", stored_sizes, (stride, self.head_size, self.head_size)),
            has_bias=self.has_qkv_bias,
            is_transposed=self.is_transposed,
        )
        output_matrix = scope.matrix(
            (self.output,),
            (self.hidden_size,),
            query_size,
            split=Split("columns", (query_size,), self.head_size),
            has_bias=self.has_output_bias,
            is_transposed=self.is_transposed,
        )
        cache = KvCache(qkv_matrix.modules[0], self.cache_spec)

        qkv: Op = Matmul(x, qkv_matrix)
        if self.is_gated:
            runs = [range(i, i + self.head_size) for i in range(0, stored_sizes[0], self.head_size)]
            gates = Select(qkv, qkv_matrix, tuple(runs[1::2]))
            qkv = Select(qkv, qkv_matrix, (*runs[::2], range(stored_sizes[0], sum(stored_sizes))))
        queries = scope.normalize(Slice(qkv, 0, query_size), self.query_norm)
        keys = scope.normalize(Slice(qkv, query_size, query_size + key_size), self.key_norm)
        values = Slice(qkv, query_size + key_size, sum(sizes))
        if self.rope:
            queries = Rotate(queries, self.rope, self.head_size)
            keys = Rotate(keys, self.rope, self.head_size)
        attended: Op = Attend(queries, CacheWrite(keys, values, cache), self)
        if self.is_gated:
            attended = Multiply(attended, gates, "sigmoid")
        return Matmul(attended, output_matrix, residual=residual)
