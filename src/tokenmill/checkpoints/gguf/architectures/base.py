"""What one value of `general.architecture` says about a file."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenmill.checkpoints.gguf.metadata import Metadata
from tokenmill.checkpoints.tensors import Entry, Tensor

Config = dict[str, Any]
Names = Collection[str]  # of a file's tensors

# `{}` stands for the number of an expert or a head, whose tensors are stored stacked.
EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_gate_up_exps": "mlp.experts.{}.gate_up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
# Of the layers that follow the last, and draft further tokens.
DRAFTING = {
    "nextn.eh_proj": "eh_proj",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_head": "shared_head.head",
    "nextn.shared_head_norm": "shared_head.norm",
}


@dataclass(frozen=True)
class Architecture:
    # The keys of config.json, beyond or in place of those that all files have, which it is given.
    read_config: Callable[[Metadata, Names, Config], Config]
    # The original names, where they are not Llama's. A key is a module, or one whole tensor.
    layer_names: Mapping[str, str] = field(default_factory=dict)  # after `blk.N.`
    outer_names: Mapping[str, str] = field(default_factory=dict)
    # Undoes what the converter did to the tensor of an original name.
    restore: Callable[[str, Entry, Config], Entry] = lambda name, entry, config: entry
    block_prefix: str = "model.layers"
    is_causal: bool = True


def changed(entry: Entry, change: Callable[[Tensor], Tensor], **fields: Any) -> Entry:
    """With `change` applied to the values whenever they are read."""
    read = entry.read
    return replace(entry, read=lambda: change(read()), **fields) if read else entry


def list_per_layer(metadata: Metadata, key: str) -> list[int]:
    """A file gives one number for each layer, or a single one for all."""
    is_list = isinstance(metadata.values.get(key), list)
    return metadata.get_list(key, int) if is_list else [metadata.get(key, int)]


def width_per_head(metadata: Metadata) -> int:
    num_heads = metadata.get("attention.head_count", int)
    return metadata.get("embedding_length", int) // max(num_heads, 1)
