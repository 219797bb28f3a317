"""Turns stored codes into weights, inside other kernels. `stored.py` has their layout.

A weight is computed in float32, and then rounded once.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels import stored as layout
from tokenmill.backends.cuda.kernels.common import add_product, narrow

_RUN, _PADDED = tl.constexpr(layout.RUN), tl.constexpr(layout.PADDED_COLUMNS)
_BLOCK = tl.constexpr(128)  # every tile's depth is a multiple


class Located(NamedTuple):
    """Some outputs of one matrix."""

    low: Any
    arguments: layout.Arguments
    matrix: Any
    outputs: Any
    num_outputs: Any
    padded_depth: Any


@triton.jit
def locate(low, arguments, matrix, outputs, num_outputs, depth):
    matrix, padded = tl.cast(matrix, tl.int64), tl.cdiv(depth, _PADDED) * _PADDED
    return Located(low, arguments, matrix, outputs.to(tl.int64), num_outputs, padded)


@triton.jit
def read_weights(stored, columns, KIND: tl.constexpr):
    """In float32, at any `columns` inside the padded depth, which broadcast with the outputs."""
    codes = _read_codes(stored, columns // _RUN, columns % _RUN, KIND)
    scale, minimum = _read_factors(stored, _find_places(stored, columns), KIND)
    return _apply(codes, scale, minimum, KIND)


@triton.jit
def add_stored_products(
    total, operands, start, stop, KIND: tl.constexpr, HAS_TAIL: tl.constexpr, DEPTH: tl.constexpr
):
    inputs, is_row, stored = operands
    steps = tl.arange(0, _RUN)
    for turn in range(start, stop, DEPTH):
        for ahead in tl.static_range(0, DEPTH, _BLOCK):
            block = turn // _BLOCK + ahead // _BLOCK
            if HAS_TAIL:  # past the end, the last block is read again, and multiplies zeros
                block = tl.minimum(block, (stop - 1) // _BLOCK)
            for run in tl.static_range(_BLOCK // _RUN):
                first = turn + ahead + run * _RUN
                is_input = is_row[:, None]
                if HAS_TAIL:
                    is_input &= steps[None, :] < stop - first
                left = tl.load(inputs + first + steps[None, :], is_input, 0.0)
                right = _read_run(stored, block, run, steps[:, None], KIND)
                total = add_product(total, left, narrow(right, left.dtype))
    return total


@triton.jit
def _read_run(stored, block, RUN: tl.constexpr, steps, KIND: tl.constexpr):
    """[step, output]. Unless spans are scattered, each output's factors are read just once."""
    codes = _read_codes(stored, RUN, steps, KIND, block)
    first = block * _BLOCK + RUN * _RUN
    if stored.arguments.places is not None:
        scale, minimum = _read_factors(stored, _find_places(stored, first + steps), KIND)
    else:
        scale, minimum = _read_factors(stored, first, KIND)
        if KIND.least_span < _RUN:
            later_scale, later_minimum = _read_factors(stored, first + _RUN // 2, KIND)
            scale = tl.where(steps < _RUN // 2, scale, later_scale)
            minimum = tl.where(steps < _RUN // 2, minimum, later_minimum)
    return _apply(codes, scale, minimum, KIND)


@triton.jit
def _read_codes(stored, run, steps, KIND: tl.constexpr, block=0):
    codes = _read_plane(stored.low, stored, block, run, steps, KIND.low_bits)
    if KIND.high_bits > 0:
        codes |= _read_plane(stored.arguments.high, stored, block, run, steps, KIND.high_bits) << 4
    return codes


@triton.jit
def _read_plane(plane, stored, block, run, steps, BITS: tl.constexpr):
    """`run` counts from the start of `block`. Runs that share bytes get one load."""
    LAYERS: tl.constexpr = 8 // BITS
    if BITS == 1:
        own_run, layer = (block + run // 4) // 2, (4 * block + run) % LAYERS
    else:
        own_run, layer = block * (4 // LAYERS) + run // LAYERS, run % LAYERS
    row_bytes = stored.padded_depth // _PADDED * (_PADDED // LAYERS)  # so, plainly aligned
    rows = (stored.matrix * stored.num_outputs + stored.outputs) * row_bytes
    loaded = tl.load(plane + rows + (own_run * _RUN + steps))
    return loaded.to(tl.int32) >> layer * BITS & (1 << BITS) - 1


@triton.jit
def _find_places(stored, columns):
    places = stored.arguments.places
    if places is None:
        return columns
    else:
        return tl.load(places + stored.matrix * stored.padded_depth + columns)


@triton.jit
def _read_factors(stored, places, KIND: tl.constexpr):
    fields = stored.arguments
    unit = _read_field(fields.scale_unit, stored, places, KIND.scale_unit)
    scale, minimum = unit, unit
    if fields.scale_multiple is not None:
        scale *= _read_field(fields.scale_multiple, stored, places, KIND.scale_multiple)
    if fields.minimum_unit is not None:
        minimum = _read_field(fields.minimum_unit, stored, places, KIND.minimum_unit)
    if fields.minimum_multiple is not None:
        minimum *= _read_field(fields.minimum_multiple, stored, places, KIND.minimum_multiple)
    return scale, minimum


@triton.jit
def _read_field(numbers, stored, places, FIELD: tl.constexpr):
    spans = stored.matrix * (stored.arguments.num_covered // FIELD.span) + places // FIELD.span
    loaded = tl.load(numbers + stored.outputs + spans * stored.num_outputs)
    if FIELD.number == "integer":
        return (loaded.to(tl.int32) - FIELD.bias).to(tl.float32)
    elif FIELD.number == "e4m3":
        return _widen_e4m3(loaded.to(tl.int32))
    elif FIELD.number == "e8m0":
        return (loaded.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return loaded.to(tl.float32)


@triton.jit
def _apply(codes, scale, minimum, KIND: tl.constexpr):
    if KIND.levels == "even":  # as the end of 2^23's bits, which is faster than a conversion
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 - KIND.lowest_level)
    elif KIND.levels == "e4m3":
        levels = _widen_e4m3(codes)
    elif KIND.levels == "fp4":
        levels = _as_float16((codes & 7) << 9 | (codes & 8) << 12) * 2**14
    else:
        low = tl.where(codes < 4, KIND.table[0], KIND.table[1])
        word = tl.where(codes < 8, low, tl.where(codes < 12, KIND.table[2], KIND.table[3]))
        levels = (word << 24 - (codes & 3) * 8 >> 24).to(tl.float32)
    if KIND.has_minimum:
        return tl.fma(levels, scale, -minimum)
    else:
        return levels * scale


@triton.jit
def _widen_e4m3(bits):
    """By hand, since GPUs before Ada have no instruction for it."""
    return _as_float16((bits & 0x7F) << 7 | (bits & 0x80) << 8) * 256


@triton.jit
def _as_float16(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
