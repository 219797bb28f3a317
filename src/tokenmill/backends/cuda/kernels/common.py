"""What the kernels share, and the only places where Triton's interpreter is treated differently."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tokenmill.backends.cuda.kernels.tuning import is_on

IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
# The interpreter's products are BLAS's, whose order depends on the tile. In float64 that is lost
# when the sum is rounded, so tests can ask for equal bits there too.
ACCUMULATOR = tl.constexpr(tl.float64 if IS_INTERPRETED else tl.float32)
INFINITY = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


class GpuLimits(NamedTuple):
    shared_bytes: int  # for one program
    num_multiprocessors: int
    has_hopper_features: bool  # TMA and programmatic dependent launch


@functools.cache
def gpu_limits() -> GpuLimits:
    if IS_INTERPRETED:
        return GpuLimits(2**30, 2, True)
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    sizes = int(properties["max_shared_mem"]), int(properties["multiprocessor_count"])
    return GpuLimits(*sizes, driver.get_current_target().arch >= 90)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """The compiler may not fuse a multiply and an add: it would do so in some variants only."""
    if "IS_DEPENDENT" in kernel.arg_names:  # it calls `wait_for_inputs`, so it may start early
        is_early = is_on("pdl", "prefetch") and gpu_limits().has_hopper_features
        options["IS_DEPENDENT"] = options["launch_pdl"] = is_early and not IS_INTERPRETED
    with np.errstate(all="ignore") if IS_INTERPRETED else contextlib.nullcontext():
        kernel[grid](*arguments, **options, enable_fp_fusion=False)


def divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


def stages_that_fit(wanted: int, stage_bytes: int, other_bytes: int = 0) -> int:
    """How far loads run ahead. It changes no bit, so it may depend on the GPU."""
    return max(1, min(wanted, (gpu_limits().shared_bytes - other_bytes) // stage_bytes))


@triton.jit
def wait_for_inputs(IS_DEPENDENT: tl.constexpr, IS_LONG: tl.constexpr = False):
    """Comes before any return, and before any access to memory other than the weights.

    A short kernel lets the next one start at once, so that a matmul can prefetch while the matmul
    before it still runs. A long one waits first, which bounds how many kernels hold resources.
    """
    if IS_DEPENDENT:
        if IS_LONG:
            gdc_wait()
            gdc_launch_dependents()
        else:
            gdc_launch_dependents()
            gdc_wait()


@triton.jit
def prefetch(rows, size):
    """Asks L2 for the first 2 KiB at each of the pointers `rows`, which have `size` values."""
    LINE: tl.constexpr = 128 * 8 // rows.dtype.element_ty.primitive_bitwidth
    lines = rows[:, None] + tl.minimum(tl.arange(0, 16) * LINE, size - 1)[None, :]
    PTX: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(PTX, "=r,l", [lines.to(tl.int64)], tl.int32, is_pure=False, pack=1)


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
