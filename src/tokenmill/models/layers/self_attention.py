"""Attention over a whole sequence at once, with no cache. Unless causal, it looks both ways."""

from dataclasses import dataclass, replace

from tokenmill.models.layers.base import Scope
from tokenmill.models.ops import Matmul, Op
from tokenmill.models.packed_ops import RelativeBias, SelfAttend, SelfAttentionConfig
from tokenmill.models.weights import Norm, Split


@dataclass(frozen=True, kw_only=True)
class SelfAttention(SelfAttentionConfig):
    hidden_size: int
    qkv: tuple[str, ...]  # one fused module, or queries, keys and values
    output: str
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    head_norms: tuple[Norm, Norm] | None = None
    angles: Op | None = None  # layers that share the op compute it once
    bias: RelativeBias | None = None  # under its whole name, since layers share it

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        query_size, key_size = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        sizes = query_size, key_size, key_size
        rows = Split("rows", sizes, self.head_size)
        columns = Split("columns", (query_size,), self.head_size)
        qkv = scope.matrix(
            self.qkv, sizes, self.hidden_size, split=rows, has_bias=self.has_qkv_bias
        )
        output = scope.matrix(
            (self.output,),
            (self.hidden_size,),
            query_size,
            split=columns,
            has_bias=self.has_output_bias,
        )
        norms = self.head_norms
        if norms:
            queries, keys = (replace(norm, module=scope.prefix + norm.module) for norm in norms)
            norms = queries, keys
        attended = SelfAttend(Matmul(x, qkv), self.angles, self, norms, self.bias)
        return Matmul(attended, output, residual=residual)
