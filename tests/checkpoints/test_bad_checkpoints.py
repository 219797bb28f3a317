import codecs

import pytest
import safetensors.torch
import torch

from tests.support.checkpoints import copy_with
from tests.support.scoring import our_scores, random_ids
from tokenmill import LLM, LoadError, TokenmillError


@pytest.fixture
def folder(tiny, tmp_path):
    return copy_with(tiny("llama"), tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "novel"}, "model_type = 'novel'.*Nor does transformers"),
        ({"quantization_config": {"bits": 4}}, "is quantized with quant_method = None"),
        ({"quantization_bit": 4}, "is quantized with quantization_bit = 4"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers is '2'"),
        ({"num_key_value_heads": 2}, "must divide"),
        ({"num_hidden_layers": 3}, "lack the tensor layers.2"),
        ({"num_hidden_layers": 1}, "layers.1.* no use for"),
        ({"intermediate_size": 7}, r"gate_proj.weight the shape \(133, 75\) instead of \(7, 75\)"),
    ],
)
def test_a_config_that_cannot_run(folder, tiny, changes, message):
    with pytest.raises(LoadError, match=message):
        LLM(copy_with(tiny("llama"), folder, **changes))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-9], "model.safetensors.*download it again"),
        ("model.safetensors", lambda _: b"", "model.safetensors.*download it again"),
        ("model.safetensors", lambda _: b"version https://git-lfs", "git lfs pull"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("config.json", lambda content: content[:50], "Cannot read .*config.json"),
        ("config.json", lambda _: b"[]", "JSON object"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", lambda _: b"{", "Cannot read .*tokenizer.json"),
        ("generation_config.json", lambda _: b'{"top_p": 7}', "generation_config.json, top_p"),
    ],
)
def test_a_damaged_file(folder, file, damage, message):
    path = folder / file
    if damage:
        path.write_bytes(damage(path.read_bytes() if path.exists() else b""))
    else:
        path.unlink()
    with pytest.raises(LoadError, match=message):
        LLM(folder)


def test_an_index_cannot_point_outside_its_folder(folder, tiny):
    copy_with(tiny("llama"), folder, "model.safetensors.index.json", weight_map={"a": "../b"})
    (folder / "model.safetensors").unlink()
    with pytest.raises(LoadError, match="files beside it"):
        LLM(folder)


def change_tensor(folder, name, change):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file(
        tensors | {name: change(tensors[name])}, folder / "model.safetensors"
    )


def test_an_unsupported_tensor_type(folder):
    change_tensor(folder, "lm_head.weight", lambda tensor: tensor.to(torch.int8))
    with pytest.raises(LoadError, match=r"lm_head\.weight is stored as I8"):
        LLM(folder)


def test_mixed_tensor_types_and_windows_files_change_nothing(folder, tiny):
    change_tensor(folder, "model.layers.0.self_attn.k_proj.weight", lambda tensor: tensor.float())
    config = folder / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes().replace(b"\n", b"\r\n"))
    token_ids = random_ids(20)
    assert (our_scores(LLM(folder), token_ids) == our_scores(LLM(tiny("llama")), token_ids)).all()


def test_a_token_that_makes_nan_fails_only_its_own_request(folder):
    change_tensor(
        folder, "model.embed_tokens.weight", lambda t: t.index_fill(0, torch.tensor(0), torch.nan)
    )
    llm, token_ids = LLM(folder), random_ids(9)
    expected = our_scores(llm, token_ids)
    with pytest.raises(TokenmillError, match="not numbers"):
        llm.generate([0] * 15)
    # This reuses the page that is now full of NaN.
    assert (our_scores(llm, token_ids) == expected).all()


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_weight_that_is_nan_is_never_served_as_a_number(folder, quantization):
    change_tensor(
        folder,
        "model.layers.0.mlp.up_proj.weight",
        lambda tensor: tensor.index_put((torch.tensor(3),) * 2, torch.tensor(torch.nan).bfloat16()),
    )
    with pytest.raises(TokenmillError, match="not numbers"):
        LLM(folder, quantization=quantization).generate([5, 6])


def test_too_little_memory(folder, tiny):
    huge = copy_with(tiny("llama"), folder, hidden_size=2**20, intermediate_size=2**20)
    with pytest.raises(LoadError, match=r"weights need .* GiB.*--quantization"):
        LLM(huge, load_format="dummy")


def test_paths_that_are_no_checkpoint(folder):
    for absent in (folder / "absent", "~nobody-at-all/model", "/" + "x" * 5000):
        with pytest.raises(LoadError, match="no folder"):
            LLM(absent)
    with pytest.raises(LoadError, match="is a file"):
        LLM(folder / "config.json")
    with pytest.raises(LoadError, match="--revision is for hub models"):
        LLM(folder, revision="main")
