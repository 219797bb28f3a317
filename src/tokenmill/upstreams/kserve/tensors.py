"""Tensors, and their raw form, which HTTP's binary extension and gRPC share."""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokenmill.core.errors import InvalidRequestError

_STRUCT_CODES = {
    "BOOL": "?",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
MAX_TENSORS = 64  # in a request
_MAX_AXES = 8
_MAX_ELEMENTS = 2**20
_LENGTH = struct.Struct("<I")  # in front of each element of a BYTES tensor


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    shape: Sequence[int]
    values: Sequence[Any]  # flat; those of BYTES are text

    def __post_init__(self) -> None:
        if self.datatype != "BYTES" and self.datatype not in _STRUCT_CODES:
            raise _faulty(self.name, f"has the unknown datatype {self.datatype!r:.40}")
        if _count(self.name, self.shape) != len(self.values):
            raise _faulty(
                self.name, f"has {len(self.values)} elements, but the shape {list(self.shape)}"
            )

    @classmethod
    def from_bytes(
        cls, name: str, datatype: str, shape: Sequence[int], raw: bytes, errors: str = "strict"
    ) -> Self:
        """`errors` is for text that is not UTF-8, as in `bytes.decode`."""
        count = _count(name, shape)
        values = []
        try:
            if datatype == "BYTES":
                values = [item.decode(errors=errors) for item in _split(raw, count)]
            elif datatype in _STRUCT_CODES:
                values = list(struct.unpack(f"<{count}{_STRUCT_CODES[datatype]}", raw))
        except struct.error:
            raise _faulty(name, f"has {len(raw)} bytes, which do not fit its shape") from None
        except UnicodeDecodeError:
            raise _faulty(name, "holds bytes that are not UTF-8") from None
        return cls(name, datatype, shape, values)

    def to_bytes(self) -> bytes:
        if self.datatype == "BYTES":
            return join_items(value.encode() for value in self.values)
        return struct.pack(f"<{len(self.values)}{_STRUCT_CODES[self.datatype]}", *self.values)


def config_type(datatype: str) -> str:
    """As a model's config spells it."""
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"


def wire_type(config_type: str) -> str:
    return "BYTES" if config_type == "TYPE_STRING" else config_type.removeprefix("TYPE_")


def join_items(items: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(item)) + item for item in items)


def _count(name: str, shape: Sequence[int]) -> int:
    if len(shape) > _MAX_AXES or min(shape, default=0) < 0 or math.prod(shape) > _MAX_ELEMENTS:
        raise _faulty(name, f"must have at most {_MAX_AXES} axes and {_MAX_ELEMENTS} elements")
    return math.prod(shape)


def _split(raw: bytes, num_items: int) -> list[bytes]:
    items, start = [], 0
    for _ in range(num_items):
        (length,) = _LENGTH.unpack_from(raw, start)
        start += _LENGTH.size + length
        items.append(raw[start - length : start])
    if start != len(raw):
        raise struct.error
    return items


def _faulty(name: str, fault: str) -> InvalidRequestError:
    return InvalidRequestError(f"The tensor {name!r:.100} {fault}.", name[:100])
