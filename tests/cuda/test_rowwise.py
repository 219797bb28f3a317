"""Embeddings, norms and sums, against torch in float64."""

import pytest
import torch
from torch.nn import functional

from tests.support.cuda import DEVICE, assert_close, ints, noise
from tokenmill.backends.cuda.kernels import rowwise
from tokenmill.backends.cuda.kernels.formats import PackedMatrices


@pytest.mark.parametrize("format", ["bfloat16", "int8"])
def test_look_up(format):
    table, residual = PackedMatrices.allocate(format, (1, 9, 700), DEVICE), noise(5, 700)
    table.write(0, slice(None), noise(9, 700))
    held = table.values[0].double() * (table.scales[0, :, None] if format == "int8" else 1)
    # This GPU holds ids 10 to 18. The fourth id is that of pick 1.
    rows = rowwise.look_up(table, ints([18, 9, 10, ~1, 19]), -10, ints([11, 14]), residual)
    is_held = ints([1, 0, 1, 1, 0])[:, None]
    assert_close(rows, held[[8, 0, 0, 4, 0]] * is_held + residual)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("width", [75, 4096])
def test_norms(dtype, width):
    rows, weight, bias = noise(3, width) + 2, noise(width), noise(width, seed=1)
    exact = functional.rms_norm(rows.double(), [width], weight.double(), 0.1)
    assert_close(rowwise.normalize(rows, weight, None, 0.1, dtype), exact)
    exact = functional.layer_norm(rows.double(), [width], weight.double(), bias.double(), 0.1)
    assert_close(rowwise.normalize(rows, weight, bias, 0.1, dtype), exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_terms_are_added_in_order(dtype):
    terms, residual = noise(3, 5, 500), noise(5, 500)
    in_order = (terms[0] + terms[1] + terms[2]) * 0.3 + residual
    assert rowwise.add_up(terms, 0.3, residual, dtype).equal(in_order.to(dtype))


def test_rope_angles():
    positions, frequencies = ints([0, 1, 700, 131_071]), noise(11).abs()
    angles = (positions[:, None] * frequencies).double()  # transformers rounds them to float32 too
    exact = 1.2 * torch.cat([angles.cos(), angles.sin()], 1)
    assert_close(rowwise.rope_angles(positions, frequencies, 1.2), exact)
