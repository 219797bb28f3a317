"""What the ops of models/packed_ops.py compute, for a whole batch at once."""

import itertools
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.base import Floats, PackedBatch
from tokenmill.backends.reference.ops import ReferenceOps
from tokenmill.checkpoints.tensors import Tensor, Tensors
from tokenmill.models.graph import Graph
from tokenmill.models.packed_ops import Bounds, Pooling, RelativeBias, SelfAttentionConfig
from tokenmill.models.rope import Rope
from tokenmill.models.weights import Norm


def encode(graph: Graph, tensors: Tensors, batch: PackedBatch) -> Floats:
    ops = _PackedOps(tensors, batch.positions, {}, {}, batch=batch)
    ids = {key: getattr(batch, key) for key in ("token_ids", "positions", "token_types")}
    return np.asarray(graph.run(ops, **ids)["rows"], np.float32)


@dataclass(frozen=True, kw_only=True)
class _PackedOps(ReferenceOps):
    batch: PackedBatch

    def input_rows(self, index: int, width: int) -> Tensor:
        return self.batch.rows[index]

    def clamp(self, rows: Tensor, bounds: Bounds) -> Tensor:
        return rows.clip(*bounds.read(self.tensors))

    def rope_angles(self, rope: Rope) -> Tensor:
        angles = np.outer(self.positions.astype(np.float32), np.array(rope.frequencies, np.float32))
        return np.hstack([rope.magnitude * np.cos(angles), rope.magnitude * np.sin(angles)])

    def self_attend(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        config: SelfAttentionConfig,
        head_norms: tuple[Norm, Norm] | None,
        bias: RelativeBias | None,
    ) -> Tensor:
        heads = qkv.reshape(len(qkv), -1, config.head_size).transpose(1, 0, 2)  # [head, row, size]
        queries, keys, values = np.split(heads, [config.num_heads, -config.num_kv_heads])
        if head_norms:
            queries, keys = map(self.normalize, (queries, keys), head_norms)
        if angles is not None:
            queries, keys = (_rotate(x, angles, config.has_adjacent_pairs) for x in (queries, keys))
        keys, values = (x.repeat(len(queries) // len(keys), 0) for x in (keys, values))

        results = []
        starts = self.batch.segment_starts if config.is_segmented else self.batch.row_starts
        for start, end in itertools.pairwise(starts):
            back = np.subtract.outer(np.arange(start, end), np.arange(start, end))
            scores = queries[:, start:end] @ keys[:, start:end].transpose(0, 2, 1) * config.scale
            if bias:
                by_distance = bias.read(self.tensors).reshape(bias.width, -1)
                scores += by_distance[:, back + bias.max_length - 1]
            reach = end if config.reach is None else config.reach
            scores[:, (back > reach) | (-back > (0 if config.is_causal else reach))] = -np.inf
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            results.append(weights / weights.sum(-1, keepdims=True) @ values[:, start:end])
        return np.concatenate(results, 1).transpose(1, 0, 2).reshape(len(qkv), -1)

    def pool(self, rows: Tensor, modes: tuple[Pooling, ...]) -> Tensor:
        pooled = []
        sequences = np.split(rows, self.batch.row_starts[1:-1])
        for whole, skipped in itertools.zip_longest(sequences, self.batch.num_unpooled):
            own, weights = whole[skipped:], np.arange(1, len(whole) + 1)[skipped:]
            results = {
                "first": own[0],
                "last": own[-1],
                "max": own.max(0),
                "mean": own.mean(0),
                "mean_sqrt_len": own.sum(0) / len(own) ** 0.5,
                "weighted_mean": np.average(own, 0, weights),
            }
            pooled.append(np.concatenate([results[mode] for mode in modes]))
        return np.array(pooled, np.float32)


def _rotate(heads: Tensor, angles: Tensor, has_adjacent_pairs: bool) -> Tensor:
    cosines, sines = np.split(angles, 2, axis=1)
    pairs = np.arange(cosines.shape[1])
    i, j = (2 * pairs, 2 * pairs + 1) if has_adjacent_pairs else (pairs, pairs + len(pairs))
    rotated = heads.copy()
    rotated[..., i] = heads[..., i] * cosines - heads[..., j] * sines
    rotated[..., j] = heads[..., j] * cosines + heads[..., i] * sines
    return rotated
