"""The forward pass of every family."""

from tokenmill.models.ops import Ops, Rows
from tokenmill.models.spec import DecoderSpec
from tokenmill.models.weights import DecoderWeights


def forward(ops: Ops[Rows], spec: DecoderSpec, weights: DecoderWeights) -> None:
    hidden = ops.embed_tokens(weights.embeddings)
    if weights.position_embeddings:
        hidden = ops.add_positions(hidden, weights.position_embeddings)
    angles = ops.rope_angles(spec.rope_frequencies) if spec.rope_frequencies else None

    for layer, scale in zip(weights.layers, spec.attention_scales, strict=True):
        qkv = ops.matmul(ops.norm(hidden, layer.attention_norm), layer.qkv)
        attended = ops.attention(
            qkv, angles, spec.num_heads, spec.num_kv_heads, spec.head_size, scale
        )
        if layer is weights.layers[-1]:
            # The cache is written, so the other rows have nothing left to contribute.
            attended, hidden = ops.picked_rows(attended), ops.picked_rows(hidden)
        hidden = ops.matmul(attended, layer.attention_output, residual=hidden)

        expanded = ops.matmul(ops.norm(hidden, layer.mlp_norm), layer.mlp_input, spec.activation)
        hidden = ops.matmul(expanded, layer.mlp_output, residual=hidden)

    ops.sample(ops.norm(hidden, weights.final_norm), weights.head)
