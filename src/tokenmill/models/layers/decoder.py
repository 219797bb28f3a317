"""A causal language model: embeddings, blocks of layers, and a head."""

from dataclasses import dataclass, replace

import numpy as np

from tokenmill.checkpoints.tensors import Tensors
from tokenmill.models.graph import Graph, Model, ModelSpec
from tokenmill.models.layers.base import Layer, Scope
from tokenmill.models.layers.mtp import MtpLayer
from tokenmill.models.ops import Embed, Input, Logits, Op, Scale
from tokenmill.models.weights import Matrix, Norm, Split

Block = tuple[Layer, ...]


@dataclass(frozen=True)
class PositionEmbeddings:
    module: str
    max_positions: int
    width: int
    offset: int = 0  # the row that the first token takes

    def forward(self, x: Op, scope: Scope) -> Op:
        num_rows = self.offset + self.max_positions
        table = scope.matrix((self.module,), (num_rows,), self.width, role="table")
        return Embed(Input("positions"), table, self.offset, residual=x)


@dataclass(frozen=True, kw_only=True)
class Decoder(ModelSpec):
    embeddings: str
    embedding_size: int
    embedding_scale: float = 1
    input_layers: Block = ()
    blocks: tuple[Block, ...]
    block_prefix: str  # of the names in a block, with `{}` for its number
    final_norm: Norm | None
    output_layers: Block = ()
    head: str = "lm_head"
    is_head_tied: bool
    is_head_normalized: bool = False  # each of its rows is brought to a length of 1
    logit_scale: float = 1
    logit_soft_cap: float | None = None
    mtp: MtpLayer | None = None
    uses_mtp: bool = False  # or else its tensors are among the ignored ones

    def trace(self, tensors: Tensors) -> dict[str, Graph]:
        scope = Scope(tensors)
        table, head = self._table_and_head(tensors)
        embeddings = _scale(Embed(Input("token_ids"), table), self.embedding_scale)
        x = forward_all(self.input_layers, embeddings, scope)
        for number, block in enumerate(self.blocks):
            x = forward_all(block, x, scope.nested(self.block_prefix.format(number)))
        x = forward_all(self.output_layers, scope.normalize(x, self.final_norm), scope)
        logits = Logits(_scale(x, self.logit_scale), head, self.logit_soft_cap)
        if self.mtp and self.uses_mtp:
            return self.mtp.trace(embeddings, logits, scope)
        return {"decode": Graph.trace(logits=logits)}

    def bind(self, tensors: Tensors) -> Model:
        """A tied head may be stored too."""
        ignored = (*self.ignored, f"{self.head}.weight")
        return ModelSpec.bind(replace(self, ignored=ignored), tensors)

    def _table_and_head(self, tensors: Tensors) -> tuple[Matrix, Matrix]:
        sizes = (self.vocab_size,)
        split = Split("vocabulary", sizes)
        table = Matrix((self.embeddings,), sizes, self.embedding_size, "vocabulary", split)
        head = replace(
            table,
            modules=(self.head,),
            has_unit_rows=self.is_head_normalized,
            input_norm=None if self.output_layers else self.final_norm,
        )
        has_table, has_head = (f"{name}.weight" in tensors for name in (self.embeddings, self.head))
        if self.is_head_tied and has_head and not has_table:
            return head, head  # of two names for one tensor, safetensors keeps either
        # Like transformers, keep a stored head that differs, even if the config ties it.
        if self.is_head_tied and (not has_head or _are_equal(head, table, tensors)):
            table = head = replace(head, modules=table.modules)
        return table, head


def forward_all(layers: Block, x: Op, scope: Scope) -> Op:
    for layer in layers:
        x = layer.forward(x, scope)
    return x


def _scale(x: Op, factor: float) -> Op:
    return x if factor == 1 else Scale(x, factor)


def _are_equal(first: Matrix, second: Matrix, tensors: Tensors) -> bool:
    shapes = dict([*first.shapes(), *second.shapes()])
    tensors.check(shapes, ignored=["*"])
    first_bits, second_bits = (tensors.read(*item).view(np.uint16) for item in shapes.items())
    return np.array_equal(first_bits, second_bits)
