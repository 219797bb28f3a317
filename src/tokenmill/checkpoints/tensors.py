"""Named tensors: stored ones, or random ones for benchmarks."""

import fnmatch
import functools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.blocks import find_block_type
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


@dataclass(frozen=True)
class Columns:
    """Which columns a row of blocks holds, where that is not simply all that fit, in order."""

    count: int  # the rest is padding
    order_bytes: bytes = field(default=b"", repr=False)  # an array would not be hashable

    @property
    def order(self) -> Tensor:
        """The model's column for each stored one, or nothing if they are the same."""
        return np.frombuffer(self.order_bytes, np.int32)


def block_dtype(name: str, num_bytes: int, columns: Columns | None = None) -> np.dtype[Any]:
    """One block of a quantized type, such as "q4_k". As a title, `columns` stays with the rows."""
    return np.dtype([((columns, name) if columns else name, np.uint8, (num_bytes,))])


def columns_of(blocks: Tensor, block_columns: int) -> Columns:
    assert blocks.dtype.fields
    _, _, *title = blocks.dtype.fields[dtype_name_of(blocks)]
    return cast(Columns, title[0]) if title else Columns(blocks.shape[-1] * block_columns)


def bytes_of(blocks: Tensor) -> Tensor:
    """[..., block, byte]"""
    return blocks[dtype_name_of(blocks)]


def dtype_name_of(tensor: Tensor) -> str:
    return str(tensor.dtype.names[0] if tensor.dtype.names else tensor.dtype.name)


def to_float32(tensor: Tensor) -> Tensor:
    if dtype_name_of(tensor) == "bfloat16":
        return (tensor["bfloat16"].astype(np.uint32) << 16).view(np.float32)
    return _dequantize(tensor) if tensor.dtype.names else tensor.astype(np.float32)


def _dequantize(blocks: Tensor) -> Tensor:
    name = dtype_name_of(blocks)
    if block_type := find_block_type(name):
        block_columns, decode = block_type.num_columns, block_type.dequantize
    else:
        import gguf  # only its files have other types

        kind = gguf.GGMLQuantizationType[name.upper()]
        block_columns = gguf.GGML_QUANT_SIZES[kind][0]
        decode = functools.partial(gguf.dequantize, qtype=kind)
    rows, columns = blocks.reshape(-1, blocks.shape[-1]), columns_of(blocks, block_columns)
    values = np.empty((len(rows), columns.count), np.float32)
    places = columns.order if columns.order_bytes else slice(None)

    def fill(first: int) -> None:
        span = slice(first, first + _ROWS_PER_TASK)
        decoded = decode(np.ascontiguousarray(bytes_of(rows[span])))
        values[span, places] = decoded.reshape(len(decoded), -1)[:, : columns.count]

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
        """The floating type that most weights have. If most are quantized, a 16-bit one."""

    def dtype_name_of(self, name: str) -> str:
        """The type of the array that `read` gives."""

    def check(self, shapes: dict[str, Shape], ignored: Collection[str]) -> None:
        """Raises LoadError unless there are just these tensors, and some that match `ignored`."""

    def read(self, name: str, shape: Shape) -> Tensor: ...


@dataclass(frozen=True)
class Entry:
    shape: Shape  # in weights, not blocks
    dtype_name: str
    read: Callable[[], Tensor] | None  # None for a type that is no weight by itself
    read_bits: Callable[[], Tensor] | None = None  # for such a type, as integers
    may_be_unused: bool = False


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
        if commonest in DTYPES:
            return commonest
        return "bfloat16" if "bfloat16" in counts else "float16"

    def dtype_name_of(self, name: str) -> str:
        return self._entries[name].dtype_name

    def count_weights(self) -> Counter[str]:
        """By the name of their type."""
        counts = Counter[str]()
        for entry in self._entries.values():
            counts[entry.dtype_name] += math.prod(entry.shape)
        return counts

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
        for name, entry in self._entries.items():
            if name in shapes or entry.may_be_unused:
                continue
            if not any(fnmatch.fnmatchcase(name, glob) for glob in ignored):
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
        if len(shape) <= 1:
            return np.full(shape, 0 if name.endswith(("bias", "_min")) else 1, np.float32)
        # Rows are overlapping windows on one short run of noise, so no size takes long to make.
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        noise = 0.02 * generator.standard_normal(shape[0] + math.prod(shape[1:]), np.float32)
        stored = noise.view(np.uint32) >> 16 if self.dtype_name == "bfloat16" else noise
        run = stored.astype(DTYPES[self.dtype_name])
        rows = np.lib.stride_tricks.sliding_window_view(run, math.prod(shape[1:]))[: shape[0]]
        return rows.reshape(shape)
