"""Every family's prompt and logprobs against transformers', on tiny random checkpoints."""

import numpy as np
import pytest

from tests.support.vision import CHAT, TINY, oracle_chat_scores, oracle_processor, our_chat_scores
from tokenmill import LLM
from tokenmill.models.vision import stages


@pytest.mark.parametrize("name", TINY)
def test_a_chat_with_images_scores_as_in_transformers(tiny_vlm, name, monkeypatch):
    folder = tiny_vlm(name)
    expected_ids, expected = oracle_chat_scores(oracle_processor(name, folder), folder, CHAT)
    with LLM(folder, threads=1) as llm:
        token_ids, scores = our_chat_scores(llm, CHAT)
    assert token_ids == expected_ids
    assert np.abs(scores - expected).max() < 2e-4

    # The same bits in small steps, and with the tower's blocks divided as for a large image.
    monkeypatch.setattr(stages, "MAX_STAGE_ROWS", 13)
    with LLM(folder, threads=1, max_num_batched_tokens=7) as llm:
        assert our_chat_scores(llm, CHAT)[1].tolist() == scores.tolist()


@pytest.mark.parametrize(
    ("name", "format", "most_error"),
    [("gemma4", {"dtype": "bfloat16"}, 0.02), ("qwen3_vl", {"quantization": "int8"}, 0.05)],
)
def test_smaller_formats_stay_close_and_exact(tiny_vlm, name, format, most_error, monkeypatch):
    def scores(**settings):
        with LLM(tiny_vlm(name), threads=1, **settings) as llm:
            return our_chat_scores(llm, CHAT)[1]

    whole = scores(**{"dtype": "bfloat16"} | format)
    assert 0 < np.median(np.abs(whole - scores())) < most_error
    monkeypatch.setattr(stages, "MAX_STAGE_ROWS", 13)
    assert scores(**{"dtype": "bfloat16"} | format).tolist() == whole.tolist()
