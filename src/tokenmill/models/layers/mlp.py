"""The feed-forward layer."""

from dataclasses import dataclass

from tokenmill.models.layers.base import Scope
from tokenmill.models.ops import Activation, Matmul, Op
from tokenmill.models.weights import Matrix, Split


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """down(activation(gate(x)) * up(x)), or without a gate, down(activation(up(x)))."""

    hidden_size: int
    size: int
    up: tuple[str, ...]  # if gated: one fused module, or the gate and what it multiplies
    down: str
    activation: Activation
    is_gated: bool = False
    is_interleaved: bool = False  # in a fused module, gates alternate with what they multiply
    has_bias: bool = False
    is_transposed: bool = False  # its matrices are stored as [inputs, outputs]

    def matrices(self, scope: Scope) -> tuple[Matrix, Matrix]:
        sizes = (self.size,) * (2 if self.is_gated else 1)
        stored = {"has_bias": self.has_bias, "is_transposed": self.is_transposed}
        rows, columns = Split("rows", sizes), Split("columns", (self.size,))
        gating = {"is_gated": self.is_gated, "is_interleaved": self.is_interleaved}
        return (
            scope.matrix(self.up, sizes, self.hidden_size, split=rows, **gating, **stored),
            scope.matrix((self.down,), (self.hidden_size,), self.size, split=columns, **stored),
        )

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        up, down = self.matrices(scope)
        return Matmul(Matmul(x, up, self.activation), down, residual=residual)
