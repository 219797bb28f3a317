"""Each format's tensors, as the pieces of blocks. A module's own tensors say what it is."""

import math
from typing import NamedTuple

import numpy as np

from tokenmill.checkpoints.blocks.grouped_types import Codes, GroupedType
from tokenmill.checkpoints.quantized import words
from tokenmill.checkpoints.quantized.modules import Module, Pieces, divide_up, read
from tokenmill.checkpoints.quantized.schemes import Scheme
from tokenmill.checkpoints.tensors import DTYPES, Entry, Shape, Tensor, to_float32

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # of the outputs in a word
_INTEGERS: dict[int, Codes] = {4: "int4", 8: "int8"}


class _Grid(NamedTuple):
    """How a tensor of scales or of zeros covers its matrix."""

    num_rows: int  # that share a value
    group_size: int | None
    num_groups: int

    def spread(self, values: Tensor, num_rows: int) -> Tensor:
        """[row, group]"""
        return values.reshape(-1, self.num_groups).take(np.arange(num_rows) // self.num_rows, 0)


def read_bytes(module: Module, scheme: Scheme) -> None:
    """FP8 or int8, a byte for each weight."""
    weight = module.take_matrix("weight", "F8_E4M3", "I8")
    suffix = next((s for s in ("weight_scale_inv", "scale") if s in module), "weight_scale")
    scales, number = module.take_scales(suffix)  # whatever their name, they multiply
    grid, num_rows = _find_grid(module, scheme, scales, weight.shape), weight.shape[0]
    is_fp8, zeros = weight.dtype_name == "F8_E4M3", None
    if "weight_zero_point" in module:
        zeros = module.take("weight_zero_point", weight.dtype_name, shape=scales.shape)
        module.require(not (is_fp8 and read(zeros).any()), "has zero points for floats")
        zeros = zeros if read(zeros).any() else None

    def read_pieces() -> Pieces:
        codes, own_scales = read(weight).view(np.uint8), grid.spread(read(scales), num_rows)
        if is_fp8:
            _refuse_nan(module, codes)
            return Pieces(codes, own_scales)
        own_zeros = grid.spread(read(zeros).view(np.uint8) ^ 128, num_rows) if zeros else None
        return Pieces(codes ^ 128, own_scales, own_zeros)

    kind = GroupedType("fp8" if is_fp8 else "int8", grid.group_size, number, bool(zeros))
    module.present(kind, weight.shape, read_pieces)


def read_packed_integers(module: Module, scheme: Scheme) -> None:
    """compressed-tensors' `pack-quantized`"""
    packed = module.take_matrix("weight_packed", "I32")
    shape = tuple(read(module.take("weight_shape", "I64", "I32", shape=(2,))).tolist())
    num_bits = _count_bits(module, packed.shape[1], shape[1])
    module.require(packed.shape[0] == shape[0], f"has the weight_shape {shape}")
    scales, number = module.take_scales("weight_scale")
    grid, zeros = _find_grid(module, scheme, scales, shape), None
    if "weight_zero_point" in module:
        zeros = module.take("weight_zero_point", "I32", "I8")
        packed_shape = (divide_up(shape[0] * num_bits, 32), grid.num_groups)
        is_shaped = zeros.shape == (scales.shape if zeros.dtype_name == "I8" else packed_shape)
        module.require(is_shaped, f"gives its weight_zero_point the shape {zeros.shape}")
    order = _take_order(module, "weight_g_idx", shape[1], grid.group_size)

    def read_zeros(zeros: Entry) -> Tensor:
        if zeros.dtype_name == "I8":
            return grid.spread(read(zeros).view(np.uint8) + 2 ** (num_bits - 1), shape[0])
        return words.unpack(read(zeros).T, num_bits).T[: shape[0]]

    def read_pieces() -> Pieces:
        codes = read(packed)
        if order is not None:
            codes = words.transpose(words.reorder(words.transpose(codes), order, num_bits))
        own_zeros = read_zeros(zeros) if zeros else None
        return Pieces(codes, grid.spread(read(scales), shape[0]), own_zeros, column_order=order)

    kind = GroupedType(_INTEGERS[num_bits], grid.group_size, number, bool(zeros), order is not None)
    module.present(kind, shape, read_pieces)


def read_fp4(module: Module, suffix: str) -> None:
    """NVFP4, from ModelOpt or compressed-tensors, and the latter's MXFP4."""
    codes = module.take_matrix(suffix, "U8")
    shape = num_rows, num_columns = codes.shape[0], 2 * codes.shape[1]
    divides = "weight_global_scale" in module
    if not divides and "weight_scale_2" not in module:
        _present_mxfp4(module, codes, "weight_scale", shape)
        return
    scales, number = module.take_scales("weight_scale", (num_rows, divide_up(num_columns, 16)))
    factor = module.take("weight_global_scale" if divides else "weight_scale_2", *DTYPES)
    module.require(math.prod(factor.shape) == 1, f"has {factor.shape} global scales")

    def read_pieces() -> Pieces:
        _refuse_nan(module, read(scales))
        value = to_float32(read(factor).reshape(1))
        return Pieces(read(codes), read(scales), matrix_scale=1 / value if divides else value)

    module.present(GroupedType("nvfp4", 16, number), shape, read_pieces)


def read_mxfp4(module: Module) -> None:
    """As gpt-oss has it."""
    codes = module.take("weight_blocks", "U8")
    module.require(codes.shape[2:] == (16,), f"gives its blocks the shape {codes.shape}")
    _present_mxfp4(module, codes, "weight_scales", (codes.shape[0], 32 * codes.shape[1]))


def read_awq(module: Module, scheme: Scheme) -> None:
    packed = module.take_matrix("qweight", "I32")
    shape = num_rows, num_columns = 8 * packed.shape[1], packed.shape[0]
    group_size, num_groups = (
        scheme.group_size,
        divide_up(num_columns, scheme.group_size or num_columns),
    )
    module.require(num_columns % 8 == 0, f"has {num_columns} inputs")
    scales, number = module.take_scales("scales", (num_groups, num_rows))
    zeros = module.take("qzeros", "I32", shape=(num_groups, packed.shape[1]))

    def read_pieces() -> Pieces:
        by_word = words.unpack(read(zeros), 4).reshape(num_groups, -1, 8)
        own_zeros = by_word.take(np.argsort(_AWQ_ORDER), 2).reshape(num_groups, -1)
        codes = words.transpose_nibbles(read(packed), _AWQ_ORDER)
        return Pieces(codes, read(scales).T, own_zeros.T)

    module.present(GroupedType("int4", group_size, number, has_zeros=True), shape, read_pieces)


def read_gptq(module: Module, scheme: Scheme) -> None:
    """Its configuration may give each module other settings, so they are read off the shapes."""
    packed, zeros = module.take_matrix("qweight", "I32"), module.take_matrix("qzeros", "I32")
    num_rows, num_groups = packed.shape[1], zeros.shape[0]
    num_bits = _count_bits(module, zeros.shape[1], num_rows)
    num_columns = packed.shape[0] * 32 // num_bits
    scales, number = module.take_scales("scales", (num_groups, num_rows))
    group_size = _find_group_size(module, scheme.group_size, num_groups, num_columns)
    order = _take_order(module, "g_idx", num_columns, group_size)

    def read_zeros() -> Tensor:
        # GPTQModel lowers a whole word at once, so that a zero point of 0 borrows from the next.
        ones = (2**32 - 1) // (2**num_bits - 1) * scheme.has_lowered_zeros
        return words.unpack(read(zeros).view(np.uint32) + ones, num_bits)[:, :num_rows]

    has_zeros = bool((read_zeros() != 2 ** (num_bits - 1)).any())

    def read_pieces() -> Pieces:
        codes = read(packed) if order is None else words.reorder(read(packed), order, num_bits)
        own_zeros = read_zeros().T if has_zeros else None
        return Pieces(words.transpose(codes), read(scales).T, own_zeros, column_order=order)

    kind = GroupedType(_INTEGERS[num_bits], group_size, number, has_zeros, order is not None)
    module.present(kind, (num_rows, num_columns), read_pieces)


def _present_mxfp4(module: Module, codes: Entry, scales_suffix: str, shape: Shape) -> None:
    scales, number = module.take_scales(scales_suffix, (shape[0], divide_up(shape[1], 32)))
    module.present(
        GroupedType("mxfp4", 32, number),
        shape,
        lambda: Pieces(read(codes).reshape(shape[0], -1), read(scales)),
    )


def _find_grid(module: Module, scheme: Scheme, scales: Entry, shape: Shape) -> _Grid:
    (num_rows, num_columns), count = shape, math.prod(scales.shape)
    if count == 1:
        return _Grid(num_rows, None, 1)
    # The blocks at the edges may be partial, so the shapes do not tell a block's size.
    if scheme.block_shape:
        height, width = scheme.block_shape
        num_groups = divide_up(num_columns, width)
        if (scales.shape[0], count // scales.shape[0]) == (divide_up(num_rows, height), num_groups):
            return _Grid(height, width, num_groups)
    module.require(scales.shape[0] == num_rows, f"gives its scales the shape {scales.shape}")
    num_groups = count // num_rows
    return _Grid(
        1, _find_group_size(module, scheme.group_size, num_groups, num_columns), num_groups
    )


def _find_group_size(
    module: Module, declared: int | None, num_groups: int, num_columns: int
) -> int | None:
    if declared and divide_up(num_columns, declared) == num_groups:
        return declared
    module.require(
        num_columns % num_groups == 0, f"has {num_groups} groups of {num_columns} inputs"
    )
    return num_columns // num_groups if num_groups > 1 else None


def _count_bits(module: Module, num_words: int, num_items: int) -> int:
    fitting = [bits for bits in _INTEGERS if divide_up(num_items * bits, 32) == num_words]
    module.require(bool(fitting), "has neither 4 nor 8 bits for each weight")
    return fitting[0]


def _take_order(
    module: Module, suffix: str, num_columns: int, group_size: int | None
) -> Tensor | None:
    """The columns, sorted by their groups. None if they are so already."""
    if suffix not in module:
        return None
    groups = read(module.take(suffix, "I32", "I64", shape=(num_columns,)))
    in_order = np.arange(num_columns) // (group_size or num_columns)
    if np.array_equal(groups, in_order):
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    module.require(np.array_equal(groups[order], in_order), f"has uneven groups in its {suffix}")
    return order


def _refuse_nan(module: Module, e4m3: Tensor) -> None:
    """The kernels would take it for 480."""
    module.require(e4m3.max() < 255 and e4m3.view(np.int8).max() < 127, "holds a NaN")
