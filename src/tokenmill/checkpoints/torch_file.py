"""The tensors of a `.bin` file, through torch's loader that runs no code."""

import functools
import pickle
import zipfile
from pathlib import Path
from typing import Any

from tokenmill.checkpoints.folder import damaged, missing_extra, open_file
from tokenmill.checkpoints.tensors import DTYPES, Entry, Tensor
from tokenmill.core.errors import LoadError


def list_tensors(path: Path) -> dict[str, Entry]:
    with open_file(path) as file:
        can_map = zipfile.is_zipfile(file)  # the format before torch 1.6 has to be read whole
    try:
        import torch
    except ImportError as error:
        raise missing_extra(f"Reading {path.name}", "legacy") from error
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except pickle.UnpicklingError as error:
        raise LoadError(
            f"{path} is damaged, or holds objects other than tensors, which could run code. "
            "Download it again, or use a checkpoint in safetensors."
        ) from error
    except Exception as error:  # which kind depends on where the damage is
        raise damaged(path, str(error).partition(".")[0] or "it ends early") from error
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise damaged(path, "it does not hold named tensors")

    def to_array(tensor: Any, kind: str) -> Tensor:
        bits = tensor.detach().view(torch.int32 if kind == "float32" else torch.int16)
        array: Tensor = bits.numpy().view(DTYPES[kind])
        return array

    entries = {}
    for name, tensor in state.items():
        kind = str(tensor.dtype).removeprefix("torch.")
        read = functools.partial(to_array, tensor, kind) if kind in DTYPES else None
        entries[str(name)] = Entry(tuple(tensor.shape), kind, read)
    return entries
