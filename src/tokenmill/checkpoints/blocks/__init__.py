"""The quantized types that run as stored. Each is a table of where a block keeps its bits."""

import functools

from tokenmill.checkpoints.blocks import gguf_types, grouped_types
from tokenmill.checkpoints.blocks.block_type import BlockType


@functools.cache
def find_block_type(name: str) -> BlockType | None:
    """None for floats, and for those of GGUF's types that must be dequantized."""
    describe = gguf_types.DESCRIPTIONS.get(name)
    return describe() if describe else grouped_types.describe(name)
