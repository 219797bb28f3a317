"""The matmul for many rows of one 16-bit matrix, on Hopper's tensor memory accelerator."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenmill.backends.cuda.kernels.common import (
    ACCUMULATOR,
    add_product,
    divide_up,
    gpu_limits,
    launch,
    stages_that_fit,
    wait_for_inputs,
)
from tokenmill.backends.cuda.kernels.epilogue import activate_and_store
from tokenmill.backends.cuda.kernels.formats import PackedMatrices
from tokenmill.backends.cuda.kernels.tiles import Tile, place_tile
from tokenmill.models.ops import Activation

_BARRIER_BYTES = 1024


def launch_with_tma(
    rows: torch.Tensor,
    weights: PackedMatrices,
    activation: Activation,
    residual: torch.Tensor | None,
    soft_cap: float | None,
    output: torch.Tensor,
    tile: Tile,
) -> None:
    num_programs = divide_up(len(rows), tile.rows) * divide_up(weights.num_outputs, tile.outputs)
    is_persistent = tile.kernel == "persistent"
    other_bytes = _BARRIER_BYTES
    if is_persistent:  # it loads its next tile during the epilogue, which needs its own memory
        num_programs = min(num_programs, gpu_limits().num_multiprocessors)
        other_bytes += tile.rows * (tile.outputs // 2 >> weights.is_gated) * output.element_size()
    stage_bytes = (tile.rows + tile.outputs) * tile.depth * rows.element_size()
    launch(
        _matmul_tma,
        (num_programs,),
        TensorDescriptor.from_tensor(rows, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(weights.values[0], [tile.outputs, tile.depth]),
        *(weights.bias, residual, output, soft_cap),
        *(len(rows), weights.num_outputs, weights.depth, weights.split_depth),
        ACTIVATION=activation,
        IS_GATED=weights.is_gated,
        IS_SPLIT=weights.num_splits > 1,
        IS_PERSISTENT=is_persistent,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=tile.depth,
        num_warps=tile.num_warps,
        num_stages=stages_that_fit(tile.num_stages, stage_bytes, other_bytes),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _matmul_tma(
    inputs,
    weights,
    bias,
    residual,
    output,
    soft_cap,
    num_rows,
    num_outputs,
    depth,
    split_depth,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    IS_SPLIT: tl.constexpr,
    IS_PERSISTENT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT, IS_LONG=True)
    num_row_tiles, num_output_tiles = tl.cdiv(num_rows, ROWS), tl.cdiv(num_outputs, OUTPUTS)
    first, end, step = tl.program_id(0), num_row_tiles * num_output_tiles, tl.num_programs(0)
    # Its own counter, as the loads run a tile ahead of the epilogue.
    finished = first - step
    FLATTENS: tl.constexpr = IS_PERSISTENT and not IS_SPLIT
    for index in tl.range(first, end, step, flatten=FLATTENS):
        row_tile, output_tile = place_tile(index, num_row_tiles, num_output_tiles)
        corner = row_tile * ROWS, output_tile * OUTPUTS
        if IS_SPLIT:
            total = tl.full((ROWS, OUTPUTS), 0, tl.float32)
            for start in range(0, depth, split_depth):
                stop = tl.minimum(start + split_depth, depth)
                total += _multiply(inputs, weights, corner, start, stop, ROWS, OUTPUTS, DEPTH)
        else:
            total = _multiply(inputs, weights, corner, 0, depth, ROWS, OUTPUTS, DEPTH)

        finished += step
        row_tile, output_tile = place_tile(finished, num_row_tiles, num_output_tiles)
        rows = row_tile * ROWS + tl.arange(0, ROWS)
        # In halves, which spills no registers and takes half the shared memory.
        halves = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, OUTPUTS // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            own, first_output = halves[half], output_tile * OUTPUTS + half * (OUTPUTS // 2)
            if bias is not None:
                columns = first_output + tl.arange(0, OUTPUTS // 2)
                own += tl.load(bias + columns, columns < num_outputs, 0.0)[None, :]
            activate_and_store(
                own,
                rows,
                rows < num_rows,
                first_output,
                num_outputs,
                residual,
                output,
                soft_cap,
                ACTIVATION,
                IS_GATED,
            )


@triton.jit
def _multiply(
    inputs,
    weights,
    corner,
    start,
    stop,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """What lies outside a tensor is loaded as zeros."""
    total = tl.full((ROWS, OUTPUTS), 0, ACCUMULATOR)
    for turn in range(tl.cdiv(stop - start, DEPTH)):
        left = inputs.load([corner[0], start + turn * DEPTH])
        right = weights.load([corner[1], start + turn * DEPTH])
        total = add_product(total, left, tl.trans(right))
    return total.to(tl.float32)
