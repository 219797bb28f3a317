"""Tiny models through the whole backend, against transformers."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu.shapes import LLAMA_1B, shrink
from tests.support.checkpoints import make_tiny
from tests.support.cuda import RUNS_ALL_CASES, cases, load
from tests.support.scoring import TOKEN_IDS, model_scores, our_scores, reference_scores
from tests.support.tiny_configs import TINY
from tokenmill import LLM, SamplingParams
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.tensors import RandomTensors
from tokenmill.engine.cache.capacity import Capacity, pages_per_sequence
from tokenmill.models.families import describe

# Between them, these use every op and every option of one.
VARIED = ["opt-350m", "gemma2", "glm4_moe", "qwen3", "granite", "phi3"]
VARIED += ["qwen3_next", "nemotron_h", "lfm2"]
VARIED += ["gemma4_text", "gemma4", "gpt_oss", "deepseek_v3"]


def errors(folder, name, text, **settings):
    with load(folder, **settings) as llm:
        return np.abs(our_scores(llm, text) - model_scores(make_tiny(name), text))


@pytest.mark.parametrize("name", cases(VARIED, [*TINY, "chatglm", "qwen", "xverse"]))
def test_scores(tiny, name):
    # Phi-3 and Qwen choose their rope by the context, where transformers goes by the text.
    text = TOKEN_IDS[: (199 if name == "qwen" else 300) if RUNS_ALL_CASES else 12]
    context = {"max_model_len": len(text) + 1} if name == "phi3" else {}
    assert errors(tiny(name), name, text, dtype="float32", **context).max() < 0.001


@pytest.mark.parametrize("name", cases(["llama"], ["gpt2", "gemma2", "glm4_moe"]))
@pytest.mark.parametrize(
    ("format", "most_error"),
    [
        ({"dtype": "bfloat16"}, 0.03),
        ({"dtype": "float16"}, 0.004),
        ({"quantization": "int8", "dtype": "float32"}, 0.05),
        ({"quantization": "int4"}, 0.4),
    ],
    ids=["bfloat16", "float16", "int8", "int4"],
)
def test_smaller_formats(tiny, name, format, most_error):
    text = TOKEN_IDS[: 60 if RUNS_ALL_CASES else 12]
    assert 0 < np.median(errors(tiny(name), name, text, **format)) < most_error


def test_layers_with_unequal_heads_and_a_window_share_one_pool(tiny, monkeypatch):
    """The first layer's pages are freed as its window moves on, and are then reused."""
    config = shrink(LLAMA_1B) | {"num_hidden_layers": 2, "dtype": "float32"}
    folder = tiny("llama")  # of which neither the config nor the weights are used
    changes = {"model_type": "mistral", "sliding_window": 5, "num_key_value_heads": 2}
    sliding = describe(config | changes | {"num_attention_heads": 6, "head_dim": 20})
    spec = replace(sliding, blocks=(sliding.blocks[0], describe(config).blocks[1]))
    monkeypatch.setattr(Checkpoint, "open_tensors", lambda *_: RandomTensors("float32"))
    monkeypatch.setattr("tokenmill.loader.load.describe", lambda *_: spec)
    text = [token_id % 16 for token_id in TOKEN_IDS[:100]]
    num_pages = pages_per_sequence((5, None), 112, 16, 20)
    assert num_pages < 2 * 7  # which the text would need if none were freed
    capacity = Capacity(num_pages, 112, (5, None))
    monkeypatch.setattr("tokenmill.loader.load.plan_capacity", lambda *_: capacity)
    with load(folder, max_num_batched_tokens=20, max_num_seqs=1) as llm:
        errors = our_scores(llm, text) - reference_scores(folder, text, lambda _: spec)
    assert np.abs(errors).max() < 1e-5


def test_a_seed_gives_the_tokens_that_it_gives_on_the_cpu(tiny):
    """With Baichuan, whose ALiBi has no equivalent in transformers."""
    pytest.importorskip("tokenmill.backends.cpu._native")
    params = SamplingParams(max_tokens=2, n=4, seed=3, top_p=0.7, logprobs=0)

    def generate(llm):
        with llm:
            choices = llm.generate([TOKEN_IDS[:20]], params)[0].outputs
        return [c.token_ids for c in choices], [c.cumulative_logprob for c in choices]

    token_ids, logprobs = generate(LLM(tiny("baichuan"), dtype="float32", threads=1))
    expected = token_ids, pytest.approx(logprobs, abs=0.001)
    assert generate(load(tiny("baichuan"), dtype="float32")) == expected
