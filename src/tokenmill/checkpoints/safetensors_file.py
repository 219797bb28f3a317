"""The tensors of a safetensors file."""

import functools
import json
from pathlib import Path

import safetensors

from tokenmill.checkpoints.folder import damaged, open_file
from tokenmill.checkpoints.tensors import DTYPES, Entry, map_tensor

_DTYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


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
        kind = _DTYPE_NAMES.get(item["dtype"])
        read = (
            functools.partial(map_tensor, path, DTYPES[kind], offset_bytes, shape) if kind else None
        )
        entries[name] = Entry(shape, kind or item["dtype"], read)
    return entries
