"""The families that transformers lacks, against models of its that compute the same."""

import math

import numpy as np
import pytest
import torch
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from tests.support.checkpoints import make_tiny
from tests.support.original_layouts import LAYOUTS, rope
from tests.support.scoring import TOKEN_IDS, model_scores, reference_scores, score_errors
from tests.support.tiny_configs import VOCAB_SIZE, first_attention
from tokenmill import LLM, LoadError


def assert_scores(expected, folder, text, context=None):
    assert np.abs(reference_scores(folder, text, context=context) - expected).max() < 0.001
    errors = score_errors(expected, folder, text, dtype="float32", max_model_len=context)
    assert errors.max() < 0.001


@pytest.mark.parametrize(
    ("changes", "as_glm"),
    [
        ({}, {}),
        ({"rope_ratio": 500}, rope(rope_theta=5e6)),
        (
            {"rope_ratio": 16, "padded_vocab_size": 65_024},
            rope(rope_type="linear", factor=16.0) | {"vocab_size": 65_024},
        ),
    ],
    ids=["chatglm3", "glm-4", "chatglm2-32k"],
)
def test_chatglm(tmp_path, changes, as_glm):
    model, text = make_tiny("chatglm", **as_glm), TOKEN_IDS[:100]
    LAYOUTS["chatglm"].save(model, tmp_path, **changes)
    assert_scores(model_scores(model, text), tmp_path, text)


@pytest.mark.parametrize(
    ("name", "ratio", "first_frequency"),
    [("THUDM/ChatGLM2-6B", 4, 1 / 4), ("THUDM/chatglm3-6b", 16, 1), ("", 50, 1)],
)
def test_a_name_tells_whether_the_ratio_divides_positions(name, ratio, first_frequency):
    config = {"model_type": "chatglm", "multi_query_attention": True}
    attention = first_attention(config | {"_name_or_path": name, "rope_ratio": ratio})
    assert attention.rope.frequencies[0] == first_frequency


def test_qwen_within_its_trained_context(tiny):
    text = TOKEN_IDS[:199]
    expected = model_scores(make_tiny("qwen"), text)
    assert_scores(expected, tiny("qwen"), text)


def test_qwen_past_its_trained_context(tiny):
    # Up to four times the trained context, alpha is 7.
    model = make_tiny("qwen", **rope(rope_theta=900 * 7 ** (10 / 8)))
    unscaled = model_scores(model, TOKEN_IDS)
    factors = torch.tensor([[max(1, math.log(n, 200))] for n in range(1, len(TOKEN_IDS) + 1)])
    for layer in model.model.layers:
        layer.self_attn.q_proj.register_forward_hook(lambda _, __, queries: queries * factors)
    expected = model_scores(model, TOKEN_IDS)
    assert np.abs(expected - unscaled).max() > 0.01
    assert_scores(expected, tiny("qwen"), TOKEN_IDS, context=700)
    with pytest.raises(LoadError, match="only 700 positions"):
        LLM(tiny("qwen"), max_model_len=701)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("size", ["7B", "13B"])
def test_baichuan(tmp_path, size, version):
    vocab_size, text = (125_696, TOKEN_IDS[:40]) if version == 2 else (VOCAB_SIZE, TOKEN_IDS)
    shape = {"vocab_size": vocab_size, "hidden_size": 24, "head_dim": 4}
    model, inputs = make_tiny("baichuan", **shape), {}
    if size == "7B":
        shape["max_position_embeddings"] = 700
    else:
        alibi = build_alibi_tensor(torch.ones(1, len(text)), 6, torch.float32)
        causal = torch.full((len(text), len(text)), -math.inf).triu(1)
        no_rotation = torch.zeros(1, len(text), dtype=torch.long)
        inputs = {"attention_mask": (alibi + causal)[None], "position_ids": no_rotation}
    LAYOUTS["baichuan"].save(model, tmp_path, **shape)
    if version == 2:
        model.lm_head.weight.data = torch.nn.functional.normalize(model.lm_head.weight.data)
    assert_scores(model_scores(model, text, **inputs), tmp_path, text)


def test_baichuan_13b_has_the_published_slopes():
    config = {"hidden_size": 5120, "num_hidden_layers": 40, "num_attention_heads": 40}
    attention = first_attention(
        config | {"model_type": "baichuan", "max_position_embeddings": 4096}
    )
    slopes = [2 ** (-i / 4) for i in range(1, 33)] + [2 ** (-i / 8) for i in range(1, 16, 2)]
    assert attention.alibi_slopes == pytest.approx(slopes)


def test_xverse(tiny):
    expected = model_scores(make_tiny("xverse"), TOKEN_IDS)
    assert_scores(expected, tiny("xverse"), TOKEN_IDS)
