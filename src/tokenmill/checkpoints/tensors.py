"""Named tensors: from safetensors files, or random ones for benchmarks."""

import json
import math
import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors
from numpy.typing import NDArray

from tokenmill.checkpoints.checkpoint import Checkpoint, damaged
from tokenmill.errors import LoadError

Tensor = NDArray[Any]
Shape = tuple[int, ...]

# numpy has no bfloat16, so such a tensor is an array of its bits.
DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(np.uint16),
}
_DTYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def dtype_name_of(tensor: Tensor) -> str:
    return "bfloat16" if tensor.dtype == np.uint16 else str(tensor.dtype.name)


def to_float32(tensor: Tensor) -> Tensor:
    if tensor.dtype == np.uint16:
        return (tensor.astype(np.uint32) << 16).view(np.float32)
    return tensor.astype(np.float32)


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    @property
    def dtype_name(self) -> str:
        """The type that most weights have."""

    def check(self, shapes: dict[str, Shape], ignored_suffixes: Collection[str]) -> None:
        """Raises LoadError unless the checkpoint holds just these tensors."""

    def read(self, name: str, shape: Shape) -> Tensor: ...


@dataclass(frozen=True)
class _Entry:
    path: Path
    type_code: str
    shape: Shape
    offset_bytes: int


class SafetensorsFiles:
    """Maps one tensor at a time, so that its memory is given back when the array is dropped."""

    def __init__(self, checkpoint: Checkpoint, optional_prefix: str) -> None:
        self._folder = checkpoint.folder
        self._entries = {
            name.removeprefix(optional_prefix): entry
            for file in checkpoint.weight_files()
            for name, entry in _read_header(checkpoint.folder / file).items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def dtype_name(self) -> str:
        sizes = Counter[str]()
        for entry in self._entries.values():
            if entry.type_code in _DTYPE_NAMES and len(entry.shape) == 2:
                sizes[_DTYPE_NAMES[entry.type_code]] += math.prod(entry.shape)
        return sizes.most_common(1)[0][0]

    def check(self, shapes: dict[str, Shape], ignored_suffixes: Collection[str]) -> None:
        for name, shape in shapes.items():
            entry = self._entries.get(name)
            if entry is None:
                raise self._mismatch(f"lack the tensor {name}")
            if entry.type_code not in _DTYPE_NAMES:
                raise LoadError(
                    f"The tensor {name} is stored as {entry.type_code}. Use a checkpoint in "
                    "bfloat16, float16 or float32, with --quantization to make it smaller."
                )
            if entry.shape != shape:
                raise self._mismatch(f"give {name} the shape {entry.shape} instead of {shape}")
        for name in self._entries:
            if name not in shapes and not name.endswith(tuple(ignored_suffixes)):
                raise self._mismatch(f"hold a tensor {name} that the model has no use for")

    def read(self, name: str, shape: Shape) -> Tensor:
        entry = self._entries[name]
        dtype = DTYPES[_DTYPE_NAMES[entry.type_code]]
        return np.asarray(np.memmap(entry.path, dtype, "r", entry.offset_bytes, shape))

    def _mismatch(self, fault: str) -> LoadError:
        return LoadError(
            f"The weights in {self._folder} {fault}. They do not match config.json: "
            "download or save the checkpoint again."
        )


def _read_header(path: Path) -> dict[str, _Entry]:
    if not path.exists():
        raise LoadError(
            f"{path} is missing. Tokenmill reads safetensors weights: download or save them there."
        )
    try:
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise LoadError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
            # The library checks the header against the file, but reads tensors only by copying.
            with safetensors.safe_open(path, "numpy"):
                header_bytes = int.from_bytes(start, "little")
                header = json.loads(file.read(header_bytes))
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from error
    header.pop("__metadata__", None)
    return {
        name: _Entry(
            path, item["dtype"], tuple(item["shape"]), 8 + header_bytes + item["data_offsets"][0]
        )
        for name, item in header.items()
    }


class RandomTensors:
    """The same weights every time, at a size that keeps activations finite."""

    def __init__(self, dtype_name: str) -> None:
        self.dtype_name = dtype_name

    def __contains__(self, name: str) -> bool:
        return False

    def check(self, shapes: dict[str, Shape], ignored_suffixes: Collection[str]) -> None:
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
