"""Lays an adapter's weights out as csrc/kernels/low_rank.h reads them."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tokenmill.backends.cpu import _native
from tokenmill.checkpoints.tensors import Tensor
from tokenmill.models.adapters import LowRank
from tokenmill.models.weights import Matrix


def pack_adapter(
    changes: Sequence[LowRank], matrices: Mapping[Matrix, _native.Matrix], model_dtype_name: str
) -> _native.Adapter:
    """In float16, unless the model is in float32: a step reads all of every adapter in it."""
    dtype_name = "float32" if model_dtype_name == "float32" else "float16"
    adapter = _native.Adapter(_native.Format[dtype_name])
    for change in changes:
        down, down_scale = _narrow(change.down.T, dtype_name)
        down = _pad(_pad(down, 0, _native.BLOCK).T, 0, _native.RANK_GROUP).reshape(
            -1, _native.RANK_GROUP, _whole(len(down))
        )
        down = np.ascontiguousarray(down.transpose(0, 2, 1))
        for first_output, rows in _place_outputs(change):
            up, up_scale = _narrow(rows, dtype_name)
            up = _pad(up, first_output % _native.BLOCK, _native.BLOCK).reshape(
                -1, _native.BLOCK, up.shape[1]
            )
            adapter.add(
                matrices[change.target.matrix],
                change.target.is_table,
                down,
                np.ascontiguousarray(up.transpose(0, 2, 1)),
                first_output // _native.BLOCK * _native.BLOCK,
                down_scale * up_scale,
            )
    return adapter


def _place_outputs(change: LowRank) -> Iterator[tuple[int, Tensor]]:
    """Runs of its outputs, and where each starts. What gates multiply starts on a new block."""
    matrix, rows, _ = change.target
    first_value = sum(matrix.num_rows) // 2 if matrix.is_gated else 0
    num_gates = max(first_value - rows.start, 0)
    if num_gates:
        yield rows.start, change.up[:num_gates]
    if num_gates < len(change.up):
        yield rows.start + num_gates + _whole(first_value) - first_value, change.up[num_gates:]


def _narrow(values: Tensor, dtype_name: str) -> tuple[Tensor, float]:
    """Divided by a power of two, which it also returns, so that they fill float16's range."""
    exponent = math.frexp(float(np.abs(values).max()))[1] - 14
    return np.ldexp(values, -exponent).astype(dtype_name), 2.0**exponent


def _whole(count: int, step: int = _native.BLOCK) -> int:
    return -(-count // step) * step


def _pad(rows: Tensor, num_before: int, step: int) -> Tensor:
    padded = np.zeros((_whole(num_before + len(rows), step), rows.shape[1]), rows.dtype)
    padded[num_before : num_before + len(rows)] = rows
    return padded
