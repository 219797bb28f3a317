"""Short convolutions and scans. Each kernel has one variant for every size of step.

Their inputs are plain products, and so float32.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import divide_up, launch, narrow, power_of_two_from
from tokenmill.models.recurrence import TILE_COLUMNS, ScanConfig

_CHANNEL_BLOCK = 512


class StateStep(NamedTuple):
    """What the kernels know of a step's states."""

    pool: torch.Tensor  # [part, page, value]: a page's parts follow each other in a state
    pages: torch.Tensor  # [state, page]; a sequence's own state has the sequence's number
    # [sequence, 4]: first row, whether it starts from zeros, first write, end of its writes
    sequences: torch.Tensor
    writes: torch.Tensor  # [write, 2]: the row before which it is made, and the state or -1
    owners: torch.Tensor  # [row]: its sequence, or -1 for padding

    def arguments(self, offset: int) -> dict[str, object]:
        """For a kernel that reads and writes the states' values from `offset` on."""
        num_parts, num_pages, part_size = self.pool.shape
        tables = {"pages": self.pages, "sequences": self.sequences, "writes": self.writes}
        sizes = {"STATE_PAGES": self.pages.shape[1], "PARTS": num_parts, "PART": part_size}
        return {"pool": self.pool, "num_pages": num_pages, "offset": offset, **tables, **sizes}


class ConvTensors(NamedTuple):
    taps: torch.Tensor  # [tap, channel]
    bias: torch.Tensor | None


class ScanTensors(NamedTuple):
    conv: ConvTensors
    heads: torch.Tensor  # [head, 4]: key head, rate, step bias, skip
    norm: torch.Tensor  # for all the heads' columns


@triton.jit
def _locate(pool, num_pages, pages, offsets, is_inside, PARTS: tl.constexpr, PART: tl.constexpr):
    """Pointers to values of the state that has `pages`."""
    parts = offsets // PART
    page = tl.load(pages + parts // PARTS, is_inside, 0)
    return pool + ((parts % PARTS).to(tl.int64) * num_pages + page) * PART + offsets % PART


def convolve(
    projected: torch.Tensor, start: int | None, layer: ConvTensors, step: StateStep, offset: int
) -> torch.Tensor:
    """SiLU of the convolved columns from `start`, or without one, `GatedConvolution`."""
    (num_taps, width), (num_rows, stride) = layer.taps.shape, projected.shape
    history = projected.new_empty(len(step.sequences), num_taps - 1, width)
    output = history.new_empty(num_rows, width)
    sizes = {"START": start, "WIDTH": width, "STRIDE": stride, "TAPS": num_taps}
    sizes["BLOCK"] = _CHANNEL_BLOCK
    num_blocks = divide_up(width, _CHANNEL_BLOCK)
    grid = len(step.sequences), num_blocks
    launch(_exchange_history, grid, projected, history, **step.arguments(offset), **sizes)
    tensors = projected, history, *layer, step.sequences, step.owners, output
    launch(_convolve, (num_rows, num_blocks), *tensors, **sizes)
    return output


@triton.jit
def _input_at(projected, history_end, row, first_row, channels, START: tl.constexpr, WIDTH, STRIDE):
    """A row before the sequence's first is in its history."""
    is_inside = channels < WIDTH
    own = projected + row.to(tl.int64) * STRIDE + channels
    if row < first_row:
        values = tl.load(history_end + (row - first_row) * WIDTH + channels, is_inside, 0.0)
    elif START is None:
        values = tl.load(own, is_inside, 0.0) * tl.load(own + 2 * WIDTH, is_inside, 0.0)
    else:
        values = tl.load(own + START, is_inside, 0.0)
    return values


@triton.jit(do_not_specialize=["num_pages"])
def _exchange_history(
    projected,
    history,
    pool,
    num_pages,
    offset,
    pages,
    sequences,
    writes,
    STATE_PAGES: tl.constexpr,
    PARTS: tl.constexpr,
    PART: tl.constexpr,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Reads a sequence's earlier inputs from its state, and writes the later ones."""
    sequence = tl.program_id(0)
    first_row, is_new = tl.load(sequences + 4 * sequence), tl.load(sequences + 4 * sequence + 1)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_inside = channels < WIDTH
    history += sequence.to(tl.int64) * (TAPS - 1) * WIDTH
    for tap in tl.static_range(TAPS - 1):
        values = tl.zeros((BLOCK,), tl.float32)
        if is_new == 0:
            own_pages, places = pages + sequence * STATE_PAGES, offset + tap * WIDTH + channels
            stored = _locate(pool, num_pages, own_pages, places, is_inside, PARTS, PART)
            values = tl.load(stored, is_inside, 0.0)
        tl.store(history + tap * WIDTH + channels, values, is_inside)
    tl.debug_barrier()
    history += (TAPS - 1) * WIDTH
    for write in range(
        tl.load(sequences + 4 * sequence + 2), tl.load(sequences + 4 * sequence + 3)
    ):
        end_row, state = tl.load(writes + 2 * write), tl.load(writes + 2 * write + 1)
        if state >= 0:
            for tap in tl.static_range(TAPS - 1):
                row, written = end_row + 1 - TAPS + tap, offset + tap * WIDTH + channels
                later = _input_at(
                    projected, history, row, first_row, channels, START, WIDTH, STRIDE
                )
                target_pages = pages + state * STATE_PAGES
                target = _locate(pool, num_pages, target_pages, written, is_inside, PARTS, PART)
                tl.store(target, later, is_inside)


@triton.jit
def _convolve(
    projected,
    history,
    taps,
    bias,
    sequences,
    owners,
    output,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_inside = channels < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    sequence = tl.load(owners + row)
    if sequence >= 0:
        first_row = tl.load(sequences + 4 * sequence)
        history_end = history + (sequence.to(tl.int64) + 1) * (TAPS - 1) * WIDTH
        if bias is not None:
            total = tl.load(bias + channels, is_inside, 0.0)
        for tap in tl.static_range(TAPS):
            at = row + 1 - TAPS + tap
            values = _input_at(
                projected, history_end, at, first_row, channels, START, WIDTH, STRIDE
            )
            total += values * tl.load(taps + tap * WIDTH + channels, is_inside, 0.0)
        if START is None:
            gates = projected + row.to(tl.int64) * STRIDE + WIDTH + channels
            total *= tl.load(gates, is_inside, 0.0)
        else:
            total *= tl.sigmoid(total)
    tl.store(output + row.to(tl.int64) * WIDTH + channels, total, is_inside)


def scan(
    channels: torch.Tensor,
    steps: torch.Tensor,
    config: ScanConfig,
    heads: torch.Tensor,
    step: StateStep,
    offset: int,
) -> torch.Tensor:
    """A program holds one tile of one head in registers, and takes a sequence's rows in turn."""
    output = channels.new_zeros(len(channels), config.value_width)
    query_start, key_start, value_start = config.channel_starts
    launch(
        _scan,
        (len(step.sequences), config.num_heads, divide_up(config.value_size, TILE_COLUMNS)),
        channels,
        steps,
        heads,
        output,
        *map(float, config.step_limits),
        **step.arguments(offset),
        IS_DELTA=config.rule == "delta",
        HEADS=config.num_heads,
        KEY_SIZE=config.key_size,
        VALUE_SIZE=config.value_size,
        CHANNELS=channels.shape[1],
        QUERY_START=query_start,
        KEY_START=key_start,
        VALUE_START=value_start,
        DEPTH=power_of_two_from(config.key_size),
        COLUMNS=TILE_COLUMNS,
        num_warps=4 if config.key_size <= 128 else 8,
    )
    return output


@triton.jit
def _softplus(x):
    """Where 1 + e^x would lose the digits of e^x, a series takes the place of its logarithm."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["num_pages"])
def _scan(
    channels,
    steps,
    heads,
    output,
    min_step,
    max_step,
    pool,
    num_pages,
    offset,
    pages,
    sequences,
    writes,
    STATE_PAGES: tl.constexpr,
    PARTS: tl.constexpr,
    PART: tl.constexpr,
    IS_DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    QUERY_START: tl.constexpr,
    KEY_START: tl.constexpr,
    VALUE_START: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    sequence, head, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    entry = sequences + 4 * sequence
    first_row, is_new = tl.load(entry), tl.load(entry + 1)
    depths, columns = tl.arange(0, DEPTH), tile * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_value = depths < KEY_SIZE, columns < VALUE_SIZE
    key_columns = tl.load(heads + 4 * head).to(tl.int32) * KEY_SIZE + depths
    columns += head * VALUE_SIZE
    rate, step_bias = tl.load(heads + 4 * head + 1), tl.load(heads + 4 * head + 2)
    skip = tl.load(heads + 4 * head + 3)

    offset += (head * tl.num_programs(2) + tile) * (KEY_SIZE * COLUMNS)
    places = offset + depths[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_inside = is_key[:, None] & is_value[None, :]
    state = tl.zeros((DEPTH, COLUMNS), tl.float32)
    if is_new == 0:
        own_pages = pages + sequence * STATE_PAGES
        stored = _locate(pool, num_pages, own_pages, places, is_inside, PARTS, PART)
        state = tl.load(stored, is_inside, 0.0)

    for write in range(tl.load(entry + 2), tl.load(entry + 3)):
        end_row, target = tl.load(writes + 2 * write), tl.load(writes + 2 * write + 1)
        for row in range(first_row.to(tl.int64), end_row.to(tl.int64)):
            own = channels + row * CHANNELS
            queries = tl.load(own + QUERY_START + key_columns, is_key, 0.0)
            keys = tl.load(own + KEY_START + key_columns, is_key, 0.0)
            values = tl.load(own + VALUE_START + columns, is_value, 0.0)
            own_steps = steps + row * (2 * HEADS if IS_DELTA else HEADS) + head
            step = _softplus(tl.load(own_steps) + step_bias)
            step = tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step))
            state *= tl.exp(-rate * step)
            if IS_DELTA:
                queries *= tl.rsqrt(tl.sum(queries * queries) + 1e-6) * KEY_SIZE**-0.5
                keys *= tl.rsqrt(tl.sum(keys * keys) + 1e-6)
                strength = 1 / (1 + tl.exp(-tl.load(own_steps + HEADS)))
                update = (values - tl.sum(state * keys[:, None], 0)) * strength
            else:
                update = values * step
            state += keys[:, None] * update[None, :]
            results = tl.sum(state * queries[:, None], 0) + values * skip
            tl.store(output + row * (HEADS * VALUE_SIZE) + columns, results, is_value)
        first_row = end_row
        if target >= 0:
            target_pages = pages + target * STATE_PAGES
            written = _locate(pool, num_pages, target_pages, places, is_inside, PARTS, PART)
            tl.store(written, state, is_inside)


def normalize_gated(
    rows: torch.Tensor,
    projected: torch.Tensor,
    config: ScanConfig,
    weight: torch.Tensor | None,
    dtype: torch.dtype,
    mean_squares: torch.Tensor | None = None,
) -> torch.Tensor:
    """Without a weight, only each row's mean square. It can be given, if GPUs share the row."""
    width = config.norm_width
    output = rows.new_empty(len(rows)) if weight is None else torch.empty_like(rows, dtype=dtype)
    launch(
        _normalize_gated,
        (len(rows), rows.shape[1] // width),
        *(rows, projected, weight, mean_squares, output, float(config.epsilon)),
        GATES_FIRST=config.rule == "mamba",
        STRIDE=projected.shape[1],
        WIDTH=width,
        BLOCK=power_of_two_from(width),
        num_warps=min(max(power_of_two_from(width) // 512, 1), 8),
    )
    return output


@triton.jit
def _normalize_gated(
    rows,
    projected,
    weight,
    mean_squares,
    output,
    epsilon,
    GATES_FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, is_inside = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK) < WIDTH
    columns = tl.program_id(1) * WIDTH + tl.arange(0, BLOCK)
    places = row * tl.num_programs(1) * WIDTH + columns
    values = tl.load(rows + places, is_inside, 0.0)
    gates = tl.load(projected + row * STRIDE + columns, is_inside, 0.0)
    gates *= tl.sigmoid(gates)
    if GATES_FIRST:
        values *= gates
    mean_square = tl.sum(values * values) / WIDTH
    if weight is None:
        tl.store(output + row, mean_square)
    else:
        if mean_squares is not None:
            mean_square = tl.load(mean_squares + row)
        values = (
            values * tl.rsqrt(mean_square + epsilon) * tl.load(weight + columns, is_inside, 0.0)
        )
        if not GATES_FIRST:
            values *= gates
        tl.store(output + places, narrow(values, output.dtype.element_ty), is_inside)
