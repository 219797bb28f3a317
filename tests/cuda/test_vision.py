"""Images through the whole backend, against transformers."""

import numpy as np
import pytest

from tests.support.cuda import cases, load
from tests.support.vision import (
    TINY,
    noise,
    oracle_chat_scores,
    oracle_processor,
    our_chat_scores,
    save_tiny_vlm,
    user,
)


@pytest.mark.parametrize("name", cases(["gemma3", "qwen3_vl"], TINY))
def test_scores(name, tmp_path):
    folder, chat = save_tiny_vlm(name, tmp_path), [user(noise(24, 16), "?")]
    _, expected = oracle_chat_scores(oracle_processor(name, folder), folder, chat)
    with load(folder, max_num_batched_tokens=64) as llm:
        assert np.abs(our_chat_scores(llm, chat)[1] - expected).max() < 0.001
