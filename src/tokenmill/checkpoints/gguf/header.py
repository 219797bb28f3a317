"""The metadata and the list of tensors that a GGUF file starts with.

`gguf.GGUFReader` makes arrays for each string, which takes seconds for a vocabulary, and it needs
the whole file. This reads only the header, from any stream.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np

from tokenmill.checkpoints.folder import damaged, open_file
from tokenmill.checkpoints.tensors import DTYPES, Shape, Tensor, block_dtype, map_tensor
from tokenmill.core.errors import LoadError
from tokenmill.core.resources import format_bytes

_MAX_HEADER_BYTES = 2**27  # the largest vocabularies take a tenth of it
_VALUE = gguf.GGUFValueType
_STRUCT_CODES = {
    _VALUE.UINT8: "B",
    _VALUE.INT8: "b",
    _VALUE.UINT16: "H",
    _VALUE.INT16: "h",
    _VALUE.UINT32: "I",
    _VALUE.INT32: "i",
    _VALUE.UINT64: "Q",
    _VALUE.INT64: "q",
    _VALUE.FLOAT32: "f",
    _VALUE.FLOAT64: "d",
    _VALUE.BOOL: "?",
}
_FLOAT_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset_bytes: int
    shape: Shape  # outermost first, as in numpy
    kind: gguf.GGMLQuantizationType

    @property
    def dtype_name(self) -> str:
        return _FLOAT_NAMES.get(self.kind.name, self.kind.name.lower())

    @property
    def num_bytes(self) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        return int(math.prod(self.shape) // block_weights * block_bytes)

    def map(self) -> Tensor:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        dtype = DTYPES.get(self.dtype_name, block_dtype(self.dtype_name, block_bytes))
        shape = (*self.shape[:-1], self.shape[-1] // block_weights)
        return map_tensor(self.path, dtype, self.offset_bytes, shape)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    with open_file(path) as file:
        header = parse_header(file, path)
    needed = max((t.offset_bytes + t.num_bytes for t in header.tensors.values()), default=0)
    if (size := path.stat().st_size) < needed:
        raise damaged(path, f"it ends after {format_bytes(size)} of {format_bytes(needed)}")
    return header


def parse_header(stream: IO[bytes], path: Path) -> Header:
    reader = _Reader(stream)
    try:
        if reader.take(4) != b"GGUF":
            raise ValueError("it does not start as a GGUF file does")
        version, num_tensors, num_values = reader.unpack("IQQ")
        if version not in (2, 3):
            raise LoadError(
                f"{path} is in GGUF version {version}, and only little-endian files of versions 2 "
                "and 3 are read. Convert the model again."
            )
        metadata = {reader.string(): reader.value() for _ in range(num_values)}
        listed = {reader.string(): reader.tensor() for _ in range(num_tensors)}
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0:
            raise ValueError(f"its alignment is {alignment!r}")
    except ValueError as error:
        raise damaged(path, error) from error
    start = reader.position + -reader.position % alignment
    tensors = {}
    for name, (shape, code, offset_bytes) in listed.items():
        if code not in gguf.GGML_QUANT_SIZES:
            raise LoadError(
                f"{path} stores {name} in type {code}, which the gguf package does not know. "
                "Upgrade that package, or choose another quantization, such as Q4_K_M."
            )
        kind = gguf.GGMLQuantizationType(code)
        if not shape or 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise damaged(path, f"the rows of {name} are not made of whole blocks")
        tensors[name] = StoredTensor(path, start + offset_bytes, shape, kind)
    return Header(metadata, tensors)


class _Reader:
    """Raises ValueError for a header that is cut short or makes no sense."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._read = stream.read
        self.position = 0

    def take(self, num_bytes: int) -> bytes:
        self.position += num_bytes
        if self.position > _MAX_HEADER_BYTES:
            raise ValueError(f"its header is larger than {format_bytes(_MAX_HEADER_BYTES)}")
        if len(taken := self._read(num_bytes)) < num_bytes:
            raise ValueError("it ends inside its header")
        return taken

    def unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        return (
            self._values(*self.unpack("IQ")) if kind == _VALUE.ARRAY else self._values(kind, 1)[0]
        )

    def tensor(self) -> tuple[Shape, int, int]:
        (num_dimensions,) = self.unpack("I")
        shape = tuple(reversed(self._values(_VALUE.UINT64, num_dimensions)))
        code, offset_bytes = self.unpack("IQ")
        return shape, code, offset_bytes

    def _values(self, kind: Any, count: int) -> list[Any]:
        if kind == _VALUE.STRING:
            return [self.string() for _ in range(count)]
        if kind not in _STRUCT_CODES:
            raise ValueError(f"it holds a value of the unknown type {kind}")
        dtype = np.dtype(f"<{_STRUCT_CODES[kind]}")
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())
