"""The ops that move and gate a row's values, on each device against the reference backend."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.support.cuda import load
from tests.support.scoring import TOKEN_IDS, our_scores, reference_scores
from tokenmill import LLM
from tokenmill.models.families import describe
from tokenmill.models.ops import Concat, Multiply, Scale, Slice
from tokenmill.models.weights import Norm


@dataclass(frozen=True)
class Shuffle:
    """For rows of 75 values."""

    def forward(self, x, scope):
        x = scope.normalize(x, Norm("", 25, "rms", 1e-6, weight_name=None))
        for activation in ("none", "relu2", "sigmoid", "quick_gelu", "clamped_swiglu"):
            large = Scale(x, 5)  # so that some are clamped
            x = Scale(Multiply(Slice(large, 0, 70), Slice(large, 5, 75), activation), 0.02)
            x = Concat(Slice(Scale(large, 0.2), 70, 75), x)
            x = Multiply(x, Slice(large, 3, 4), "sigmoid", residual=Scale(large, 0.1))
        return x


@pytest.mark.parametrize("open_llm", [LLM, load], ids=["cpu", "cuda"])
def test_slices_gates_and_norms_of_heads(tiny, monkeypatch, open_llm):
    def add_layer(spec):
        return replace(spec, input_layers=(Shuffle(),))

    monkeypatch.setattr(
        "tokenmill.loader.load.describe", lambda *given: add_layer(describe(*given))
    )
    text = TOKEN_IDS[:8]
    with open_llm(tiny("llama"), dtype="float32", threads=1) as llm:
        errors = our_scores(llm, text) - reference_scores(tiny("llama"), text, add_layer)
    assert np.abs(errors).max() < 1e-4
