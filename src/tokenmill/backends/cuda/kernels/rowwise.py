"""Embeddings, norms and sums. How a row is divided among threads depends only on its width."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import (
    divide_up,
    launch,
    narrow,
    power_of_two_from,
    wait_for_inputs,
)
from tokenmill.backends.cuda.kernels.epilogue import apply_gates
from tokenmill.backends.cuda.kernels.formats import PackedMatrices
from tokenmill.backends.cuda.kernels.stored_decoding import locate, read_weights
from tokenmill.models.ops import Activation

_BLOCK = 2048  # values per program


def _shape_for(num_rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the options of a kernel whose programs hold whole rows."""
    padded = power_of_two_from(width)
    rows = max(1, _BLOCK // padded)
    num_warps = 4 if padded <= _BLOCK else 8
    return (divide_up(num_rows, rows),), {"ROWS": rows, "WIDTH": padded, "num_warps": num_warps}


def look_up(
    table: PackedMatrices,
    ids: torch.Tensor,
    offset: int = 0,
    sampled_ids: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """Rows `ids + offset`, and zeros outside the table. An id of ~i stands for `sampled_ids[i]`."""
    output = ids.new_empty(len(ids), table.depth, dtype=torch.float32)
    grid, options = _shape_for(*output.shape)
    tensors = table.values, table.scales, ids, sampled_ids, residual, output
    stored, kind = table.stored_arguments
    sizes = offset, table.num_outputs, *output.shape
    launch(_look_up, grid, *tensors, stored, *sizes, KIND=kind, **options)
    return output


@triton.jit(do_not_specialize=["offset", "table_size", "num_rows"])
def _look_up(
    table,
    scales,
    ids,
    sampled_ids,
    residual,
    output,
    stored,
    offset,
    table_size,
    num_rows,
    width,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    is_inside = (rows < num_rows) & (columns < width)
    entries = tl.load(ids + rows, rows < num_rows, 0)
    if sampled_ids is not None:
        entries = tl.where(entries < 0, tl.load(sampled_ids + (-1 - entries), entries < 0), entries)
    entries = entries.to(tl.int64) + offset
    is_held = (entries >= 0) & (entries < table_size)
    if KIND is None:
        values = tl.load(table + entries * width + columns, is_inside & is_held, 0.0).to(tl.float32)
    else:
        own = locate(table, stored, 0, tl.where(is_held, entries, 0), table_size, width)
        values = tl.where(is_held, read_weights(own, tl.minimum(columns, width - 1), KIND), 0.0)
    if scales is not None:
        values *= tl.load(scales + entries, is_held, 0.0)
    if residual is not None:
        values += tl.load(residual + rows * width + columns, is_inside, 0.0).to(tl.float32)
    tl.store(output + rows * width + columns, values, is_inside)


def normalize(
    rows: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    epsilon: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    """A layer norm if there is a bias, and otherwise an RMS norm."""
    output = torch.empty_like(rows, dtype=dtype)
    grid, options = _shape_for(*rows.shape)
    launch(_normalize, grid, rows, weight, bias, output, float(epsilon), *rows.shape, **options)
    return output


@triton.jit(do_not_specialize=["num_rows"])
def _normalize(
    inputs,
    weight,
    bias,
    output,
    epsilon,
    num_rows,
    width,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    is_inside = (rows < num_rows) & (columns < width)
    values = tl.load(inputs + rows * width + columns, is_inside, 0.0).to(tl.float32)
    factors = tl.load(weight + columns, columns < width, 0.0)
    if bias is not None:
        values = tl.where(is_inside, values - tl.sum(values, 1)[:, None] / width, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + epsilon) * factors
    if bias is not None:
        values += tl.load(bias + columns, columns < width, 0.0)
    tl.store(output + rows * width + columns, narrow(values, output.dtype.element_ty), is_inside)


def add_up(
    terms: torch.Tensor,
    factor: float = 1.0,
    residual: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """(terms[0] + terms[1] + ...) * factor + residual, in that order."""
    output = terms.new_empty(terms.shape[1:], dtype=dtype)
    size = output.numel()
    tensors = terms, residual, output
    grid = (divide_up(size, _BLOCK),)
    launch(_add_up, grid, *tensors, float(factor), size, TERMS=len(terms), BLOCK=_BLOCK)
    return output


@triton.jit
def _add_up(
    terms,
    residual,
    output,
    factor,
    size,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_inside = places < size
    total = tl.load(terms + places, is_inside, 0.0).to(tl.float32)
    for _ in tl.static_range(1, TERMS):
        terms += size
        total += tl.load(terms + places, is_inside, 0.0).to(tl.float32)
    total *= factor
    if residual is not None:
        total += tl.load(residual + places, is_inside, 0.0).to(tl.float32)
    tl.store(output + places, narrow(total, output.dtype.element_ty), is_inside)


def multiply(
    rows: torch.Tensor, factors: torch.Tensor, activation: Activation, residual: torch.Tensor | None
) -> torch.Tensor:
    """rows * activation(factors) + residual. `factors` may have a single column."""
    output, size = torch.empty_like(rows, dtype=torch.float32), rows.numel()
    launch(
        _multiply,
        (divide_up(size, _BLOCK),),
        *(rows, factors, residual, output, size),
        REPEATS=size // factors.numel(),
        ACTIVATION=activation,
        BLOCK=_BLOCK,
    )
    return output


@triton.jit(do_not_specialize=["size"])
def _multiply(
    inputs,
    factors,
    residual,
    output,
    size,
    REPEATS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_inside = places < size
    gates = tl.load(factors + places // REPEATS, is_inside, 0.0).to(tl.float32)
    values = tl.load(inputs + places, is_inside, 0.0).to(tl.float32)
    values = apply_gates(gates, values, ACTIVATION)
    if residual is not None:
        values += tl.load(residual + places, is_inside, 0.0).to(tl.float32)
    tl.store(output + places, values, is_inside)


def insert_features(
    rows: torch.Tensor, indexes: torch.Tensor, features: torch.Tensor, start: int, is_added: bool
) -> torch.Tensor:
    """A row with an index from 0 becomes those features from column `start`, or adds them."""
    output = torch.empty_like(rows, dtype=torch.float32)
    grid, options = _shape_for(*rows.shape)
    tensors, sizes = (rows, indexes, features, output), (start, features.shape[1], *rows.shape)
    launch(_insert_features, grid, *tensors, *sizes, IS_ADDED=is_added, **options)
    return output


@triton.jit(do_not_specialize=["start", "num_rows"])
def _insert_features(
    inputs,
    indexes,
    features,
    output,
    start,
    feature_width,
    num_rows,
    width,
    IS_ADDED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    is_inside = (rows < num_rows) & (columns < width)
    values = tl.load(inputs + rows * width + columns, is_inside, 0.0).to(tl.float32)
    index = tl.load(indexes + rows, rows < num_rows, -1).to(tl.int64)
    own = tl.load(features + index * feature_width + start + columns, is_inside & (index >= 0), 0.0)
    if IS_ADDED:
        own += values
    tl.store(output + rows * width + columns, tl.where(index >= 0, own, values), is_inside)


def rope_angles(
    positions: torch.Tensor, frequencies: torch.Tensor, magnitude: float
) -> torch.Tensor:
    """[row, the cosines and then the sines]. `positions` is [row], or [row, pair]."""
    shape = len(positions), len(frequencies)
    output = frequencies.new_empty(shape[0], 2 * shape[1])
    grid, options = _shape_for(*shape)
    launch(
        _rope_angles,
        grid,
        positions,
        frequencies,
        output,
        float(magnitude),
        *shape,
        IS_BY_PAIR=positions.ndim == 2,
        **options,
    )
    return output


@triton.jit(do_not_specialize=["num_rows"])
def _rope_angles(
    positions,
    frequencies,
    output,
    magnitude,
    num_rows,
    width,
    IS_BY_PAIR: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    is_inside = (rows < num_rows) & (columns < width)
    if IS_BY_PAIR:
        angles = tl.load(positions + rows * width + columns, is_inside, 0).to(tl.float32)
    else:
        angles = tl.load(positions + rows, rows < num_rows, 0).to(tl.float32)
    angles *= tl.load(frequencies + columns, columns < width, 0.0)
    output += rows * 2 * width + columns
    tl.store(output, tl.cos(angles) * magnitude, is_inside)
    tl.store(output + width, tl.sin(angles) * magnitude, is_inside)
