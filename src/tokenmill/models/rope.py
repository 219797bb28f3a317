"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.models.options import Options

_Frequencies = NDArray[np.float32]
_Stretched = tuple[_Frequencies, float]  # with the magnitude
_ORIGINAL_CONTEXT = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair; the rest of a head stays
    magnitude: float = 1  # multiplies the cosines and sines
    has_adjacent_pairs: bool = False  # or else dimension i pairs with i + len(frequencies)
    axes: tuple[int, ...] = ()  # for each pair: in an image, it follows time, row or column
    offset: int = 0  # so many dimensions of a head come before those that turn


def rope_options(options: Options) -> Options:
    """Gathers either spelling of the config into one section, with transformers' precedence."""
    rope = options.section("rope_scaling")
    rope = rope if rope.values else options.section("rope_parameters")
    rope.refuse_unless(full_attention=None, sliding_attention=None)
    max_positions = options.count("max_position_embeddings")
    original_context = options.count(
        _ORIGINAL_CONTEXT, rope.count(_ORIGINAL_CONTEXT, max_positions, least=2), least=2
    )
    return rope.with_defaults(
        rope_type=rope.values.get("type", "default"),
        rope_theta=options.number("rope_theta", 10_000),
        partial_rotary_factor=options.number("partial_rotary_factor", 1),
    ).with_values(
        max_position_embeddings=max_positions, original_max_position_embeddings=original_context
    )


def read_rope(rope: Options, head_size: int, allows_partial: bool = False) -> Rope:
    """Computed in float32, as the models were trained."""
    is_proportional = rope.values["rope_type"] == "proportional"
    if not (allows_partial or is_proportional):
        rope.refuse_unless(partial_rotary_factor=1)
    size = head_size if is_proportional else int(head_size * rope.number("partial_rotary_factor"))
    rope.require(
        0 < size + size % 2 <= head_size,
        "rope needs an even head size, and a partial_rotary_factor that leaves it some of a head",
    )
    base = rope.number("rope_theta")
    rope.require(base > 1, "rope_theta must be above 1")
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    frequencies = np.reciprocal((base ** exponents.astype(np.float64)).astype(np.float32))
    frequencies, magnitude = rope.choice("rope_type", _STRETCHES, "default")(frequencies, rope)
    return Rope(tuple(frequencies.tolist()), magnitude)


def rope_context(rope: Options) -> int:
    """A config that has had YaRN added often keeps its old max_position_embeddings."""
    max_positions = rope.count("max_position_embeddings")
    if rope.values["rope_type"] != "yarn":
        return max_positions
    return max(max_positions, min(int(_factor(rope) * rope.count(_ORIGINAL_CONTEXT)), 2**31 - 1))


def yarn_magnitude(rope: Options, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(_factor(rope), 1))


def _factor(rope: Options) -> float:
    return rope.number(
        "factor", rope.count("max_position_embeddings") / rope.count(_ORIGINAL_CONTEXT)
    )


def _unstretched(frequencies: _Frequencies, rope: Options) -> _Stretched:
    return frequencies, 1


def _linear(frequencies: _Frequencies, rope: Options) -> _Stretched:
    return frequencies / np.float32(rope.number("factor")), 1


def _proportional(frequencies: _Frequencies, rope: Options) -> _Stretched:
    """The pairs span the whole head, and all but the first few stand still."""
    num_turning = int(rope.number("partial_rotary_factor") * len(frequencies))
    slowed = frequencies / np.float32(rope.number("factor", 1))
    slowed[num_turning:] = 0
    return slowed, 1


def _llama3(frequencies: _Frequencies, rope: Options) -> _Stretched:
    """Slows the pairs that turn rarely within the original context, and blends those between."""
    num_turns = rope.count(_ORIGINAL_CONTEXT) * frequencies / (2 * math.pi)
    bounds = [rope.number("low_freq_factor"), rope.number("high_freq_factor")]
    factors = np.interp(num_turns, bounds, [1 / rope.number("factor"), 1])
    return np.asarray(frequencies * factors, np.float32), 1


def _yarn(frequencies: _Frequencies, rope: Options) -> _Stretched:
    """Like `_llama3`, but blends by a pair's index, and sharpens the softmax."""
    factor, size = _factor(rope), 2 * len(frequencies)

    def pair_that_turns(num_turns: float) -> float:
        period = rope.count(_ORIGINAL_CONTEXT) / (2 * math.pi * num_turns)
        return size / 2 * math.log(period, rope.number("rope_theta"))

    first = pair_that_turns(rope.number("beta_fast", 32))
    last = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    slowed = np.clip((np.arange(len(frequencies)) - first) / (last - first or 0.001), 0, 1)
    default = yarn_magnitude(rope, 1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        default = yarn_magnitude(rope, rope.number("mscale"))
        default /= yarn_magnitude(rope, rope.number("mscale_all_dim"))
    stretched = frequencies * (1 - slowed + slowed / factor)
    return np.asarray(stretched, np.float32), rope.number("attention_factor", default)


def _longrope(frequencies: _Frequencies, rope: Options) -> _Stretched:
    """transformers chooses the factors by each sequence's length. We go by the served context,
    so that a token's result never depends on how many follow it."""
    original_context = rope.count(_ORIGINAL_CONTEXT)
    is_long = (rope.context or rope.count("max_position_embeddings")) > original_context
    divisors = rope.numbers("long_factor" if is_long else "short_factor", len(frequencies))
    default = math.sqrt(1 + math.log(max(_factor(rope), 1), original_context))
    stretched = np.divide(frequencies, divisors, dtype=np.float32)
    return stretched, rope.number("attention_factor", default)


_STRETCHES: dict[str, Callable[[_Frequencies, Options], _Stretched]] = {
    "default": _unstretched,
    "dynamic": _unstretched,  # it begins past max_position_embeddings, where we stop
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
