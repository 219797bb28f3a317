"""Quantized types that run as stored, on every kernel set."""

import gguf
import numpy as np
import pytest

from tests.support.kernel_sets import KERNEL_SETS
from tests.support.stored_types import (
    GGUF_TYPES,
    GROUPED_TYPES,
    StoredMatrix,
    random_blocks,
    whole_inputs,
)
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.checkpoints.blocks import find_block_type
from tokenmill.checkpoints.tensors import to_float32


def width_for(name):
    """It ends inside a superblock, where the type allows that."""
    return 512 if name in GGUF_TYPES and find_block_type(name).num_columns == 256 else 352


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_a_gguf_type_has_the_values_that_its_library_gives(name):
    blocks = random_blocks(name, 70, width_for(name))
    expected = gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType[name.upper()])
    assert np.array_equal(to_float32(blocks), expected)


@pytest.mark.parametrize("name", GGUF_TYPES + GROUPED_TYPES)
def test_kernels_keep_every_value_and_multiply_it(name):
    width = width_for(name)
    blocks = random_blocks(name, 70, width)
    assert to_float32(blocks).shape == (70, width)
    noise = np.random.default_rng(0).standard_normal((40, width), np.float32)
    inputs = whole_inputs(blocks, 7)
    for kernels in KERNEL_SETS:
        matrix = StoredMatrix(CpuBackend, [blocks], is_table=True, kernels=kernels)
        assert matrix.backend.weight_format == name
        assert np.array_equal(matrix.read_rows(), matrix.values), kernels

        errors = np.abs(matrix.multiply(inputs) - inputs @ matrix.values.T.astype(float))
        assert errors.max() < 1e-5 * 127 * np.abs(matrix.values).max() * width**0.5, kernels
        together = matrix.multiply(noise)
        for count in range(1, 8):
            assert np.array_equal(matrix.multiply(noise[:count]), together[:count]), kernels


@pytest.mark.parametrize("name", GGUF_TYPES + GROUPED_TYPES)
def test_memory_is_as_planned_and_about_as_stored(name):
    blocks = random_blocks(name, 64, 512)
    matrix = StoredMatrix(CpuBackend, [blocks])
    assert matrix.backend.weight_bytes == matrix.config.formats.weight_bytes
    # Codes take at least four bits, and multiples a byte.
    growth = {"q2_k": 164 / 84, "q3_k": 148 / 110, "q4_k": 148 / 144, "q5_k": 180 / 176}
    growth = (growth | {"iq4_xs": 140 / 136}).get(name, 1.02)
    assert matrix.backend.weight_bytes <= growth * blocks.nbytes


@pytest.mark.parametrize(
    ("names", "is_gated"),
    [
        (["q4_k", "q4_k", "q6_k"], False),
        (["iq4_xs", "q5_k"], True),
        (["int4-g64-float16-zeros-reordered"] * 2, True),  # each in an order of its own
    ],
)
def test_the_parts_of_a_matrix_keep_their_own_types(names, is_gated):
    sizes = [70, 70] if is_gated else [128, 64, 70]
    parts = [random_blocks(name, sizes[i], 256, seed=i) for i, name in enumerate(names)]
    inputs = np.random.default_rng(0).standard_normal((9, 256), np.float32)
    for kernels in KERNEL_SETS:
        apart = [StoredMatrix(CpuBackend, [p], kernels=kernels).multiply(inputs) for p in parts]
        expected = np.maximum(apart[0], 0) * apart[1] if is_gated else np.hstack(apart)
        stack = StoredMatrix(CpuBackend, parts, is_gated, kernels=kernels)
        assert np.array_equal(stack.multiply(inputs), expected)
