"""Embedders and rerankers as GGUF files, against the checkpoints that they are written from."""

import numpy as np
import pytest

from tests.support.encoder_gguf import write_encoder_gguf
from tests.support.encoders import TEXTS, save_encoder, save_modules
from tokenmill import LLM, LoadError


def compare(folder, path, call, **settings):
    with (
        LLM(folder, threads=1) as original,
        LLM(path, threads=1, dtype="float32", **settings) as converted,
    ):
        np.testing.assert_allclose(call(converted), call(original), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("bert", "cls"), ("nomic_bert", "mean"), ("modernbert", "mean"), ("qwen3", "lasttoken")],
)
def test_embedders(name, mode, tmp_path):
    save_encoder(name, tmp_path)
    save_modules(tmp_path, ("Pooling", {"pooling_mode": mode}), ("Normalize", {}))
    path = write_encoder_gguf(tmp_path, tmp_path / "model.gguf", mode)
    compare(tmp_path, path, lambda llm: llm.embed(TEXTS))


def test_embedding_gemma(tmp_path):
    layers = ["sliding_attention"] * 5 + ["full_attention"]
    save_encoder(
        "gemma3_text", tmp_path, num_hidden_layers=6, layer_types=layers, query_pre_attn_scalar=20
    )
    wide, narrow = (np.random.default_rng(0).normal(size=s).astype("f4") for s in [(9, 66), (4, 9)])
    linear = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    dense = [
        ("Dense", linear | {"out_features": len(w)}, {"linear.weight": w}) for w in (wide, narrow)
    ]
    save_modules(tmp_path, ("Pooling", {"pooling_mode": "mean"}), *dense, ("Normalize", {}))
    tensors = {"dense_2.weight": wide, "dense_3.weight": narrow}
    path = write_encoder_gguf(tmp_path, tmp_path / "model.gguf", "mean", tensors)
    compare(tmp_path, path, lambda llm: llm.embed(TEXTS))


def test_a_reranker(tmp_path):
    save_encoder("roberta", tmp_path, "AutoModelForSequenceClassification", num_labels=1)
    path = write_encoder_gguf(tmp_path, tmp_path / "model.gguf")
    compare(tmp_path, path, lambda llm: llm.rerank("Why?", TEXTS[:2] + TEXTS[3:]))
    write_encoder_gguf(tmp_path, path, tensors={"cls.output.weight": None})
    with pytest.raises(LoadError, match="only a part of its classifier"):
        LLM(path)


def test_qwen3_reranker(tmp_path):
    folder = tmp_path / "Qwen3-Reranker"
    model = save_encoder("qwen3", folder, "AutoModelForCausalLM", max_position_embeddings=400)
    yes_and_no = model.lm_head.weight[[5, 6]].detach().numpy()
    path = write_encoder_gguf(
        folder, tmp_path / "a.gguf", tensors={"cls.output.weight": yes_and_no}
    )
    compare(folder, path, lambda llm: llm.rerank("Why?", TEXTS[:2]))
