"""Drafts from a model, while the engine would otherwise run ahead of the GPU."""

import pytest

from tests.support.checkpoints import make_tiny
from tests.support.cuda import RUNS_ALL_CASES, cases, load, needs_gpus
from tests.support.drafts import drafting_at_no_cost, generate, stats_of
from tests.support.interpreter import SITE_SCRIPT
from tests.support.scoring import TOKEN_IDS
from tokenmill import SamplingParams

SMALL = {"num_attention_heads": 4, "hidden_size": 28, "num_hidden_layers": 1}
PARAMS = SamplingParams(max_tokens=20 if RUNS_ALL_CASES else 5, seed=1, logprobs=0, ignore_eos=True)
PROMPTS = [TOKEN_IDS[:5], TOKEN_IDS[5:8]][: 1 + RUNS_ALL_CASES]


@pytest.mark.parametrize("name", cases([], ["llama"]))
def test_a_draft_model(tmp_path, name):
    make_tiny(name, **SMALL).save_pretrained(tmp_path)
    with load(tmp_path) as llm:
        expected = generate(llm, PROMPTS, PARAMS)
    wanted = {"speculation": "lookup", "speculative_config": {"model": tmp_path}}
    with drafting_at_no_cost(), load(tmp_path, **wanted) as llm:
        assert generate(llm, PROMPTS, PARAMS) == expected
        assert stats_of(llm).num_accepted_tokens == stats_of(llm).num_draft_tokens > 0


@pytest.mark.parametrize(
    ("name", "sizes", "num_gpus"),
    cases([("glm4_moe", True, 1)], [("glm4_moe", True, 2), ("qwen3_5_text", False, 1)]),
)
def test_multi_token_prediction(tmp_path, monkeypatch, name, sizes, num_gpus):
    from tests.support.mtp import save_with_mtp

    needs_gpus(num_gpus)
    probabilities = save_with_mtp(
        name, tmp_path, **SMALL | {"first_k_dense_replace": 0} if sizes else {}
    )
    (tmp_path / "sitecustomize.py").write_text(SITE_SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"tensor_parallel_size": num_gpus, "speculation": "lookup"}
    settings["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 2}
    with drafting_at_no_cost() as verified, load(tmp_path, **settings) as llm:
        found = generate(llm, PROMPTS, PARAMS)
    assert max(len(draft.token_ids) for _, draft in verified) == 2
    for token_ids, draft in verified:
        assert draft.probabilities == pytest.approx(
            probabilities(token_ids, draft.token_ids), rel=0.01
        )
    if RUNS_ALL_CASES:
        with load(tmp_path, tensor_parallel_size=num_gpus) as llm:
            assert generate(llm, PROMPTS, PARAMS) == found
