"""Gives a GGUF file's tensors their original names, and undoes what the converter did to them."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import gguf
import numpy as np

from tokenmill.checkpoints.gguf.architectures.base import Architecture, Config
from tokenmill.checkpoints.gguf.config import ROPE_TENSORS
from tokenmill.checkpoints.gguf.header import StoredTensor
from tokenmill.checkpoints.tensors import Entry

_OUTER_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "cls.output": "score",
    "dense_2": "2_Dense/linear",
    "dense_3": "3_Dense/linear",
}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
# The format drops their first dimension.
_MATRICES_OF_ONE_ROW = ("token_type_embeddings.weight", "classifier.weight")


def list_tensors(
    architecture: Architecture, stored: Mapping[str, StoredTensor], config: Config
) -> dict[str, Entry]:
    entries = {}
    for name, tensor in _rename(architecture, stored):
        if name.endswith(_MATRICES_OF_ONE_ROW) and len(tensor.shape) == 1:
            tensor = replace(tensor, shape=(1, *tensor.shape))
        entries[name] = architecture.restore(name, to_entry(tensor), config)
    return entries


def to_entry(tensor: StoredTensor) -> Entry:
    if _can_read(tensor.kind):
        return Entry(tensor.shape, tensor.dtype_name, tensor.map)
    return Entry(tensor.shape, tensor.kind.name, None)


def _rename(
    architecture: Architecture, stored: Mapping[str, StoredTensor]
) -> Iterator[tuple[str, StoredTensor]]:
    """A name that is not known stays, to be refused as surplus."""
    outer = {**_OUTER_MODULES, **architecture.outer_names}
    in_layers = {**_LAYER_MODULES, **architecture.layer_names}
    for name, tensor in stored.items():
        layer = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
        if layer and (own := _look_up(layer[2], in_layers)):
            is_stacked = "{}" in own and len(tensor.shape) > 1
            for index, part in enumerate(_unstack(tensor) if is_stacked else [tensor]):
                yield f"{architecture.block_prefix}.{layer[1]}.{own.format(index)}", part
        elif name not in ROPE_TENSORS:
            yield _look_up(name, outer) or name, tensor


def _look_up(name: str, names: Mapping[str, str]) -> str | None:
    module, _, part = name.rpartition(".")
    is_known = module in names and part in ("weight", "bias")
    return names.get(name, f"{names[module]}.{part}" if is_known else None)


def _unstack(tensor: StoredTensor) -> Iterator[StoredTensor]:
    first = replace(tensor, shape=tensor.shape[1:])
    for index in range(tensor.shape[0]):
        yield replace(first, offset_bytes=first.offset_bytes + index * first.num_bytes)


@functools.cache
def _can_read(kind: gguf.GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True
