"""Which format each matrix takes on the CPU, and so how much memory. Needs no extension."""

from dataclasses import dataclass

from tokenmill.config import Quantization
from tokenmill.models.weights import DecoderWeights, Matrix

# The integer formats have a 16-bit scale for every 32 weights.
_BITS_PER_WEIGHT = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8.5, "int4": 4.5}


@dataclass(frozen=True)
class WeightFormats:
    dtype_name: str
    quantization: Quantization

    @property
    def name(self) -> str:
        return self.dtype_name if self.quantization == "none" else self.quantization

    def of(self, matrix: Matrix) -> str:
        if matrix.role == "router":  # a small error there changes which experts run
            return "float32"
        if self.quantization == "none" or matrix.role == "positions":
            return self.dtype_name
        # Errors in the head go straight into the logprobs.
        return "int8" if matrix.role == "vocabulary" else self.quantization

    def total_bytes(self, weights: DecoderWeights) -> int:
        matrices = (weight for weight in weights.all() if isinstance(weight, Matrix))
        return int(sum(matrix.size * _BITS_PER_WEIGHT[self.of(matrix)] for matrix in matrices) / 8)
