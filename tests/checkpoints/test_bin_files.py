import sys
from pathlib import Path

import pytest
import torch

from tests.support.bin_files import save_as_bin
from tests.support.checkpoints import save_tiny
from tests.support.scoring import our_scores, random_ids, score_errors
from tokenmill import LLM, LoadError


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {}),
        ("float16", {"num_shards": 3}),
        ("float32", {"_use_new_zipfile_serialization": False}),
    ],
)
def test_they_score_as_safetensors_do(tmp_path, dtype, options):
    original, token_ids = save_tiny("llama", tmp_path / "original", dtype), random_ids(9)
    expected = our_scores(LLM(original, threads=1), token_ids)
    folder = save_as_bin(original, tmp_path / "bin", **options)
    assert not score_errors(expected, folder, token_ids, threads=1).any()


@pytest.fixture
def path(tiny, tmp_path):
    return save_as_bin(tiny("llama"), tmp_path / "bin") / "pytorch_model.bin"


def test_code_in_a_file_is_not_run(path, tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": Toucher()}, path)
    with pytest.raises(LoadError, match="could run code"):
        LLM(path.parent)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-99]), "bin.*download it again"),
        (lambda path: path.write_bytes(b""), "bin.*download it again"),
        (lambda path: path.write_bytes(b"version https://git-lfs"), "git lfs pull"),
        (lambda path: torch.save({"epoch": 3}, path), "does not hold named tensors"),
    ],
)
def test_a_damaged_file(path, damage, message):
    damage(path)
    with pytest.raises(LoadError, match=message):
        LLM(path.parent)


def test_what_else_is_refused(path, monkeypatch):
    with pytest.raises(LoadError, match="Leave out --load-format safetensors"):
        LLM(path.parent, load_format="safetensors")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(LoadError, match=r'pytorch_model.bin needs .*pip install ".\[legacy\]"'):
        LLM(path.parent)
