"""The tensors of a safetensors file."""

import functools
import json
from pathlib import Path

import numpy as np
import safetensors

from tokenmill.checkpoints.folder import damaged, open_file
from tokenmill.checkpoints.tensors import DTYPES, Entry, map_tensor

_DTYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_INTEGERS = {"I8": "i1", "U8": "u1", "I32": "i4", "I64": "i8", "F8_E4M3": "u1", "F8_E8M0": "u1"}


def list_tensors(path: Path) -> dict[str, Entry]:
    try:
        # The library checks the header against the file, but reads tensors only by copying.
        with open_file(path) as file, safetensors.safe_open(path, "numpy"):
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from error
    header.pop("__metadata__", None)
    entries = {}
    for name, item in header.items():
        shape, offset_bytes = tuple(item["shape"]), 8 + header_bytes + item["data_offsets"][0]
        stored = item["dtype"]
        read = functools.partial(map_tensor, path, offset_bytes=offset_bytes, shape=shape)
        if kind := _DTYPE_NAMES.get(stored):
            entries[name] = Entry(shape, kind, functools.partial(read, DTYPES[kind]))
        elif kind := _INTEGERS.get(stored):
            entries[name] = Entry(shape, stored, None, functools.partial(read, np.dtype(kind)))
        else:
            entries[name] = Entry(shape, stored, None)
    return entries
