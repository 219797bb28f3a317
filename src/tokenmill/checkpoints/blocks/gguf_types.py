"""GGUF's types."""

from collections.abc import Callable, Mapping

from tokenmill.checkpoints.blocks.block_type import (
    FP4_LEVELS,
    BlockType,
    Factor,
    Field,
    bits,
    centred_levels,
    locate,
)

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(byte: int, is_negated: bool = False) -> Field:
    return Field("float16", (tuple(bits(byte, 0, 16)),), flip=is_negated << 15)


def _folded(first_byte: int, run_bytes: int, num_bits: int, item: int) -> list[int]:
    """Items take the lowest bits of a run of bytes, then its next bits, and then the next run."""
    run, place = divmod(item, run_bytes * 8 // num_bits)
    layer, byte = divmod(place, run_bytes)
    return bits(first_byte + run * run_bytes + byte, layer * num_bits, num_bits)


def _integers(count: int, *planes: tuple[int, int, int], flip: int = 0, bias: int = 0) -> Field:
    """Each plane is the first three arguments of `_folded`, the lowest bits first."""
    positions = locate(count, lambda i: [bit for plane in planes for bit in _folded(*plane, i)])
    return Field("integer", positions, flip, bias)


def _q8_0() -> BlockType:
    return BlockType(34, _integers(32, (2, 1, 8), flip=128), centred_levels(8), Factor(_half(0)))


def _q4_0() -> BlockType:
    return BlockType(18, _integers(32, (2, 16, 4)), centred_levels(4), Factor(_half(0)))


def _q4_1() -> BlockType:
    codes, minimum = _integers(32, (4, 16, 4)), Factor(_half(2, is_negated=True))
    return BlockType(20, codes, tuple(range(16)), Factor(_half(0)), minimum)


def _q5_0() -> BlockType:
    return BlockType(22, _integers(32, (6, 16, 4), (2, 1, 1)), centred_levels(5), Factor(_half(0)))


def _q5_1() -> BlockType:
    codes, minimum = _integers(32, (8, 16, 4), (4, 1, 1)), Factor(_half(2, is_negated=True))
    return BlockType(24, codes, tuple(range(32)), Factor(_half(0)), minimum)


def _q2_k() -> BlockType:
    def factor(unit_byte: int, first_bit: int) -> Factor:
        multiples = locate(16, lambda g: bits(g, first_bit, 4))
        return Factor(_half(unit_byte), Field("integer", multiples))

    return BlockType(84, _integers(256, (16, 32, 2)), (0, 1, 2, 3), factor(80, 0), factor(82, 4))


def _q3_k() -> BlockType:
    scale = Factor(_half(108), _integers(16, (96, 8, 4), (104, 4, 2), bias=32))
    return BlockType(110, _integers(256, (32, 32, 2), (0, 32, 1)), centred_levels(3), scale)


def _k_factor(which: int) -> Factor:
    """The scale (0) or the minimum (1) of Q4_K and Q5_K.

    The first four groups have six bits of a byte. The others have a nibble of the third word, and
    the two bits that the first four leave.
    """

    def find_bits(g: int) -> list[int]:
        own = 4 + 4 * which + g % 4
        return bits(own, 0, 6) if g < 4 else bits(8 + g, 4 * which, 4) + bits(own, 6, 2)

    return Factor(_half(2 * which), Field("integer", locate(8, find_bits)))


def _q4_k() -> BlockType:
    return BlockType(144, _integers(256, (16, 32, 4)), tuple(range(16)), _k_factor(0), _k_factor(1))


def _q5_k() -> BlockType:
    codes = _integers(256, (48, 32, 4), (16, 32, 1))
    return BlockType(176, codes, tuple(range(32)), _k_factor(0), _k_factor(1))


def _q6_k() -> BlockType:
    scale = Factor(_half(208), _integers(16, (192, 1, 8), flip=128, bias=128))
    return BlockType(210, _integers(256, (0, 64, 4), (128, 32, 2)), centred_levels(6), scale)


def _iq4_nl() -> BlockType:
    return BlockType(18, _integers(32, (2, 16, 4)), _IQ4_LEVELS, Factor(_half(0)))


def _iq4_xs() -> BlockType:
    scale = Factor(_half(0), _integers(8, (4, 1, 4), (2, 1, 2), bias=32))
    return BlockType(136, _integers(256, (8, 16, 4)), _IQ4_LEVELS, scale)


def _mxfp4() -> BlockType:
    scale = Factor(Field("e8m0", (tuple(bits(0, 0, 8)),)))
    return BlockType(17, _integers(32, (1, 16, 4)), FP4_LEVELS, scale)


DESCRIPTIONS: Mapping[str, Callable[[], BlockType]] = {
    "q8_0": _q8_0,
    "q4_0": _q4_0,
    "q4_1": _q4_1,
    "q5_0": _q5_0,
    "q5_1": _q5_1,
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "iq4_nl": _iq4_nl,
    "iq4_xs": _iq4_xs,
    "mxfp4": _mxfp4,
}
