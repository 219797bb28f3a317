"""One GPU's weights. They stream from the checkpoint's mapping through one small buffer."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.formats import MixedMatrices, PackedMatrices
from tokenmill.backends.cuda.kernels.stored import Window
from tokenmill.backends.cuda.sharding import Rank, Shard
from tokenmill.backends.formats import FormatPlan
from tokenmill.checkpoints.blocks import find_block_type
from tokenmill.checkpoints.tensors import (
    DTYPES,
    Tensor,
    Tensors,
    bytes_of,
    columns_of,
    dtype_name_of,
    to_float32,
)
from tokenmill.models.graph import Model
from tokenmill.models.ops import MatmulHeads, MixExperts
from tokenmill.models.weights import Matrix, Norm, Scalar, Vector

_CHUNK_WEIGHTS = 2**23

Stack = tuple[Matrix, ...]  # one matrix, or the same one of each expert or head


class DeviceWeights:
    def __init__(self, gpu: Device, rank: Rank, model: Model) -> None:
        self.shards = {matrix: rank.shard(matrix) for matrix in model.matrices}
        self.matrices: dict[Stack, PackedMatrices | MixedMatrices] = {}
        self.norms: dict[Norm, tuple[torch.Tensor, torch.Tensor | None]] = {}  # weight and bias
        self.vectors: dict[Vector, torch.Tensor] = {}
        self.scalars: dict[Scalar, float] = {}
        self._constants: dict[tuple[float, ...], torch.Tensor] = {}
        self._column_ids: dict[tuple[Matrix, tuple[range, ...]], torch.Tensor] = {}
        self._gpu = gpu
        self._rank = rank
        self._model = model

    def constant(self, values: tuple[float, ...]) -> torch.Tensor:
        """Uploaded during the warm-up, which is before any graph is recorded."""
        if values not in self._constants:
            self._constants[values] = self._upload_floats(values)
        return self._constants[values]

    def column_ids(self, matrix: Matrix, columns: tuple[range, ...]) -> torch.Tensor:
        """Where in this GPU's part of a product those columns are. Uploaded as a constant is."""
        if (matrix, columns) not in self._column_ids:
            own, wanted = np.concatenate(self.shards[matrix].rows), np.concatenate(columns)
            ids = np.searchsorted(own, wanted[np.isin(wanted, own)])
            self._column_ids[matrix, columns] = torch.from_numpy(ids).to(self._gpu.device)
        return self._column_ids[matrix, columns]

    def table(self, matrix: Matrix) -> PackedMatrices:
        """An embedding, which is one module."""
        packed = self.matrices[matrix,]
        assert isinstance(packed, PackedMatrices)
        return packed

    def bytes_needed(self, formats: FormatPlan) -> int:
        nowhere = torch.device("meta")
        return sum(self._allocate(s, formats, nowhere).num_bytes for s in self._list_stacks())

    def bytes_read_per_token(self) -> int:
        shares = self._model.shares_read_per_token()
        return round(sum(shares[s[0]] * packed.num_bytes for s, packed in self.matrices.items()))

    def load(self, tensors: Tensors, formats: FormatPlan) -> None:
        for stack in self._list_stacks():
            packed = self.matrices[stack] = self._allocate(stack, formats, self._gpu.device)
            for index, matrix in enumerate(stack):
                self._fill(packed, index, matrix, tensors, formats)
        for weight in self._model.weights:
            if isinstance(weight, Norm):
                scale, bias = map(self._upload_floats, weight.read(tensors))
                self.norms[weight] = scale, bias if len(bias) else None
            elif isinstance(weight, Scalar):
                self.scalars[weight] = weight.read(tensors).item()
            elif isinstance(weight, Vector):
                self.vectors[weight] = self._upload_floats(weight.read(tensors))

    def _list_stacks(self) -> list[Stack]:
        experts = dict.fromkeys(op.experts for op in self._model.ops if isinstance(op, MixExperts))
        stacks = [stack for own in experts for stack in (own.inputs, own.outputs)]
        heads = dict.fromkeys(op.matrices for op in self._model.ops if isinstance(op, MatmulHeads))
        stacked = {matrix for stack in (*stacks, *heads) for matrix in stack}
        stacks += map(self._rank.own_heads, heads)
        return stacks + [(matrix,) for matrix in self.shards if matrix not in stacked]

    def _divide(self, matrix: Matrix, formats: FormatPlan) -> list[tuple[str, Shard]]:
        """This GPU's shard, in as few pieces as have one layout each, and their formats."""
        shard, modules = self.shards[matrix], formats.modules[matrix]
        pieces: list[tuple[str, range]] = []
        ends = itertools.accumulate(matrix.num_rows)
        for module, size, end in zip(modules, matrix.num_rows, ends, strict=True):
            block_type = find_block_type(module.loaded)
            joins = pieces and pieces[-1][0] == module.loaded
            is_apart = block_type and block_type.is_reordered
            start = pieces.pop()[1].start if joins and not is_apart else end - size
            pieces.append((module.loaded, range(start, end)))
        if len(pieces) == 1:
            return [(pieces[0][0], shard)]
        return [(format, shard.within(rows)) for format, rows in pieces]

    def _allocate(
        self, stack: Stack, formats: FormatPlan, device: torch.device
    ) -> PackedMatrices | MixedMatrices:
        matrix, shard = stack[0], self.shards[stack[0]]
        has_bias = matrix.has_bias and not (shard.is_partial and self._rank.index)  # added once
        pieces, window = self._divide(matrix, formats), Window(shard.columns, matrix.num_columns)
        is_gated = matrix.is_gated and len(pieces) == 1
        parts = tuple(
            PackedMatrices.allocate(
                format, (len(stack), *own.shape), device, has_bias, is_gated, window
            )
            for format, own in pieces
        )
        return parts[0] if len(parts) == 1 else MixedMatrices(parts, matrix.is_gated)

    def _fill(
        self,
        whole: PackedMatrices | MixedMatrices,
        index: int,
        matrix: Matrix,
        tensors: Tensors,
        formats: FormatPlan,
    ) -> None:
        parts, bias = matrix.read(tensors)
        pieces = whole.parts if isinstance(whole, MixedMatrices) else [whole]
        for packed, (_, shard) in zip(pieces, self._divide(matrix, formats), strict=True):
            stride = 2 if packed.is_gated else 1
            for number, rows in enumerate(shard.rows):
                place = number if packed.is_gated else sum(map(len, shard.rows[:number]))
                if packed.bias is not None:
                    own_bias = self._upload_floats(bias[rows.start : rows.stop])
                    packed.bias[index, place : place + stride * len(rows) : stride] = own_bias
                for chunk in _chunks_of(parts, rows, max(1, _CHUNK_WEIGHTS // matrix.num_columns)):
                    outputs = slice(place, place + stride * len(chunk), stride)
                    self._write(packed, index, outputs, chunk, shard.columns)
                    place = outputs.stop

    def _write(
        self, packed: PackedMatrices, index: int, outputs: slice, chunk: Tensor, columns: range
    ) -> None:
        if stored := packed.stored:
            blocks = bytes_of(chunk)
            staged = self._gpu.host_buffer(blocks.shape, torch.uint8)
            staged.numpy()[...] = blocks
            held = columns_of(chunk, stored.block_type.num_columns)
            stored.write(index, outputs, staged.to(self._gpu.device), held)
        else:
            packed.write(index, outputs, self._upload_chunk(chunk, columns))

    def _upload_chunk(self, chunk: Tensor, columns: range) -> torch.Tensor:
        if dtype_name_of(chunk) not in DTYPES:
            chunk = to_float32(chunk)
        chunk = chunk[:, columns.start : columns.stop]
        staged = self._gpu.host_buffer(chunk.shape, getattr(torch, dtype_name_of(chunk)))
        staged.view(torch.uint8).numpy().view(chunk.dtype)[...] = chunk
        return staged.to(self._gpu.device)

    def _upload_floats(self, values: Tensor | Sequence[float]) -> torch.Tensor:
        return torch.from_numpy(np.array(values, np.float32)).to(self._gpu.device)


def _chunks_of(parts: Sequence[Tensor], rows: range, max_rows: int) -> Iterator[Tensor]:
    """`rows` of the stacked parts."""
    first = 0
    for part in parts:
        own = part[max(rows.start - first, 0) : max(rows.stop - first, 0)]
        yield from (own[start : start + max_rows] for start in range(0, len(own), max_rows))
        first += len(part)
