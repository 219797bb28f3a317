"""One GPU's weights. They stream from the checkpoint's mapping through one small buffer."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.formats import PackedMatrices
from tokenmill.backends.cuda.sharding import Rank
from tokenmill.backends.formats import FormatPlan
from tokenmill.checkpoints.tensors import DTYPES, Tensor, Tensors, dtype_name_of, to_float32
from tokenmill.models.graph import Model
from tokenmill.models.ops import MixExperts
from tokenmill.models.weights import Matrix, Norm, Scalar, Vector

_CHUNK_WEIGHTS = 2**23

Stack = tuple[Matrix, ...]  # one matrix, or the same one of each expert


class DeviceWeights:
    def __init__(self, gpu: Device, rank: Rank, model: Model) -> None:
        self.shards = {matrix: rank.shard(matrix) for matrix in model.matrices}
        self.matrices: dict[Stack, PackedMatrices] = {}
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
                self._fill(packed, index, matrix, tensors)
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
        stacked = {matrix for stack in stacks for matrix in stack}
        return stacks + [(matrix,) for matrix in self.shards if matrix not in stacked]

    def _allocate(self, stack: Stack, formats: FormatPlan, device: torch.device) -> PackedMatrices:
        matrix, shard = stack[0], self.shards[stack[0]]
        has_bias = matrix.has_bias and not (shard.is_partial and self._rank.index)  # added once
        format, shape = formats.format_of(matrix), (len(stack), *shard.shape)
        return PackedMatrices.allocate(format, shape, device, has_bias, matrix.is_gated)

    def _fill(self, packed: PackedMatrices, index: int, matrix: Matrix, tensors: Tensors) -> None:
        shard, (parts, bias) = self.shards[matrix], matrix.read(tensors)
        stride = 2 if matrix.is_gated else 1
        for number, rows in enumerate(shard.rows):
            place = number if matrix.is_gated else sum(map(len, shard.rows[:number]))
            if packed.bias is not None:
                own_bias = self._upload_floats(bias[rows.start : rows.stop])
                packed.bias[index, place : place + stride * len(rows) : stride] = own_bias
            for chunk in _chunks_of(parts, rows, max(1, _CHUNK_WEIGHTS // matrix.num_columns)):
                outputs = slice(place, place + stride * len(chunk), stride)
                packed.write(index, outputs, self._upload_chunk(chunk, shard.columns))
                place = outputs.stop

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
