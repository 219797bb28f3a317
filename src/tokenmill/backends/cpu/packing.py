"""Hands matrices to the runtime, which repacks them for its kernels."""

import numpy as np

from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.formats import WeightFormats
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
            if len({part.dtype for part in parts}) > 1:
                parts = [to_float32(part) for part in parts]
            self.packed[matrix] = self._program.pack(
                [part.view(f"u{part.itemsize}") for part in parts],
                [_native.Format[dtype_name_of(part)] for part in parts],
                bias,
                np.abs(norm.read(self._tensors)[0]) if (norm := matrix.input_norm) else _NO_SIZES,
                _native.Format[self._formats.of(matrix)],
                matrix.is_gated,
            )
        return self.packed[matrix]
