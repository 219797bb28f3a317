"""Which part of a model each of several GPUs holds, and how their results meet."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from tokenmill.backends.compiler import SampledRows
from tokenmill.backends.cuda.kernels.common import divide_up
from tokenmill.core.errors import LoadError
from tokenmill.models.ops import AttentionConfig, Matmul, MatmulHeads, Op, Slice
from tokenmill.models.packed_ops import SelfAttentionConfig
from tokenmill.models.weights import Matrix, Split

Heads = TypeVar("Heads", AttentionConfig, SelfAttentionConfig)


@dataclass(frozen=True)
class Shard:
    """A GPU's part of a matrix."""

    rows: tuple[range, ...]  # a gated matrix has two: the gates, and what they multiply
    columns: range
    is_partial: bool = False  # its products are terms of a sum over the GPUs

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.rows)), len(self.columns)

    def within(self, rows: range) -> "Shard":
        kept = (range(max(own.start, rows.start), min(own.stop, rows.stop)) for own in self.rows)
        return replace(self, rows=tuple(filter(None, kept)))


@dataclass(frozen=True)
class Rank:
    """A GPU's place among those that share a model."""

    index: int = 0
    count: int = 1

    def shard(self, matrix: Matrix) -> Shard:
        num_rows, columns, split = sum(matrix.num_rows), range(matrix.num_columns), matrix.split
        rows = [range(num_rows // 2), range(num_rows // 2, num_rows)]
        rows = rows if matrix.is_gated else [range(num_rows)]
        if split and split.axis == "columns":
            (columns,) = self.shares_of(split)
            return Shard(tuple(rows), columns, is_partial=self.count > 1)
        if split and split.axis == "vocabulary":
            size = divide_up(num_rows, self.count)
            rows = [range(num_rows)[self.index * size : (self.index + 1) * size]]
        elif split:
            rows = self.shares_of(split)
        return Shard(tuple(rows), columns)

    def heads_of(self, num_heads: int) -> range:
        """Where the heads are fewer than the GPUs, several GPUs hold the same one."""
        start = num_heads * self.index // self.count
        return range(start, divide_up(num_heads * (self.index + 1), self.count))

    def narrow(self, config: Heads) -> Heads:
        queries, keys = self.heads_of(config.num_heads), self.heads_of(config.num_kv_heads)
        if isinstance(config, SelfAttentionConfig):
            return replace(config, num_heads=len(queries), num_kv_heads=len(keys))
        slopes = config.alibi_slopes[queries.start : queries.stop]
        return replace(config, num_heads=len(queries), num_kv_heads=len(keys), alibi_slopes=slopes)

    def narrow_op(self, op: Op) -> Op:
        """For the ops that count a whole row's columns or heads, where this GPU has a part."""
        if isinstance(op, MatmulHeads):
            return MatmulHeads(op.rows, self.own_heads(op.matrices), op.num_passed)
        if not isinstance(op, Slice):
            return op
        product = op.rows.rows if isinstance(op.rows, SampledRows) else op.rows
        if not isinstance(product, Matmul):
            return op
        held = self.shard(product.matrix).rows
        start, stop = (
            sum(len(range(own.start, min(own.stop, end))) for own in held)
            for end in (op.start, op.stop)
        )
        return Slice(op.rows, start, stop)

    def own_heads(self, matrices: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        return tuple(matrices[head] for head in self.heads_of(len(matrices)))

    def gather(self, own: torch.Tensor) -> torch.Tensor:
        """[GPU, *own.shape]. Not an all-reduce, whose order of summing depends on the size."""
        distributed = torch.distributed
        everyones = own.new_empty(self.count, *own.shape)
        renamed = getattr(distributed, "all_gather_single", None)
        (renamed or distributed.all_gather_into_tensor)(everyones.flatten(0, 1), own)
        return everyones

    def shares_of(self, split: Split) -> list[range]:
        shares, ends, head_sizes = [], itertools.accumulate(split.parts), split.head_size
        each = head_sizes if isinstance(head_sizes, tuple) else [head_sizes] * len(split.parts)
        for size, end, head_size in zip(split.parts, ends, each, strict=True):
            start, stop = size * self.index // self.count, size * (self.index + 1) // self.count
            if head_size:
                heads = self.heads_of(size // head_size)
                start, stop = heads.start * head_size, heads.stop * head_size
            shares.append(range(end - size + start, end - size + stop))
        return shares


def check_divisible(layers: Sequence[AttentionConfig | SelfAttentionConfig], num_gpus: int) -> None:
    def divides(count: int) -> bool:
        return all(
            layer.num_heads % count == 0
            and (layer.num_kv_heads % count == 0 or count % layer.num_kv_heads == 0)
            for layer in layers
        )

    if not divides(num_gpus):
        first = layers[0]
        sizes = ", ".join(str(n) for n in range(1, first.num_heads + 1) if divides(n))
        raise LoadError(
            f"This model's {first.num_heads} attention heads and {first.num_kv_heads} KV heads "
            f"cannot be split over {num_gpus} GPUs. --tensor-parallel-size can be {sizes}."
        )
