"""Named tensors: stored ones, or random ones for benchmarks."""

import fnmatch
import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import LoadError
from tokenmill.core.resources import usable_cores

# A quantized matrix is [rows, blocks per row] of a `block_dtype`, so its rows move like any others.
Tensor = NDArray[Any]
Shape = tuple[int, ...]

# numpy has no bfloat16, so such a tensor holds its bits, in a field that names the type.
DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype([("bfloat16", np.uint16)]),
}
_ROWS_PER_TASK = 256


def block_dtype(name: str, num_bytes: int) -> np.dtype[Any]:
    """One block of a GGUF type, such as "q4_k", with its bytes as the file has them."""
    return np.dtype([(name, np.uint8, (num_bytes,))])


def dtype_name_of(tensor: Tensor) -> str:
    return str(tensor.dtype.names[0] if tensor.dtype.names else tensor.dtype.name)


def to_float32(tensor: Tensor) -> Tensor:
    if dtype_name_of(tensor) == "bfloat16":
        return (tensor["bfloat16"].astype(np.uint32) << 16).view(np.float32)
    return _dequantize(tensor) if tensor.dtype.names else tensor.astype(np.float32)


def _dequantize(blocks: Tensor) -> Tensor:
    import gguf  # only a GGUF file has blocks

    kind = gguf.GGMLQuantizationType[dtype_name_of(blocks).upper()]
    rows = blocks.reshape(-1, blocks.shape[-1])
    values = np.empty((len(rows), rows.shape[1] * gguf.GGML_QUANT_SIZES[kind][0]), np.float32)

    def fill(first: int) -> None:
        span = slice(first, first + _ROWS_PER_TASK)
        values[span] = gguf.dequantize(np.ascontiguousarray(rows[span]).view(np.uint8), kind)

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(fill, range(0, len(rows), _ROWS_PER_TASK)))
    return values.reshape(*blocks.shape[:-1], -1)


def map_tensor(path: Path, dtype: np.dtype[Any], offset_bytes: int, shape: Shape) -> Tensor:
    """Its memory is given back when the array is dropped."""
    # Given a Path, numpy resolves its links each time, which costs more than the mapping.
    return np.asarray(np.memmap(str(path), dtype, "r", offset_bytes, shape))


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    @property
    def dtype_name(self) -> str:
        """The floating type that most weights have; float16 if most are quantized."""

    def dtype_name_of(self, name: str) -> str:
        """The type of the array that `read` gives."""

    def check(self, shapes: dict[str, Shape], ignored: Collection[str]) -> None:
        """Raises LoadError unless there are just these tensors, and some that match `ignored`."""

    def read(self, name: str, shape: Shape) -> Tensor: ...


@dataclass(frozen=True)
class Entry:
    shape: Shape  # in weights, not blocks
    dtype_name: str
    read: Callable[[], Tensor] | None  # None for a type that cannot be read


class StoredTensors:
    def __init__(self, origin: Path, entries: Mapping[str, Entry], optional_prefix: str) -> None:
        self._origin = origin
        for part in optional_prefix.split(".")[:-1]:
            entries = {name.removeprefix(f"{part}."): entry for name, entry in entries.items()}
        self._entries = entries

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def dtype_name(self) -> str:
        counts = Counter[str]()
        for entry in self._entries.values():
            if entry.read and len(entry.shape) == 2:
                counts[entry.dtype_name] += math.prod(entry.shape)
        ((commonest, _),) = counts.most_common(1)
        return commonest if commonest in DTYPES else "float16"

    def dtype_name_of(self, name: str) -> str:
        return self._entries[name].dtype_name

    def check(self, shapes: dict[str, Shape], ignored: Collection[str]) -> None:
        for name, shape in shapes.items():
            entry = self._entries.get(name)
            if entry is None:
                raise self._mismatch(f"lack the tensor {name}")
            if entry.read is None:
                raise LoadError(
                    f"The tensor {name} is stored as {entry.dtype_name}. Use a checkpoint in "
                    "bfloat16, float16 or float32, with --quantization to make it smaller."
                )
            if entry.shape != shape:
                raise self._mismatch(f"give {name} the shape {entry.shape} instead of {shape}")
        for name in self._entries:
            if name not in shapes and not any(fnmatch.fnmatchcase(name, glob) for glob in ignored):
                raise self._mismatch(f"hold a tensor {name} that the model has no use for")

    def read(self, name: str, shape: Shape) -> Tensor:
        read = self._entries[name].read
        assert read, "`check` refuses such a tensor"
        return read()

    def _mismatch(self, fault: str) -> LoadError:
        return LoadError(
            f"The weights in {self._origin} {fault}. They do not match the model's configuration: "
            "download or save the checkpoint again."
        )


class RandomTensors:
    """The same weights every time, at a size that keeps activations finite."""

    def __init__(self, dtype_name: str) -> None:
        self.dtype_name = dtype_name

    def __contains__(self, name: str) -> bool:
        return False

    def dtype_name_of(self, name: str) -> str:
        return self.dtype_name

    def check(self, shapes: dict[str, Shape], ignored: Collection[str]) -> None:
        """Any shape can be made."""

    def read(self, name: str, shape: Shape) -> Tensor:
        if len(shape) == 1:
            return np.full(shape, 0 if name.endswith("bias") else 1, np.float32)
        # Rows are overlapping windows on one short run of noise, so no size takes long to make.
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        noise = 0.02 * generator.standard_normal(sum(shape), np.float32)
        stored = noise.view(np.uint32) >> 16 if self.dtype_name == "bfloat16" else noise
        run = stored.astype(DTYPES[self.dtype_name])
        return np.lib.stride_tricks.sliding_window_view(run, shape[1])[: shape[0]]
