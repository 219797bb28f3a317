"""A model that reads whole texts and gives each a vector, or a score for each of its labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tokenmill.checkpoints.tensors import Shape, Tensor, Tensors, to_float32
from tokenmill.core.pooling import PER_TOKEN_GRAPH, POOLED_GRAPH, Task
from tokenmill.models.graph import Graph, ModelSpec
from tokenmill.models.layers.base import Scope
from tokenmill.models.layers.decoder import Block, forward_all
from tokenmill.models.ops import Activation, Embed, Input, Matmul, Op, Scale
from tokenmill.models.packed_ops import Pool, Pooling
from tokenmill.models.weights import Matrix, Norm


@dataclass(frozen=True)
class Table:
    """Adds a row for each token's position or type."""

    ids: Literal["positions", "token_types"]
    module: str
    num_rows: int
    width: int

    def forward(self, x: Op, scope: Scope) -> Op:
        table = scope.matrix((self.module,), (self.num_rows,), self.width, role="table")
        return Embed(Input(self.ids), table, residual=x)


@dataclass(frozen=True)
class Normalization:
    norm: Norm

    def forward(self, x: Op, scope: Scope) -> Op:
        return scope.normalize(x, self.norm)


@dataclass(frozen=True)
class Dense:
    """A layer of a head. One that changes the width takes its residual through `projection`."""

    module: str
    input_size: int
    output_size: int
    activation: Activation = "none"
    has_bias: bool = True
    has_residual: bool = False
    projection: str | None = None

    def forward(self, x: Op, scope: Scope) -> Op:
        def matrix(module: str, has_bias: bool) -> Matrix:
            sizes = (self.output_size,), self.input_size
            return scope.matrix((module,), *sizes, role="pooled", has_bias=has_bias)

        residual = Matmul(x, matrix(self.projection, False)) if self.projection else x
        dense = matrix(self.module, self.has_bias)
        return Matmul(x, dense, self.activation, residual if self.has_residual else None)


@dataclass(frozen=True)
class LogitScore:
    """A language model's logit for one token, less that for another if there are two."""

    head: str
    tied_head: str | None  # stands in where the head is not stored
    vocab_size: int
    hidden_size: int
    token_ids: tuple[int, ...]

    def forward(self, x: Op, scope: Scope) -> Op:
        module = self.head if f"{self.head}.weight" in scope.tensors else self.tied_head
        shape = (module or self.head,), (1,), self.hidden_size
        return Matmul(x, _RowDifference(*shape, "pooled", score=self))


@dataclass(frozen=True, kw_only=True)
class _RowDifference(Matrix):
    score: LogitScore

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        yield f"{self.modules[0]}.weight", (self.score.vocab_size, self.num_columns)

    def read(self, tensors: Tensors) -> tuple[list[Tensor], Tensor]:
        rows = to_float32(tensors.read(*next(self.shapes()))[list(self.score.token_ids)])
        return [rows[:1] - rows[1:].sum(0)], np.empty(0, np.float32)


@dataclass(frozen=True, kw_only=True)
class Encoder(ModelSpec):
    """Positions count from 0. With a `padding_id` they follow it, and skip that token."""

    embeddings: Matrix
    embedding_scale: float = 1
    input_layers: Block = ()
    blocks: tuple[Block, ...]
    block_prefix: str  # of the names in a block, with `{}` for its number
    final_norm: Norm | None = None
    num_token_types: int = 1
    padding_id: int | None = None

    pooling: tuple[Pooling, ...] = ("mean",)  # none, if each token is classified
    head: Block = ()
    output_size: int
    labels: tuple[str, ...] = ()  # or else the output is a vector
    is_normalized: bool = False  # the vector is brought to a length of 1
    is_multi_label: bool = False  # each label has a probability of its own
    gives_probabilities: bool = True  # where a request does not choose, and not logits

    @property
    def tasks(self) -> tuple[Task, ...]:
        if not self.labels:
            return ("embed",)
        return ("rerank", "classify") if len(self.labels) == 1 and self.pooling else ("classify",)

    @property
    def hidden_size(self) -> int:
        return self.embeddings.num_columns

    def trace(self, tensors: Tensors) -> dict[str, Graph]:
        scope = Scope(tensors)
        x: Op = Embed(Input("token_ids"), self.embeddings)
        x = x if self.embedding_scale == 1 else Scale(x, self.embedding_scale)
        x = forward_all(self.input_layers, x, scope)
        for number, block in enumerate(self.blocks):
            x = forward_all(block, x, scope.nested(self.block_prefix.format(number)))
        x = scope.normalize(x, self.final_norm)
        if not self.pooling:
            return {PER_TOKEN_GRAPH: Graph.trace(rows=forward_all(self.head, x, scope))}
        pooled = forward_all(self.head, Pool(x, self.pooling), scope)
        return {POOLED_GRAPH: Graph.trace(rows=pooled), PER_TOKEN_GRAPH: Graph.trace(rows=x)}
