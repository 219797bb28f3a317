"""Hands matrices to the runtime, which repacks them for its kernels."""

import numpy as np

from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.formats import KEPT_TYPES, WeightFormats
from tokenmill.checkpoints.tensors import Tensors, dtype_name_of, to_float32
from tokenmill.models.weights import Matrix

_NO_SIZES = np.empty(0, np.float32)


class Packer:
    def __init__(self, program: _native.Program, tensors: Tensors, formats: WeightFormats) -> None:
        self._program = program
        self._tensors = tensors
        self._formats = formats
        self.packed: dict[Matrix, _native.Matrix] = {}

    def pack(self, matrix: Matrix) -> _native.Matrix:
        if matrix not in self.packed:
            parts, bias = matrix.read(self._tensors)
            is_uniform = len({part.dtype for part in parts}) == 1
            parts = [
                part
                if format in KEPT_TYPES or (is_uniform and not part.dtype.names)
                else to_float32(part)
                for part, format in zip(parts, self._formats.of_modules(matrix), strict=True)
            ]
            self.packed[matrix] = self._program.pack(
                [part.view("u1" if part.dtype.names else f"u{part.itemsize}") for part in parts],
                [_native.Format[dtype_name_of(part)] for part in parts],
                bias,
                np.abs(norm.read(self._tensors)[0]) if (norm := matrix.input_norm) else _NO_SIZES,
                _native.Format[self._formats.of_converted(matrix)],
                matrix.is_gated,
            )
        return self.packed[matrix]
