import random
import shutil

import gguf
import numpy as np
import pytest

from tests.support.checkpoints import make_tiny
from tests.support.gguf_files import CONVERTIBLE, write_gguf
from tests.support.scoring import model_scores, our_scores, random_ids, score_errors
from tokenmill import LLM, LoadError
from tokenmill.checkpoints.gguf.header import read_header

TOKEN_IDS = random_ids(300)


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_each_family_scores_as_its_original(name, tmp_path):
    original = make_tiny(name, experts_implementation="eager", **CONVERTIBLE[name])
    original.save_pretrained(tmp_path)
    path = write_gguf(tmp_path, tmp_path / "model.gguf")
    errors = score_errors(model_scores(original, TOKEN_IDS), path, TOKEN_IDS, threads=1)
    assert np.median(errors) < 1e-4


def test_a_layer_that_only_drafts_is_left_out(tmp_path):
    original = make_tiny("qwen3_5_text", **CONVERTIBLE["qwen3_5_text"])
    original.save_pretrained(tmp_path)
    metadata = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    tensors = {f"blk.3.{name}.weight": np.ones(78, "f") for name in ("nextn.enorm", "attn_norm")}
    path = write_gguf(tmp_path, tmp_path / "model.gguf", metadata=metadata, tensors=tensors)
    assert score_errors(model_scores(original, TOKEN_IDS), path, TOKEN_IDS).max() < 0.01


@pytest.fixture
def path(tiny, tmp_path):
    return write_gguf(tiny("llama"), tmp_path / "model.gguf")


def test_the_header_is_what_the_gguf_package_reads(tiny, tmp_path):
    extras = {"a.texts": ["é", ""], "a.flag": True, "a.numbers": [0.5, 2.0]}
    path = write_gguf(tiny("llama"), tmp_path / "model.gguf", lambda *_: "F16", extras)
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    assert ours.metadata == {
        key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF")
    }
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    assert all(np.array_equal(ours.tensors[t.name].map(), t.data) for t in theirs.tensors)


def test_a_split_file_loads_from_any_part_and_needs_them_all(tiny, tmp_path, path):
    write_gguf(tiny("llama"), tmp_path / "Split.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("Split-*"))
    expected = our_scores(LLM(path, threads=1), TOKEN_IDS[:9])
    for name in (first, second, f"{tmp_path}:split"):
        assert not score_errors(expected, name, TOKEN_IDS[:9], threads=1).any()
    with pytest.raises(LoadError, match="one of 3 parts"):
        LLM(shutil.copy(first, tmp_path / "renamed.gguf"))
    third.unlink()
    with pytest.raises(LoadError, match=r"00003-of-00003\.gguf is missing"):
        LLM(first)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"general.architecture": "rwkv7"}}, "architecture 'rwkv7'.*llama, qwen2"),
        ({"metadata": {"llama.embedding_length": None}}, "llama.embedding_length is missing"),
        ({"metadata": {"llama.attention.causal": False}}, "not causal"),
        ({"metadata": {"llama.rope.scaling.alpha": 2.0}}, "sets rope.scaling.alpha"),
        (
            {"metadata": {"llama.rope.scaling.type": "novel", "llama.rope.scaling.factor": 2.0}},
            "'novel'.*was converted from",
        ),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lack the tensor layers.1.mlp.up_proj"),
        ({"tensors": {"blk.0.ssm_a": np.ones(3, "f")}}, "blk.0.ssm_a that the model has no use"),
        ({"tensors": {"blk.0.attn_q.weight": np.ones((3, 75), "f")}}, r"q_proj.*shape \(3, 75\)"),
        ({"store": lambda _, values: ("I8", values.astype(np.int8))}, "is stored as I8"),
    ],
)
def test_a_file_that_cannot_run(tiny, tmp_path, changes, message):
    with pytest.raises(LoadError, match=message):
        LLM(write_gguf(tiny("llama"), tmp_path / "model.gguf", **changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-900], "ends after .* of .*download it again"),
        (lambda content: content[:200], "ends inside its header"),
        (lambda _: b"<!DOCTYPE html>", "does not start as a GGUF file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda content: b"GGUF\1" + content[5:], "version 1"),
        (lambda content: content[:24] + b"\xff" * 8 + content[32:], "header is larger than"),
    ],
)
def test_a_damaged_file(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LoadError, match=message):
        LLM(path)


def test_no_damage_to_the_header_gets_past_our_own_errors(path):
    content, generator = path.read_bytes(), random.Random(0)
    header_bytes = min(tensor.offset_bytes for tensor in read_header(path).tensors.values())
    num_refused = 0
    for _ in range(150):
        place = generator.randrange(header_bytes)
        path.write_bytes(content[:place] + generator.randbytes(1) + content[place + 1 :])
        try:
            LLM(path, threads=1, max_model_len=64).close()
        except LoadError:
            num_refused += 1
    assert num_refused > 100
