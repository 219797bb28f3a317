"""Presents a matrix's tensors to the runtime, which packs them."""

import functools
from collections.abc import Sequence

from tokenmill.backends.cpu import _native
from tokenmill.backends.formats import ModuleFormat, can_stack_apart
from tokenmill.checkpoints.blocks import find_block_type
from tokenmill.checkpoints.blocks.block_type import BlockType, Field
from tokenmill.checkpoints.tensors import DTYPES, Tensor, columns_of, dtype_name_of, to_float32
from tokenmill.models.weights import Matrix


def as_parts(
    matrix: Matrix, stored: Sequence[Tensor], modules: Sequence[ModuleFormat]
) -> list[_native.Part]:
    """The runtime takes blocks that it keeps, and floats that are all of one type."""
    is_uniform = len({tensor.dtype for tensor in stored}) == 1
    # Only now does it show whether modules of one type have different orders of columns.
    may_keep = is_uniform or can_stack_apart(matrix)
    parts = []
    for tensor, module in zip(stored, modules, strict=True):
        name = dtype_name_of(tensor)
        is_kept = is_uniform if name in DTYPES else may_keep and name == module.loaded
        parts.append(as_part(tensor if is_kept else to_float32(tensor)))
    return parts


def as_part(tensor: Tensor) -> _native.Part:
    name = dtype_name_of(tensor)
    if block_type := find_block_type(name):
        columns, described = columns_of(tensor, block_type.num_columns), _describe(block_type)
        return _native.Part(tensor.view("u1"), described, columns.count, columns.order)
    return _native.Part(tensor.view(f"u{tensor.itemsize}"), _native.Format[name])


@functools.cache
def _describe(block_type: BlockType) -> _native.BlockType:
    return _native.BlockType(
        block_type.num_columns,
        block_type.num_bytes,
        _describe_field(block_type.codes),
        block_type.levels,
        *map(_describe_field, block_type.scale),
        *map(_describe_field, block_type.minimum or (None, None)),
    )


def _describe_field(field: Field | None) -> _native.BlockField:
    if field is None:
        return _native.BlockField(_native.Number.none, [], 0, 0)
    return _native.BlockField(_native.Number[field.number], field.positions, field.flip, field.bias)
