"""Per-layer embeddings: each token brings a short vector of its own to every layer."""

from dataclasses import dataclass, replace

from tokenmill.models.layers.base import Linear, Scope
from tokenmill.models.ops import Activation, Embed, Input, Matmul, Multiply, Op, Scale, Slice
from tokenmill.models.weights import Norm, Split


@dataclass(frozen=True, kw_only=True)
class PerLayerInputs:
    """Leaves all the layers' vectors, side by side, for `PerLayerGate`. The stream passes by."""

    hidden_size: int
    vocab_size: int
    num_layers: int
    norm: Norm  # as wide as one layer's vector

    def forward(self, x: Op, scope: Scope) -> Op:
        width, rows = self.num_layers * self.norm.width, (self.vocab_size,)
        split = Split("vocabulary", rows)
        table = scope.matrix(("embed_tokens_per_layer",), rows, width, role="mapped", split=split)
        projected = Linear("per_layer_model_projection", self.hidden_size, width).forward(x, scope)
        # This stands for dividing the projection by the root of its depth.
        norm = replace(self.norm, epsilon=self.norm.epsilon * self.hidden_size)
        embedded = Embed(Input("token_ids"), table)
        total = Scale(embedded, self.norm.width**0.5, residual=scope.normalize(projected, norm))
        scope.shared[PerLayerInputs] = Scale(total, 0.5**0.5)
        return x


@dataclass(frozen=True, kw_only=True)
class PerLayerGate:
    """projection(activation(gate(x)) * this layer's vector)."""

    hidden_size: int
    size: int
    layer: int
    activation: Activation

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        start = self.layer * self.size
        own = Slice(scope.shared[PerLayerInputs], start, start + self.size)
        gates = Linear("per_layer_input_gate", self.hidden_size, self.size).forward(x, scope)
        projection = scope.matrix(("per_layer_projection",), (self.hidden_size,), self.size)
        return Matmul(Multiply(own, gates, self.activation), projection, residual=residual)
