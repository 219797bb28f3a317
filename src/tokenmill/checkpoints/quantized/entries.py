"""Finds a checkpoint's quantized modules, and gives each to the reader of its format."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace

from tokenmill.checkpoints.quantized import readers
from tokenmill.checkpoints.quantized.modules import Module, read
from tokenmill.checkpoints.quantized.schemes import Scheme
from tokenmill.checkpoints.tensors import Entry, Tensor, to_float32

# Activations and the KV cache are scaled as they come, if at all, so their stored scales go unused.
_UNUSED = re.compile(
    r"[._](input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point)$"
)
_STACKED = re.compile(
    r"(.*\.experts)\.(gate_up_proj|up_proj|down_proj)(|_blocks|_scales|_scale_inv)"
)


def join_modules(stored: dict[str, Entry], scheme: Scheme) -> dict[str, Entry]:
    entries = {
        name: replace(entry, may_be_unused=True) if _UNUSED.search(name) else entry
        for name, entry in _unstack_experts(stored).items()
    }
    for name, entry in list(entries.items()):
        module_name, _, suffix = name.rpartition(".")
        module = Module(module_name, entries)
        match suffix, entry.dtype_name:
            case "qweight", _:
                (readers.read_awq if scheme.method == "awq" else readers.read_gptq)(module, scheme)
                _excuse_zero_bias(module)
            case "weight", "F8_E4M3" | "I8":
                readers.read_bytes(module, scheme)
            case "weight" | "weight_packed", "U8":
                readers.read_fp4(module, suffix)
            case "weight_packed", _:
                readers.read_packed_integers(module, scheme)
            case "weight_blocks", _:
                readers.read_mxfp4(module)
    return entries


def _unstack_experts(stored: dict[str, Entry]) -> dict[str, Entry]:
    """If quantized: `experts.down_proj_blocks` to `experts.N.down_proj.weight_blocks`."""

    def read_one(entry: Entry, expert: int) -> Tensor:
        return read(entry)[expert, ...]

    entries = {}
    for name, entry in stored.items():
        match = _STACKED.fullmatch(name)
        if not match or not entry.shape or (entry.read and not match[3]):
            entries[name] = entry
            continue
        for expert in range(entry.shape[0] if all(entry.shape) else 0):
            read_own: Callable[[], Tensor] = functools.partial(read_one, entry, expert)
            own = Entry(entry.shape[1:], entry.dtype_name, None, read_own)
            entries[f"{match[1]}.{expert}.{match[2]}.weight{match[3]}"] = own
    return entries


def _excuse_zero_bias(module: Module) -> None:
    """AutoGPTQ saves one for a module that has none."""
    bias = module.entries.get(f"{module.name}.bias")
    if bias and bias.read and not to_float32(bias.read()).any():
        module.entries[f"{module.name}.bias"] = replace(bias, may_be_unused=True)
