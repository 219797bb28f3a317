"""The families that transformers lacks. Each checkpoint is an equivalent model's, rewritten as its
makers lay it out."""

import json
import math
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from tests.support.checkpoints import make_tiny
from tests.support.scoring import TOKEN_IDS, model_scores, score_errors
from tests.support.tiny_configs import TINY, VOCAB_SIZE
from tokenmill import LLM, LoadError
from tokenmill.models.families import describe

UNGROUPED = {"hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 10}


def write(folder, model, config, renames, buffers=()):
    """Fuses each layer's queries, keys and values as `qkv`, and then renames."""
    tensors = model.state_dict()
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
    for old, new in renames.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    tensors |= {name: torch.ones(5) for name in buffers}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0} | parameters}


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
    model = make_tiny("glm", rms_norm_eps=0.01, **as_glm)
    config = {
        "model_type": "chatglm",
        "padded_vocab_size": VOCAB_SIZE,
        "num_layers": 2,
        "hidden_size": 78,
        "ffn_hidden_size": 133,
        "num_attention_heads": 6,
        "kv_channels": 20,
        "multi_query_attention": True,
        "multi_query_group_num": 2,
        "add_qkv_bias": True,
        "apply_query_key_layer_scaling": True,
        "layernorm_epsilon": 0.01,
        "seq_length": 700,
        "quantization_bit": 0,
    }
    renames = {
        "model.embed_tokens": "transformer.embedding.word_embeddings",
        "model.layers": "transformer.encoder.layers",
        "model.norm": "transformer.encoder.final_layernorm",
        "lm_head": "transformer.output_layer",
        "self_attn.qkv": "self_attention.query_key_value",
        "self_attn.o_proj": "self_attention.dense",
        "gate_up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    }
    write(tmp_path, model, config | changes, renames, ["transformer.rotary_pos_emb.inv_freq"])
    text = TOKEN_IDS[:150]
    assert score_errors(model_scores(model, text), tmp_path, text).max() < 0.001


def write_qwen(folder, **as_qwen2):
    model = make_tiny("qwen2", **UNGROUPED, use_sliding_window=False, rms_norm_eps=0.01, **as_qwen2)
    config = {
        "model_type": "qwen",
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 2,
        "hidden_size": 60,
        "intermediate_size": 266,
        "num_attention_heads": 6,
        "kv_channels": 10,
        "layer_norm_epsilon": 0.01,
        "rotary_emb_base": 900,
        "seq_length": 200,
        "max_position_embeddings": 700,
    }
    renames = {
        "model.embed_tokens": "transformer.wte",
        "model.layers": "transformer.h",
        "model.norm": "transformer.ln_f",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn.qkv": "attn.c_attn",
        "self_attn.o_proj": "attn.c_proj",
        "up_proj": "w1",
        "gate_proj": "w2",
        "down_proj": "c_proj",
    }
    write(folder, model, config, renames)
    return model


def test_qwen_within_its_trained_context(tmp_path):
    model, text = write_qwen(tmp_path, **rope(rope_theta=900.0)), TOKEN_IDS[:199]
    assert score_errors(model_scores(model, text), tmp_path, text).max() < 0.001
    with pytest.raises(LoadError, match="only 700 positions"):
        LLM(tmp_path, max_model_len=701)


def test_qwen_past_its_trained_context(tmp_path):
    # Up to four times the trained context, alpha is 7.
    model = write_qwen(tmp_path, **rope(rope_theta=900 * 7 ** (10 / 8)))
    unscaled = model_scores(model, TOKEN_IDS)
    factors = torch.tensor([[max(1, math.log(n, 200))] for n in range(1, len(TOKEN_IDS) + 1)])
    for layer in model.model.layers:
        layer.self_attn.q_proj.register_forward_hook(lambda _, __, queries: queries * factors)
    expected = model_scores(model, TOKEN_IDS)
    assert np.median(np.abs(expected - unscaled)[200:]) > 0.001
    assert score_errors(expected, tmp_path, max_model_len=700).max() < 0.001


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("size", ["7B", "13B"])
def test_baichuan(tmp_path, size, version):
    vocab_size, text = (125_696, TOKEN_IDS[:40]) if version == 2 else (VOCAB_SIZE, TOKEN_IDS)
    shape = UNGROUPED | {"hidden_size": 24, "head_dim": 4, "vocab_size": vocab_size}
    model = make_tiny("llama", **shape)
    config = TINY["llama"] | shape | {"model_type": "baichuan"}
    inputs = {}
    if size == "13B":
        config["model_max_length"] = config.pop("max_position_embeddings")
        alibi = build_alibi_tensor(torch.ones(1, len(text)), 6, torch.float32)
        causal = torch.full((len(text), len(text)), -math.inf).triu(1)
        no_rotation = torch.zeros(1, len(text), dtype=torch.long)
        inputs = {"attention_mask": (alibi + causal)[None], "position_ids": no_rotation}
    write(tmp_path, model, config, {"qkv": "W_pack"})
    if version == 2:
        model.lm_head.weight.data = torch.nn.functional.normalize(model.lm_head.weight.data)
    assert score_errors(model_scores(model, text, **inputs), tmp_path, text).max() < 0.001


def test_baichuan_13b_has_the_published_slopes():
    config = {"hidden_size": 5120, "num_hidden_layers": 40, "num_attention_heads": 40}
    spec = describe(config | {"model_type": "baichuan", "max_position_embeddings": 4096})
    slopes = [2 ** (-i / 4) for i in range(1, 33)] + [2 ** (-i / 8) for i in range(1, 16, 2)]
    assert spec.attention[0].alibi_slopes == pytest.approx(slopes)


def test_xverse(tmp_path):
    model = make_tiny("llama")
    model.save_pretrained(tmp_path)
    config = TINY["llama"] | {"model_type": "xverse", "vocab_size": VOCAB_SIZE}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert score_errors(model_scores(model, TOKEN_IDS), tmp_path).max() < 0.001
