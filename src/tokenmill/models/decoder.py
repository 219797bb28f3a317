"""The forward pass of every family."""

from dataclasses import dataclass
from typing import Generic

from tokenmill.models.ops import Ops, Rows
from tokenmill.models.spec import DecoderSpec
from tokenmill.models.weights import DecoderWeights, LayerWeights, Matrix, Norm


def forward(ops: Ops[Rows], spec: DecoderSpec, weights: DecoderWeights) -> None:
    blocks = _Blocks(ops, spec)
    hidden = blocks.embed(weights)
    ropes = dict.fromkeys(attention.rope for attention in spec.attention)
    angles = {rope: ops.rope_angles(rope) if rope else None for rope in ropes}

    for layer, attention in zip(weights.layers, spec.attention, strict=True):
        qkv = ops.matmul(blocks.enter(hidden, layer.attention_norm), layer.qkv)
        attended = ops.attention(qkv, angles[attention.rope], attention, layer.head_norms)
        if layer is weights.layers[-1]:
            # The cache is written, so the other rows have nothing left to contribute.
            attended, hidden = ops.picked_rows(attended), ops.picked_rows(hidden)
        hidden = blocks.add(hidden, attended, layer.attention_output, layer.attention_output_norm)
        hidden = blocks.leave(hidden, layer.attention_norm)
        hidden = blocks.feed_forward(hidden, layer)

    if weights.final_norm:
        hidden = ops.norm(hidden, weights.final_norm)
    if weights.embeddings_output:
        hidden = ops.matmul(hidden, weights.embeddings_output)
    ops.sample(blocks.scale(hidden, spec.logit_scale), weights.head, spec.logit_soft_cap)


@dataclass(frozen=True)
class _Blocks(Generic[Rows]):
    """The parts in which families differ. An option that is off costs no op."""

    ops: Ops[Rows]
    spec: DecoderSpec

    def embed(self, weights: DecoderWeights) -> Rows:
        hidden = self.scale(self.ops.embed_tokens(weights.embeddings), self.spec.embedding_scale)
        if weights.embeddings_input:
            hidden = self.ops.matmul(hidden, weights.embeddings_input)
        if table := weights.position_embeddings:
            hidden = self.ops.add_positions(hidden, table, self.spec.position_offset)
        return hidden

    def feed_forward(self, hidden: Rows, layer: LayerWeights) -> Rows:
        ops, activation = self.ops, self.spec.activation
        rows = self.enter(hidden, layer.mlp_norm)
        if layer.mlp:
            expanded = ops.matmul(rows, layer.mlp.input, activation)
            hidden = self.add(hidden, expanded, layer.mlp.output, layer.mlp_output_norm)
        if layer.experts:
            logits = ops.matmul(rows, layer.experts.router)
            hidden = ops.mix_experts(rows, logits, layer.experts, activation, hidden)
        return self.leave(hidden, layer.mlp_norm)

    def enter(self, hidden: Rows, norm: Norm) -> Rows:
        return hidden if self.spec.norms_follow_residual else self.ops.norm(hidden, norm)

    def leave(self, hidden: Rows, norm: Norm) -> Rows:
        return self.ops.norm(hidden, norm) if self.spec.norms_follow_residual else hidden

    def add(self, hidden: Rows, rows: Rows, matrix: Matrix, norm: Norm | None) -> Rows:
        """Adds a block's last product to the residual stream."""
        if norm is None and self.spec.residual_scale == 1:
            return self.ops.matmul(rows, matrix, residual=hidden)
        rows = self.ops.matmul(rows, matrix)
        rows = self.ops.norm(rows, norm) if norm else rows
        return self.ops.scale(rows, self.spec.residual_scale, residual=hidden)

    def scale(self, rows: Rows, factor: float) -> Rows:
        return rows if factor == 1 else self.ops.scale(rows, factor)
