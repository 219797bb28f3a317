"""Which part of a model each of several GPUs holds, and how their results meet."""

from dataclasses import dataclass, replace

import torch

from tokenmill.backends.cuda.kernels.common import divide_up
from tokenmill.core.errors import LoadError
from tokenmill.models.spec import Attention, DecoderSpec
from tokenmill.models.weights import DecoderWeights, Matrix


@dataclass(frozen=True)
class Shard:
    """A GPU's part of a matrix."""

    rows: tuple[range, ...]  # a gated matrix has two: the gates, and what they multiply
    columns: range
    is_partial: bool = False  # its products are terms of a sum over the GPUs

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.rows)), len(self.columns)


@dataclass(frozen=True)
class Rank:
    """A GPU's place among those that share a model."""

    index: int = 0
    count: int = 1

    def share_of(self, size: int) -> range:
        return range(size * self.index // self.count, size * (self.index + 1) // self.count)

    def heads_of(self, attention: Attention) -> tuple[range, range]:
        """Query heads and KV heads. Where the latter are fewer than the GPUs, GPUs share one."""
        queries = self.share_of(attention.num_heads)
        group = attention.num_heads // attention.num_kv_heads
        return queries, range(queries.start // group, divide_up(queries.stop, group))

    def narrow(self, attention: Attention) -> Attention:
        queries, keys = self.heads_of(attention)
        slopes = attention.alibi_slopes[queries.start : queries.stop]
        return replace(
            attention, num_heads=len(queries), num_kv_heads=len(keys), alibi_slopes=slopes
        )

    def gather(self, own: torch.Tensor) -> torch.Tensor:
        """[GPU, *own.shape]. Not an all-reduce, whose order of summing depends on the size."""
        distributed = torch.distributed
        everyones = own.new_empty(self.count, *own.shape)
        renamed = getattr(distributed, "all_gather_single", None)
        (renamed or distributed.all_gather_into_tensor)(everyones.flatten(0, 1), own)
        return everyones


def check_divisible(spec: DecoderSpec, num_gpus: int) -> None:
    def divides(count: int) -> bool:
        return all(
            layer.num_heads % count == 0
            and (layer.num_kv_heads % count == 0 or count % layer.num_kv_heads == 0)
            for layer in spec.attention
        )

    if not divides(num_gpus):
        first = spec.attention[0]
        sizes = ", ".join(str(n) for n in range(1, first.num_heads + 1) if divides(n))
        raise LoadError(
            f"This model's {first.num_heads} attention heads and {first.num_kv_heads} KV heads "
            f"cannot be split over {num_gpus} GPUs. --tensor-parallel-size can be {sizes}."
        )


def plan_shards(spec: DecoderSpec, weights: DecoderWeights, rank: Rank) -> dict[Matrix, Shard]:
    """Heads, MLPs' and experts' inner widths, and the vocabulary are split. The rest is copied."""
    shards = {}

    def split_rows(matrix: Matrix, *rows: range) -> None:
        shards[matrix] = Shard(rows, range(matrix.num_columns))

    def split_columns(matrix: Matrix, columns: range) -> None:
        shards[matrix] = Shard((range(sum(matrix.num_rows)),), columns, rank.count > 1)

    for weight in weights.all():
        if isinstance(weight, Matrix):
            split_rows(weight, range(sum(weight.num_rows)))
    size = divide_up(spec.vocab_size, rank.count)  # equal, so that the logits can be gathered
    for table in (weights.embeddings, weights.head):
        split_rows(table, range(spec.vocab_size)[rank.index * size : (rank.index + 1) * size])

    for layer, attention in zip(weights.layers, spec.attention, strict=True):
        queries, keys = rank.heads_of(attention)
        size, first_key = attention.head_size, attention.num_heads
        parts = (queries, 0), (keys, first_key), (keys, first_key + attention.num_kv_heads)
        rows = [
            range((first + own.start) * size, (first + own.stop) * size) for own, first in parts
        ]
        split_rows(layer.qkv, *rows)
        split_columns(layer.attention_output, rows[0])
        for mlp in filter(None, [layer.mlp, *(layer.experts.mlps if layer.experts else ())]):
            width = mlp.output.num_columns
            inner = rank.share_of(width)
            gated = range(width + inner.start, width + inner.stop)
            split_rows(mlp.input, *((inner, gated) if mlp.input.is_gated else (inner,)))
            split_columns(mlp.output, inner)
    return shards
