"""Records the decoder's ops into a native program, packing each weight as it is first used."""

from collections.abc import Callable, Sequence

import numpy as np

from tokenmill.backends.cpu import _native
from tokenmill.checkpoints.tensors import Tensors, dtype_name_of, to_float32
from tokenmill.models.spec import Activation
from tokenmill.models.weights import Matrix, Norm

Value = _native.Value

_NO_SIZES = np.empty(0, np.float32)


class Recorder:
    def __init__(
        self, program: _native.Program, tensors: Tensors, format_of: Callable[[Matrix], str]
    ) -> None:
        self._program = program
        self._tensors = tensors
        self._format_of = format_of
        self.packed: dict[Matrix, _native.Matrix] = {}

    def embed_tokens(self, table: Matrix) -> Value:
        return self._program.embed_tokens(self._pack(table))

    def add_positions(self, rows: Value, table: Matrix) -> Value:
        return self._program.add_positions(rows, self._pack(table))

    def rope_angles(self, frequencies: Sequence[float]) -> Value:
        return self._program.rope_angles(frequencies)

    def norm(self, rows: Value, norm: Norm) -> Value:
        weight, bias = norm.read(self._tensors)
        return self._program.norm(
            rows, weight.tolist(), bias.tolist(), norm.epsilon, norm.kind == "layer"
        )

    def matmul(
        self,
        rows: Value,
        matrix: Matrix,
        activation: Activation = "none",
        residual: Value | None = None,
    ) -> Value:
        packed = self._pack(matrix)
        return self._program.matmul(rows, packed, _native.Activation[activation], residual)

    def attention(
        self,
        qkv: Value,
        angles: Value | None,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        scale: float,
    ) -> Value:
        return self._program.attention(qkv, angles, num_heads, num_kv_heads, head_size, scale)

    def picked_rows(self, rows: Value) -> Value:
        return self._program.picked_rows(rows)

    def sample(self, rows: Value, head: Matrix) -> None:
        self._program.sample(rows, self._pack(head))

    def _pack(self, matrix: Matrix) -> _native.Matrix:
        if matrix not in self.packed:
            parts, bias = matrix.read(self._tensors)
            if len({part.dtype for part in parts}) > 1:
                parts = [to_float32(part) for part in parts]
            self.packed[matrix] = self._program.pack(
                [part.view(f"u{part.itemsize}") for part in parts],
                _native.Format[dtype_name_of(parts[0])],
                bias,
                np.abs(norm.read(self._tensors)[0]) if (norm := matrix.input_norm) else _NO_SIZES,
                _native.Format[self._format_of(matrix)],
                matrix.is_gated,
            )
        return self.packed[matrix]
