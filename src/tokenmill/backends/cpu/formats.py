"""Which format each matrix takes on the CPU, and so how much memory. Needs no extension."""

import itertools
from collections import Counter
from collections.abc import Iterator

from tokenmill.checkpoints.tensors import DTYPES, Tensors
from tokenmill.core.config import ModelConfig
from tokenmill.core.resources import format_bytes
from tokenmill.models.weights import DecoderWeights, Matrix

# GGUF's types that the kernels take as they are.
KEPT_TYPES = ("q8_0", "q4_0", "q4_k")
# Scales included. Some kernel sets need a quarter of a bit less for int8.
_BITS_PER_WEIGHT = {
    **{name: 8.0 * dtype.itemsize for name, dtype in DTYPES.items()},
    **{"int8": 8.5, "int4": 4.5, "q8_0": 8.5, "q4_0": 4.5, "q4_k": 5.0},
}
_BLOCK_ROWS = 64  # a stack can change its format after each so many


class WeightFormats:
    def __init__(self, tensors: Tensors, config: ModelConfig) -> None:
        self.dtype_name = config.forced_dtype or tensors.dtype_name
        self._tensors = tensors
        self._quantization = config.quantization
        self._converts_all = config.quantization != "none" or config.forced_dtype is not None

    def of_converted(self, matrix: Matrix) -> str:
        """The format of those of its modules that are not kept as they are stored."""
        if matrix.role == "router":  # a small error there changes which experts run
            return "float32"
        if matrix.role == "positions":
            return self.dtype_name
        if self._quantization != "none":
            # Errors in the head go straight into the logprobs.
            return "int8" if matrix.role == "vocabulary" else self._quantization
        stored = zip(self._stored_types(matrix), self._kept_modules(matrix), strict=True)
        is_widened = any(name not in DTYPES and not is_kept for name, is_kept in stored)
        return "int8" if is_widened and not self._converts_all else self.dtype_name

    def of_modules(self, matrix: Matrix) -> list[str]:
        stored = zip(self._stored_types(matrix), self._kept_modules(matrix), strict=True)
        return [name if is_kept else self.of_converted(matrix) for name, is_kept in stored]

    def commonest(self, weights: DecoderWeights) -> str:
        if self._quantization != "none":
            return self._quantization
        counts = Counter[str]()
        for _, packed, num_weights in self._modules(weights):
            counts[packed] += num_weights
        return counts.most_common(1)[0][0]

    def total_bytes(self, weights: DecoderWeights) -> int:
        return int(sum(n * _BITS_PER_WEIGHT[packed] for _, packed, n in self._modules(weights)) / 8)

    def describe_widening(self, weights: DecoderWeights) -> str | None:
        """What it costs that some of a file's types have no kernels, unless the user chose so."""
        modules = list(self._modules(weights))
        widened = [
            (stored.upper(), n)
            for stored, packed, n in modules
            if packed == "int8" and stored not in DTYPES
        ]
        if self._converts_all or not widened:
            return None
        import gguf  # only its files have such types

        def stored_bytes(name: str, num_weights: int) -> float:
            block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
            return num_weights / block_weights * block_bytes

        num_widened = sum(n for _, n in widened)
        return (
            f"{num_widened / sum(n for *_, n in modules):.0%} of the weights are "
            f"{' or '.join(sorted({name for name, _ in widened}))}, which is widened to "
            f"int8. They take {format_bytes(num_widened * _BITS_PER_WEIGHT['int8'] / 8)} in place "
            f"of {format_bytes(sum(itertools.starmap(stored_bytes, widened)))}, and decoding reads "
            "that much more. Q8_0, Q4_0 and Q4_K keep about their size."
        )

    def _modules(self, weights: DecoderWeights) -> Iterator[tuple[str, str, int]]:
        """Each one's stored type, packed format and number of weights."""
        for matrix in weights.all():
            if isinstance(matrix, Matrix):
                sizes = [num_rows * matrix.num_columns for num_rows in matrix.num_rows]
                yield from zip(
                    self._stored_types(matrix), self.of_modules(matrix), sizes, strict=True
                )

    def _stored_types(self, matrix: Matrix) -> list[str]:
        return [self._tensors.dtype_name_of(f"{module}.weight") for module in matrix.modules]

    def _kept_modules(self, matrix: Matrix) -> list[bool]:
        stored = self._stored_types(matrix)
        splits_well = not matrix.is_gated and not any(n % _BLOCK_ROWS for n in matrix.num_rows[:-1])
        may_keep = not (self._converts_all or matrix.has_unit_rows or matrix.role == "router") and (
            len(set(stored)) == 1 or splits_well
        )
        return [may_keep and name in KEPT_TYPES for name in stored]
