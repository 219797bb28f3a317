"""A multi-token-prediction layer: from a hidden state and the next token, the one after that."""

from dataclasses import dataclass

from tokenmill.core.errors import LoadError
from tokenmill.models.graph import Graph
from tokenmill.models.layers.base import Layer, Linear, Scope
from tokenmill.models.ops import Concat, Logits, Op
from tokenmill.models.weights import Norm


class SaveHidden(Op):
    """`rows`, of which the backend keeps a copy until the same graph runs again.

    The "draft" graph need keep only the rows that it samples.
    """

    rows: Op
    is_draft: bool


class LoadHidden(Op):
    """The saved rows that `ForwardBatch.hidden_rows` names."""

    width: int


@dataclass(frozen=True, kw_only=True)
class MtpLayer:
    """It shares the model's embeddings and head, and is repeated for each further token."""

    prefix: str  # of all its names
    embedding_norm: Norm
    hidden_norm: Norm
    projection: str  # from the two, side by side
    block: tuple[Layer, ...]
    block_prefix: str = ""
    final_norm: Norm

    def trace(self, embeddings: Op, logits: Logits, scope: Scope) -> dict[str, Graph]:
        """The model's "decode" graph, which gave `logits`, and this layer's "draft" graph."""
        scope, width = scope.nested(self.prefix), self.hidden_norm.width
        try:
            name = f"{scope.prefix}{self.projection}.weight"
            scope.tensors.check({name: (width, 2 * width)}, ignored=["*"])
        except LoadError:
            raise LoadError(
                f"This checkpoint was saved without its multi-token-prediction layer ({name}). "
                "Leave out --speculative-config, or use the publisher's checkpoint."
            ) from None
        x: Op = Concat(
            scope.normalize(embeddings, self.embedding_norm),
            scope.normalize(LoadHidden(width), self.hidden_norm),
        )
        x = Linear(self.projection, 2 * width, width).forward(x, scope)
        for layer in self.block:
            x = layer.forward(x, scope.nested(self.block_prefix))

        def ending_with(hidden: Op, is_draft: bool) -> Graph:
            saved = SaveHidden(hidden, is_draft)
            return Graph.trace(logits=Logits(saved, logits.head, logits.soft_cap))

        return {
            "decode": ending_with(logits.rows, is_draft=False),
            "draft": ending_with(scope.normalize(x, self.final_norm), is_draft=True),
        }
