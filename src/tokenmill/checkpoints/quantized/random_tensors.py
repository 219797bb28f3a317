"""Random weights in the types that a configuration promises, for `inspect` and for benchmarks."""

import fnmatch
import re
import zlib

import numpy as np

from tokenmill.checkpoints.quantized.modules import Pieces, divide_up, join_blocks
from tokenmill.checkpoints.quantized.schemes import Scheme
from tokenmill.checkpoints.tensors import RandomTensors, Shape, Tensor

# Quantizers take the matrices of numbered layers, and leave the routers.
_IN_LAYER = re.compile(r".*\.\d+\..*(?<!\.gate)(?<!\.router)\.weight")
# The bits of about 1/512, and in NVFP4 of 1.
_SCALES = {
    "float32": np.uint32(0x3B000000),
    "bfloat16": np.uint16(0x3B00),
    "float16": np.uint16(0x1800),
    "e8m0": np.uint8(118),
    "e4m3": np.uint8(0x38),
}


class RandomQuantizedTensors(RandomTensors):
    def __init__(self, dtype_name: str, scheme: Scheme, optional_prefix: str) -> None:
        super().__init__("float16" if dtype_name == "float32" else dtype_name)
        self._scheme = scheme
        self._prefix = optional_prefix

    def dtype_name_of(self, name: str) -> str:
        return self._scheme.usual_type.name if self._is_quantized(name) else self.dtype_name

    def read(self, name: str, shape: Shape) -> Tensor:
        if len(shape) != 2 or not self._is_quantized(name):
            return super().read(name, shape)
        kind, (num_rows, num_columns) = self._scheme.usual_type, shape
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        row_bytes = divide_up(num_columns * kind.code_bits, 8)
        noise = generator.integers(0, 256, (num_rows, row_bytes), np.uint8)
        if kind.code_bits == 8:  # of a size up to 16, as an FP8 or as an integer
            noise = noise & 0xD7 if kind.codes == "fp8" else noise % 32 + 112
        groups = 1, divide_up(num_columns, kind.group_size or num_columns)
        pieces = Pieces(
            noise,
            scales=np.full(groups, _SCALES[kind.scales]),
            zeros=np.full(groups, 2 ** (kind.code_bits - 1), np.uint8) if kind.has_zeros else None,
            matrix_scale=np.full(1, 2**-9, np.float32) if kind.codes == "nvfp4" else None,
            column_order=np.random.default_rng(0).permutation(num_columns)
            if kind.is_reordered
            else None,
        )
        return join_blocks(kind, num_columns, pieces)

    def _is_quantized(self, name: str) -> bool:
        module = name.removesuffix(".weight")
        is_skipped = any(
            fnmatch.fnmatchcase(own, pattern)
            for pattern in self._scheme.skipped
            for own in (module, self._prefix + module)
        )
        is_wanted = self._scheme.method != "mxfp4" or ".experts." in name
        return bool(_IN_LAYER.fullmatch(name)) and is_wanted and not is_skipped
