"""What a layer is, and the simplest ones."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from tokenmill.checkpoints.tensors import Tensors
from tokenmill.models.ops import Matmul, Normalize, Op, Scale
from tokenmill.models.weights import Matrix, Norm, Scalar


@dataclass(frozen=True)
class Scope:
    """Where in a checkpoint a layer's weights are. A layer's own names follow `prefix`."""

    tensors: Tensors
    prefix: str = ""
    shared: dict[Hashable, Op] = field(default_factory=dict)  # what layers leave for later ones

    def nested(self, prefix: str) -> "Scope":
        return replace(self, prefix=self.prefix + prefix)

    def matrix(
        self, modules: tuple[str, ...], num_rows: tuple[int, ...], num_columns: int, **options: Any
    ) -> Matrix:
        """Its parts are stored in one module each, or all in one."""
        num_rows = num_rows if len(modules) > 1 else (sum(num_rows),)
        return Matrix(tuple(self.prefix + m for m in modules), num_rows, num_columns, **options)

    def normalize(self, x: Op, norm: Norm | None) -> Op:
        return Normalize(x, replace(norm, module=self.prefix + norm.module)) if norm else x


class Layer(Protocol):
    def forward(self, x: Op, scope: Scope) -> Op: ...


class Branch(Protocol):
    """A layer that can add its result to a residual within its last op, at no cost."""

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op: ...


@dataclass(frozen=True)
class Linear:
    module: str
    input_size: int
    output_size: int

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        matrix = scope.matrix((self.module,), (self.output_size,), self.input_size)
        return Matmul(x, matrix, residual=residual)


@dataclass(frozen=True)
class LearnedScale:
    tensor: str  # of one number

    def forward(self, x: Op, scope: Scope) -> Op:
        return Scale(x, Scalar(scope.prefix + self.tensor))


@dataclass(frozen=True)
class Residual:
    """sum_norm(x + scale * output_norm(branch(input_norm(x))))."""

    branch: Branch
    input_norm: Norm | None = None
    output_norm: Norm | None = None
    sum_norm: Norm | None = None
    scale: float = 1

    def forward(self, x: Op, scope: Scope) -> Op:
        rows = scope.normalize(x, self.input_norm)
        if self.output_norm is None and self.scale == 1:
            total = self.branch.forward(rows, scope, residual=x)
        else:
            rows = scope.normalize(self.branch.forward(rows, scope), self.output_norm)
            total = Scale(rows, self.scale, residual=x)
        return scope.normalize(total, self.sum_norm)
