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


def test_gguf_types_are_kept_on_a_cpu_and_their_widening_on_a_gpu_is_reported():
    on_cpu, on_gpu = (plan("llama", "q4_0", device=device) for device in ("cpu", "cuda"))
    assert (on_cpu.weight_format, on_cpu.widening, on_cpu.describe_conversions()) == (
        "q4_0",
        None,
        ["936.0 KiB of q4_0 keeps its values, in 936.0 KiB"],
    )
    assert on_gpu.weight_bytes == on_cpu.weight_bytes * 16 / 4.5
    assert on_gpu.describe_conversions() == ["936.0 KiB of q4_0 becomes 3.2 MiB of float16"]
    assert "100% of the weights are Q4_0, which is widened to float16" in on_gpu.widening
    assert "--quantization" in on_gpu.widening
    assert not plan("llama", "q4_0", device="cuda", quantization="int4").widening


def test_every_conversion_is_reported():
    def stored(name):
        return "iq3_s" if "down_proj" in name else "float32" if "lm_head" in name else "q4_k"

    assert plan("llama", stored).describe_conversions() == [
        "1.0 MiB of float32 becomes 512.0 KiB of float16",
        "648.0 KiB of q4_k keeps its values, in 648.0 KiB",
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
