"""Writes a GGUF file of a model's shape, with noise for weights, for llama.cpp to be timed on."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.tensors import RandomTensors, Shape
from tokenmill.models.families import describe

_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "vocab_size": "vocab_size",
}
# What llama.cpp's converter does to names before it looks them up.
_RENAMED = {"dt_bias": "dt_proj.bias", "layer_scalar": "layer_scalar.weight"}
_NOISE_VALUES = 2**20


@dataclass(frozen=True)
class ModelShape:
    config: Mapping[str, Any]
    architecture: str
    metadata: Mapping[str, Any]  # beyond the keys that follow from the config
    rope_pairs: int = 0  # if the file has a divisor for each


def write_dummy_gguf(shape: ModelShape, path: Path, format: str) -> None:
    """As in our int4, the vocabulary stays in 8 bits."""
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, shape.architecture)
    metadata = {new: shape.config[old] for old, new in _KEYS.items()} | dict(shape.metadata)
    for key, value in (metadata | {"attention.layer_norm_rms_epsilon": 1e-6}).items():
        kind = gguf.GGUFValueType.get_type(value)
        kind = gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind
        writer.add_key_value(f"{shape.architecture}.{key}", value, kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(["a", "b", "ab", *(f"t{id}" for id in range(3, metadata["vocab_size"]))])
    writer.add_token_merges(["a b"])

    tensors = []
    for name, sizes in _list_tensors(shape):
        is_matrix = len(sizes) == 2 and "conv1d" not in name and "conv.conv" not in name
        type_name = "Q8_0" if "token_embd" in name else format
        stored = gguf.GGMLQuantizationType[type_name if is_matrix else "F32"]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[stored]
        num_bytes = math.prod(sizes) // block_values * block_bytes
        writer.add_tensor_info(name, sizes, np.dtype(np.float32), num_bytes, stored)
        tensors.append((name, sizes, stored, num_bytes))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, sizes, stored, num_bytes in tensors:
        noise = gguf.quantize(_values(name, sizes), stored).view(np.uint8)
        writer.write_tensor_data(np.resize(noise, num_bytes))
    writer.close()
    partial.rename(path)


def _list_tensors(shape: ModelShape) -> Iterator[tuple[str, Shape]]:
    (architecture,) = (a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == shape.architecture)
    names = gguf.get_tensor_name_map(architecture, shape.config["num_hidden_layers"])
    for weight in describe(shape.config).bind(RandomTensors("float32")).weights:
        for name, sizes in weight.shapes():
            original = re.sub("|".join(_RENAMED), lambda match: _RENAMED[match[0]], name)
            stored = names.get_name(f"model.{original}", [".weight", ".bias"])
            assert stored, name
            yield stored, (sizes[0], sizes[2]) if len(sizes) == 3 else sizes
    if shape.rope_pairs:
        yield "rope_freqs.weight", (shape.rope_pairs,)


def _values(name: str, sizes: Shape) -> NDArray[np.float32]:
    """They are repeated to fill the tensor."""
    if len(sizes) == 1:
        return np.full(1, -1 if name.endswith("ssm_a") else 1, np.float32)
    return 0.02 * np.random.default_rng(0).standard_normal(_NOISE_VALUES, np.float32)
