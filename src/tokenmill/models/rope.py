"""The frequencies of rotary position embeddings."""

import math

import numpy as np
from numpy.typing import NDArray

from tokenmill.models.options import Options

_Frequencies = NDArray[np.float32]


def rope_frequencies(options: Options, head_size: int) -> tuple[float, ...]:
    """Reads either spelling of the config. Computed in float32, as the models were trained."""
    rope = options.section("rope_scaling" if "rope_scaling" in options else "rope_parameters")
    base = rope.number("rope_theta", options.number("rope_theta", 10_000))
    rotated_share = rope.number("partial_rotary_factor", options.number("partial_rotary_factor", 1))
    options.require(rotated_share == 1, "partial_rotary_factor must be 1")
    options.require(head_size % 2 == 0, "rope needs an even head size")
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    frequencies = np.reciprocal((base ** exponents.astype(np.float64)).astype(np.float32))
    rescale = rope.choice("rope_type" if "rope_type" in rope else "type", _SCALINGS, "default")
    return tuple(rescale(frequencies, rope).tolist())


def _unscaled(frequencies: _Frequencies, rope: Options) -> _Frequencies:
    return frequencies


def _linear(frequencies: _Frequencies, rope: Options) -> _Frequencies:
    return frequencies / np.float32(rope.number("factor"))


def _llama3(frequencies: _Frequencies, rope: Options) -> _Frequencies:
    """Slows the pairs that turn rarely within the original context, and blends those between."""
    num_turns = rope.count("original_max_position_embeddings") * frequencies / (2 * math.pi)
    bounds = [rope.number("low_freq_factor"), rope.number("high_freq_factor")]
    factors = np.interp(num_turns, bounds, [1 / rope.number("factor"), 1])
    return np.asarray(frequencies * factors, np.float32)


_SCALINGS = {"default": _unscaled, "linear": _linear, "llama3": _llama3}
