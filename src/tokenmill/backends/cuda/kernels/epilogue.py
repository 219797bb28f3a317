"""What a matmul does with a finished [row, output] tile of sums."""

import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.cache import PAGE, locate_rows
from tokenmill.backends.cuda.kernels.common import cap_softly, narrow


@triton.jit
def activate_and_store(
    total,
    rows,
    is_row,
    first_output,
    num_outputs,
    residual,
    output,
    soft_cap,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
):
    ROWS: tl.constexpr = total.shape[0]
    OUTPUTS: tl.constexpr = total.shape[1]
    columns, width = first_output + tl.arange(0, OUTPUTS), num_outputs
    if IS_GATED:
        gates, gated = tl.split(tl.reshape(total, (ROWS, OUTPUTS // 2, 2)))
        total = apply_gates(gates, gated, ACTIVATION)
        columns, width = first_output // 2 + tl.arange(0, OUTPUTS // 2), num_outputs // 2
    else:
        total = _activate(total, ACTIVATION)
    if soft_cap is not None:
        total = cap_softly(total, soft_cap)
    places = rows.to(tl.int64)[:, None] * width + columns[None, :]
    is_inside = is_row[:, None] & (columns < width)[None, :]
    if residual is not None:
        total += tl.load(residual + places, is_inside, 0).to(tl.float32)
    tl.store(output + places, narrow(total, output.dtype.element_ty), is_inside)


@triton.jit
def apply_gates(gates, values, ACTIVATION: tl.constexpr):
    if ACTIVATION == "clamped_swiglu":  # a NaN stays one
        values = tl.where(values > 7, 7.0, tl.where(values < -7, -7.0, values)) + 1
        return _activate(tl.where(gates > 7, 7.0, gates), "quick_gelu") * values
    else:
        return _activate(gates, ACTIVATION) * values


@triton.jit
def _activate(values, ACTIVATION: tl.constexpr):
    if ACTIVATION == "none":
        return values
    elif ACTIVATION == "relu":
        return tl.where(values < 0, 0.0, values)
    elif ACTIVATION == "relu2":
        return tl.where(values < 0, 0.0, values * values)
    elif ACTIVATION == "sigmoid":
        return 1 / (1 + tl.exp(-values))
    elif ACTIVATION == "quick_gelu":
        return values / (1 + tl.exp(-1.702 * values))
    elif ACTIVATION == "silu":
        return values / (1 + tl.exp(-values))
    elif ACTIVATION == "gelu":
        return 0.5 * values * (1 + tl.erf(values * 0.7071067811865476))
    elif ACTIVATION == "tanh":
        return cap_softly(values, 1.0)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        inner = 0.7978845608028654 * (values + 0.044715 * values * values * values)
        return values / (1 + tl.exp(-2 * inner))


@triton.jit
def pair_up(outputs, SIZE: tl.constexpr, PAIRS: tl.constexpr, ARE_ADJACENT: tl.constexpr):
    """Reorders each head's outputs so that the two that rope turns together are neighbours."""
    if ARE_ADJACENT:
        return outputs
    else:
        places = outputs % SIZE
        paired = outputs - places + places // 2 + places % 2 * PAIRS
        return tl.where(places < 2 * PAIRS, paired, outputs)


@triton.jit
def rotate_and_store(
    total,
    rows,
    is_row,
    first_output,
    queries,
    angles,
    positions,
    table_starts,
    tables,
    pages,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    ARE_ADJACENT: tl.constexpr,
):
    """As the kernel in cache.py, to the bit, for outputs in the order of `pair_up`."""
    ROWS: tl.constexpr = total.shape[0]
    OUTPUTS: tl.constexpr = total.shape[1]
    columns = first_output + tl.arange(0, OUTPUTS)[None, :]
    heads, rows, is_row = columns // SIZE, rows[:, None], is_row[:, None]
    if angles is not None:
        firsts, seconds = tl.split(tl.reshape(total, (ROWS, OUTPUTS // 2, 2)))
        partners = tl.reshape(tl.join(-seconds, firsts), (ROWS, OUTPUTS))
        is_rotated = is_row & (heads < HEADS + KV_HEADS) & (columns % SIZE < 2 * PAIRS)
        angles += rows * (2 * PAIRS) + columns % SIZE // 2
        cosines, sines = tl.load(angles, is_rotated, 1.0), tl.load(angles + PAIRS, is_rotated, 0.0)
        total = total * cosines + tl.where(is_rotated, partners, 0.0) * sines

    narrowed = narrow(total, pages.dtype.element_ty)
    outputs = pair_up(columns, SIZE, PAIRS, ARE_ADJACENT)
    queries += rows.to(tl.int64) * (HEADS * SIZE) + outputs
    tl.store(queries, narrowed, is_row & (heads < HEADS))
    offsets, is_stored = locate_rows(positions, table_starts, tables, rows, is_row, SIZE, PAGE_SIZE)
    pages += offsets + (heads - HEADS) * (PAGE * SIZE) + outputs % SIZE
    tl.store(pages, narrowed, is_stored & (heads >= HEADS) & (heads < HEADS + 2 * KV_HEADS))
