"""What the kernels share, and the only places where Triton's interpreter is treated differently."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
# The interpreter's products are BLAS's, whose order depends on the tile. In float64 that is lost
# when the sum is rounded, so tests can ask for equal bits there too.
ACCUMULATOR = tl.constexpr(tl.float64 if IS_INTERPRETED else tl.float32)
INFINITY = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """The compiler may not fuse a multiply and an add: it would do so in some variants only."""
    with np.errstate(all="ignore") if IS_INTERPRETED else contextlib.nullcontext():
        kernel[grid](*arguments, **options, enable_fp_fusion=False)


def divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


def stages_that_fit(wanted: int, stage_bytes: int, other_bytes: int = 0) -> int:
    """How far loads run ahead. It changes no bit, so it may depend on the GPU."""
    if IS_INTERPRETED:
        return wanted
    return max(1, min(wanted, (_shared_memory_bytes() - other_bytes) // stage_bytes))


@functools.cache
def _shared_memory_bytes() -> int:
    driver = triton.runtime.driver.active
    return int(driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"])


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """Rounds float32 to the nearest value of `dtype`."""
    if IS_INTERPRETED and dtype == tl.bfloat16:  # which it would truncate
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def widen_int8(codes, dtype: tl.constexpr):
    if IS_INTERPRETED:  # which cannot make bfloat16 from integers
        return narrow(codes.to(tl.float32), dtype)
    else:
        return codes.to(dtype)


@triton.jit
def widen_nibbles(words, NIBBLE: tl.constexpr, dtype: tl.constexpr):
    """One nibble of each int16, as a 16-bit float. It is made the end of a power of two's bits."""
    POWER: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024
    BITS: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
    if IS_INTERPRETED:
        raised = (words >> 4 * NIBBLE & 15 | BITS).to(dtype, bitcast=True)
        return narrow(raised.to(tl.float32) - POWER, dtype)
    else:  # the same for two words at once, which the compiler does not find by itself
        PTX: tl.constexpr = (
            f"shr.b32 $0, $1, {4 * NIBBLE}; lop3.b32 $0, $0, 0x000F000F, {BITS * 0x10001}, 0xEA;"
        )
        raised = tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.int16, is_pure=True, pack=2)
        return raised.to(dtype, bitcast=True) - POWER


@triton.jit
def multiply_add(left, right, added):
    """Rounded once, to their type."""
    if IS_INTERPRETED:  # whose bfloat16 arithmetic is wrong
        exact = left.to(tl.float32) * right.to(tl.float32) + added.to(tl.float32)
        return narrow(exact, left.dtype)
    else:
        return tl.fma(left, right, added)


@triton.jit
def add_product(total, left, right):
    """total + left @ right, added into `total` in order along the depth."""
    if IS_INTERPRETED:  # whose bfloat16 arithmetic is wrong
        left, right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        return tl.dot(left, right, total.to(tl.float64), out_dtype=tl.float64).to(total.dtype)
    else:
        return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def cap_softly(values, cap):
    """cap * tanh(values / cap)"""
    return cap - 2 * cap / (tl.exp(values * (2 / cap)) + 1)
