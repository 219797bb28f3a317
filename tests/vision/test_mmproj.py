"""A tower from GGUF's `mmproj` file scores as it does from the original checkpoint."""

import numpy as np
import pytest

from tests.support.mmproj import write_language_model, write_mmproj
from tests.support.vision import CHAT, our_chat_scores
from tokenmill import LLM
from tokenmill.core.errors import InvalidRequestError, LoadError


def scores(model, **settings):
    with LLM(model, threads=1, dtype="float32", **settings) as llm:
        return our_chat_scores(llm, CHAT)[1]


def swap_mlps(name):
    return name.replace("ffn_up", "_").replace("ffn_down", "ffn_up").replace("._.", ".ffn_down.")


@pytest.mark.parametrize(
    "name", ["idefics3", "gemma3", "qwen3_vl", "mistral3", "gemma4", "gemma4_small"]
)
def test_a_folder_of_gguf_files(tiny_vlm, name, tmp_path):
    folder = tiny_vlm(name)
    pattern = {"gemma3.attention.sliding_window_pattern": 3}
    write_language_model(folder, tmp_path / "model-F32.gguf", metadata=pattern)
    write_mmproj(
        folder, tmp_path / "mmproj-F32.gguf", rename=swap_mlps if name == "gemma3" else str
    )
    settings = {"tokenizer": folder, "mm_processor_kwargs": {"max_soft_tokens": 70}}
    assert np.abs(scores(tmp_path, **settings) - scores(folder)).max() < 1e-4


def test_beside_one_file_it_must_be_named_and_must_fit(tiny_vlm, tmp_path):
    folder = tiny_vlm("idefics3")
    model = write_language_model(folder, tmp_path / "model.gguf")
    mmproj = write_mmproj(folder, tmp_path / "mmproj.gguf")
    assert np.abs(scores(model, tokenizer=folder, mmproj=mmproj) - scores(folder)).max() < 1e-4
    with LLM(model, tokenizer=folder) as llm, pytest.raises(InvalidRequestError, match="only text"):
        llm.chat(CHAT[:1])
    with pytest.raises(
        LoadError, match=r"cannot serve as this model's --mmproj: it is of the type"
    ):
        LLM(model, mmproj=model)
    with pytest.raises(LoadError, match="--mmproj is for a GGUF model"):
        LLM(folder, mmproj=mmproj)
