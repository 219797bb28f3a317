"""Presents the odd tensors of vision towers as the matrices that they are."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tokenmill.checkpoints.tensors import Entry, Shape

_RESPELLINGS = {
    "vision_tower.vision_model.": "vision_tower.",  # transformers has dropped that level
    "mm_input_projection_weight": "mm_input_projection.weight",
}
# A convolution over whole patches is a product with its flattened kernels.
_FLATTENED = (
    "patch_embedding.weight",
    "patch_embed.proj.weight",
    "patch_conv.weight",
    "position_embedding_table",
)


def flatten_vision_tensors(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    flattened = {}
    for name, entry in entries.items():
        if name.endswith(_FLATTENED) and len(entry.shape) > 2:
            entry = _reshaped(entry, (entry.shape[0], math.prod(entry.shape[1:])))
        for old, new in _RESPELLINGS.items():
            name = name.replace(old, new)
        flattened[name] = entry
    return flattened


def _reshaped(entry: Entry, shape: Shape) -> Entry:
    read = entry.read
    return replace(entry, shape=shape, read=(lambda: read().reshape(shape)) if read else None)
