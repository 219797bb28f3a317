"""Which format each matrix takes on each device. Planning reads no weights."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.tiny_configs import TINY
from tokenmill.backends.formats import plan_formats
from tokenmill.checkpoints.tensors import (
    DTYPES,
    Entry,
    RandomTensors,
    StoredTensors,
    dtype_name_of,
    to_float32,
)
from tokenmill.core.config import ModelConfig
from tokenmill.models.families import describe

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 1024}


def plan(name, stored, **settings):
    """`stored` is every matrix's type, or a function of its name."""
    model = describe(TINY[name] | SIZES).bind(RandomTensors("float32"))
    type_of = stored if callable(stored) else lambda _: stored
    shapes = dict(item for matrix in model.matrices for item in matrix.shapes())
    entries = {name: Entry(shape, type_of(name), pytest.fail) for name, shape in shapes.items()}
    return plan_formats(
        model, StoredTensors(Path(), entries, ""), ModelConfig(model="", **settings)
    )


def formats_by_role(formats):
    return {(matrix.role, m.loaded) for matrix, own in formats.modules.items() for m in own}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("settings", "layers", "vocabulary"),
    [
        ({}, "bfloat16", "bfloat16"),
        ({"dtype": "float16"}, "float16", "float16"),
        ({"quantization": "int8"}, "int8", "int8"),
        ({"quantization": "int4"}, "int4", "int8"),
    ],
)
def test_routers_are_float32_and_the_head_at_least_int8(device, settings, layers, vocabulary):
    formats = plan("mixtral", "bfloat16", device=device, **settings)
    expected = {("layer", layers), ("vocabulary", vocabulary), ("router", "float32")}
    assert formats_by_role(formats) == expected
    assert (formats.weight_format, formats.widening) == (layers, None)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_common_types_are_kept(device):
    formats = plan("llama", "q4_0", device=device)
    assert (formats.weight_format, formats.widening) == ("q4_0", None)
    assert formats.describe_conversions() == ["936.0 KiB of q4_0 keeps its values, in 936.0 KiB"]


def test_widening_is_reported():
    on_gpu = plan("llama", "iq3_s", device="cuda")
    assert on_gpu.describe_conversions() == ["715.0 KiB of iq3_s becomes 3.2 MiB of float16"]
    assert "100% of the weights are IQ3_S, which is widened to float16" in on_gpu.widening
    assert "--quantization" in on_gpu.widening
    assert not plan("llama", "iq3_s", device="cuda", quantization="int4").widening


@pytest.mark.parametrize(
    ("stored", "settings", "loaded"),
    [
        ("int4-g128-float16", {"dtype": "bfloat16"}, "int4-g128-float16"),
        ("int4-g128-float16", {"dtype": "float32"}, "float32"),
        ("fp8-row-float32", {"quantization": "int4"}, "int4"),
        ("q4_0", {"dtype": "bfloat16"}, "bfloat16"),
    ],
)
def test_which_flags_convert_a_stored_type(stored, settings, loaded):
    assert plan("llama", stored, **settings).weight_format == loaded


def test_experts_that_differ_in_type_are_widened_only_on_a_gpu():
    def stored(name):
        return "q8_0" if "experts.1.w2" in name else "q4_0"

    for device, expected in [("cpu", {"q4_0", "q8_0"}), ("cuda", {"q4_0", "float16"})]:
        by_role = formats_by_role(plan("mixtral", stored, device=device))
        assert {loaded for role, loaded in by_role if role == "layer"} == expected


def test_every_conversion_is_reported():
    def stored(name):
        return "iq3_s" if "down_proj" in name else "float32" if "lm_head" in name else "q4_k"

    assert plan("llama", stored).describe_conversions() == [
        "1.0 MiB of float32 becomes 512.0 KiB of float16",
        "648.0 KiB of q4_k keeps its values, in 666.0 KiB",
        "110.0 KiB of iq3_s becomes 272.0 KiB of int8",
    ]


@pytest.mark.parametrize(
    ("device", "stored", "quantization", "cache"),
    [
        ("cpu", "bfloat16", "none", "int16"),
        ("cpu", "float32", "int8", "float32"),
        ("cuda", "bfloat16", "none", "bfloat16"),
        ("cuda", "float32", "int8", "bfloat16"),
    ],
)
def test_the_type_of_the_cache(device, stored, quantization, cache):
    assert plan("llama", stored, device=device, quantization=quantization).cache_dtype_name == cache


def test_only_an_array_that_says_so_is_bfloat16():
    bits = np.array([[0x3F80, 0xC000]], np.uint16)
    assert (dtype_name_of(bits), to_float32(bits).tolist()) == ("uint16", [[0x3F80, 0xC000]])
    tagged = bits.view(DTYPES["bfloat16"]).T
    assert (dtype_name_of(tagged), to_float32(tagged).tolist()) == ("bfloat16", [[1], [-2]])
