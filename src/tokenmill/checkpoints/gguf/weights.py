"""Gives a GGUF file's tensors their original names, and undoes what the converter did to them."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import gguf
import numpy as np

from tokenmill.checkpoints.gguf.config import ROPE_TENSORS
from tokenmill.checkpoints.gguf.header import StoredTensor
from tokenmill.checkpoints.tensors import Entry, Tensor, to_float32

_OUTER_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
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
_GEMMA_MODULES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
# By `model_type`. `{}` stands for the number of an expert, whose matrices are stored stacked.
_OWN_LAYER_MODULES = {
    "gemma2": _GEMMA_MODULES,
    "gemma3_text": _GEMMA_MODULES,
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
        "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
        "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    },
    "qwen3_moe": {
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps": "mlp.experts.{}.gate_proj",
        "ffn_down_exps": "mlp.experts.{}.down_proj",
        "ffn_up_exps": "mlp.experts.{}.up_proj",
    },
}
_WITH_PERMUTED_ROWS = ("llama", "mistral", "mixtral")


def list_tensors(stored: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> dict[str, Entry]:
    model_type, entries = config["model_type"], {}
    for name, tensor in _rename(stored, model_type):
        read, dtype_name = tensor.map, tensor.dtype_name
        if not _can_read(tensor.kind):
            entries[name] = Entry(tensor.shape, tensor.kind.name, None)
            continue
        if model_type in _WITH_PERMUTED_ROWS and re.search(r"\.[qk]_proj\.", name):
            read = functools.partial(_read_unpermuted, tensor, config["head_dim"])
        elif model_type.startswith("gemma") and name.endswith("norm.weight"):
            read, dtype_name = functools.partial(_read_less_one, tensor), "float32"
        entries[name] = Entry(tensor.shape, dtype_name, read)
    return entries


def _rename(
    stored: Mapping[str, StoredTensor], model_type: str
) -> Iterator[tuple[str, StoredTensor]]:
    """A name that is not known stays, to be refused as surplus."""
    in_layers = _LAYER_MODULES | _OWN_LAYER_MODULES.get(model_type, {})
    for name, tensor in stored.items():
        match name.split("."):
            case [module, part] if module in _OUTER_MODULES:
                yield f"{_OUTER_MODULES[module]}.{part}", tensor
            case ["blk", layer, module, part] if module in in_layers:
                is_stacked = "{}" in in_layers[module] and len(tensor.shape) == 3
                for expert, own in enumerate(_unstack(tensor) if is_stacked else [tensor]):
                    yield f"model.layers.{layer}.{in_layers[module].format(expert)}.{part}", own
            case _ if name not in ROPE_TENSORS:
                yield name, tensor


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


def _read_unpermuted(tensor: StoredTensor, head_size: int) -> Tensor:
    """The converter interleaves each head's two halves, since llama.cpp rotates adjacent rows."""
    rows = tensor.map()
    pairs = rows.reshape(-1, head_size // 2, 2, *rows.shape[1:])
    return pairs.swapaxes(1, 2).reshape(rows.shape)


def _read_less_one(tensor: StoredTensor) -> Tensor:
    """Gemma multiplies by one plus a norm's weight, and the converter has added the one."""
    return to_float32(tensor.map()) - 1
