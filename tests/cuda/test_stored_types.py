"""Quantized types that run as stored."""

import itertools

import numpy as np
import pytest
import torch

from tests.support.cuda import DEVICE, assert_close, cases, load, needs_gpus, noise
from tests.support.interpreter import SITE_SCRIPT
from tests.support.quantized_files import FORMATS, save_quantized
from tests.support.scoring import TOKEN_IDS, our_scores, reference_scores
from tests.support.stored_types import GGUF_TYPES, GROUPED_TYPES, StoredMatrix, random_blocks
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.cuda.kernels.formats import PackedMatrices
from tokenmill.backends.cuda.kernels.matmul import matmul
from tokenmill.backends.cuda.kernels.rowwise import look_up
from tokenmill.backends.cuda.kernels.stored import Window
from tokenmill.backends.cuda.kernels.tiles import TILES
from tokenmill.checkpoints.blocks import find_block_type
from tokenmill.checkpoints.tensors import bytes_of, columns_of, to_float32

REORDERED = "int4-g64-float16-zeros-reordered"


def pack(name, columns, whole_depth=512):
    """One GPU's `columns` of a random matrix, and their values."""
    blocks, shape = random_blocks(name, 21, whole_depth), (1, 21, len(columns))
    packed = PackedMatrices.allocate(name, shape, DEVICE, window=Window(columns, whole_depth))
    held = columns_of(blocks, find_block_type(name).num_columns)
    packed.stored.write(0, slice(None), torch.tensor(bytes_of(blocks), device=DEVICE), held)
    return packed, torch.tensor(to_float32(blocks)[:, columns], device=DEVICE)


def check_products(packed, values, dtype=torch.float16):
    rows = noise(3, packed.depth, dtype=dtype)
    assert_close(matmul(rows, packed), rows.double() @ values.to(dtype).double().T)


@pytest.mark.parametrize("name", GGUF_TYPES + GROUPED_TYPES)
def test_every_value_is_kept(name):
    packed, values = pack(name, range(512))
    assert torch.equal(look_up(packed, torch.arange(21, dtype=torch.int32, device=DEVICE)), values)
    growth = {"q2_k": 2, "q3_k": 1.35, REORDERED: 1.4}.get(name, 1.03)  # 21 rows share the order
    assert packed.num_bytes <= growth * random_blocks(name, 21, 512).nbytes


@pytest.mark.parametrize(
    "name", cases(["q5_k", "q6_k", "iq4_xs", "fp8-g128-float32"], GGUF_TYPES + GROUPED_TYPES)
)
def test_products(name):
    check_products(*pack(name, range(512)), torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("q4_k", range(384, 512)),  # from the middle of a block
        ("int4-g128-float16", range(400, 500)),  # of a group
        ("nvfp4-g16-e4m3", range(251, 350)),  # and of nothing
        (REORDERED, range(256, 384)),
    ],
)
def test_a_share_of_the_columns(name, columns):
    check_products(*pack(name, columns))


def test_no_tile_changes_a_bit():
    packed, _ = pack("q5_1", range(352), 352)
    rows, (first, *_, last) = noise(5, 352, dtype=torch.float16), TILES["stored"]
    assert torch.equal(matmul(rows, packed, tile=first)[:1], matmul(rows[:1], packed, tile=last))


@pytest.mark.parametrize(
    ("names", "is_gated"),
    [(["q4_0", "q4_0", "q8_0"], False), (["mxfp4", "q5_0"], True), ([REORDERED] * 2, True)],
)
def test_the_parts_of_a_matrix_keep_their_own_types(names, is_gated):
    parts = [random_blocks(name, 64, 128, seed=i) for i, name in enumerate(names)]
    stack = StoredMatrix(CudaBackend, parts, is_gated, device="cuda")
    assert [module.loaded for module in next(iter(stack.config.formats.modules.values()))] == names
    inputs = np.random.default_rng(0).standard_normal((3, 128), np.float32)
    expected = inputs @ stack.values.T
    expected = np.maximum(expected[:, :64], 0) * expected[:, 64:] if is_gated else expected
    np.testing.assert_allclose(stack.multiply(inputs), expected, atol=2e-3 * abs(expected).max())


@pytest.mark.parametrize(
    ("format", "family", "num_gpus"),
    cases(
        [("gptq-act-order", "qwen3_moe", 1)],
        itertools.product(FORMATS, ["llama", "qwen3_moe"], [1, 2]),
    ),
)
def test_a_checkpoint(tmp_path, monkeypatch, format, family, num_gpus):
    needs_gpus(num_gpus)
    experts = {"moe_intermediate_size": 192, "mlp_only_layers": [], "decoder_sparse_step": 1}
    quantized, plain = save_quantized(tmp_path, format, family, **experts)
    (tmp_path / "sitecustomize.py").write_text(SITE_SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    with load(quantized, tensor_parallel_size=num_gpus, dtype="float16") as llm:
        errors = our_scores(llm, TOKEN_IDS[:5]) - reference_scores(plain, TOKEN_IDS[:5])
    assert np.abs(errors).max() < 0.02
