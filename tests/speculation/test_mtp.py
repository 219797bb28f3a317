"""A checkpoint's own layer drafts what it does in transformers, and changes no bit."""

from dataclasses import replace

import pytest

from tests.support.drafts import PARAMS, PROMPTS, generate, load, stats_of
from tests.support.mtp import save_with_mtp
from tokenmill import LoadError
from tokenmill.backends.reference.backend import ReferenceBackend

MTP = {"method": "mtp", "num_speculative_tokens": 3}
# The bias narrows the choice, so that some guesses of a random layer are right.
BIASED = [replace(own, max_tokens=20, logit_bias={5: 9, 6: 8}) for own in PARAMS]


def check_guesses(verified, probabilities):
    assert max(len(draft.token_ids) for _, draft in verified) in (2, 3)  # 2 for each of four
    for token_ids, draft in verified[:: len(verified) // 4]:
        expected = probabilities(token_ids, draft.token_ids)
        assert draft.probabilities == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["glm4_moe", "deepseek_v3", "qwen3_5", "qwen3_next"])
def test_its_guesses_and_the_replies(tmp_path, always_drafting, name):
    probabilities = save_with_mtp(name, tmp_path)
    with load(tmp_path, speculation="off") as llm:
        expected = generate(llm, PROMPTS, BIASED)
    with load(tmp_path, speculative_config=MTP, max_num_batched_tokens=64) as llm:
        assert generate(llm, PROMPTS, BIASED) == expected
        assert 5 < stats_of(llm).num_accepted_tokens < stats_of(llm).num_draft_tokens
        check_guesses(always_drafting, probabilities)

        always_drafting.clear()  # now with the layer's keys from the prefix cache
        assert generate(llm, PROMPTS[:1], BIASED[:1]) == expected[:1]
        check_guesses(always_drafting, probabilities)


def test_with_too_few_pages_for_all(tmp_path, always_drafting):
    save_with_mtp("glm4_moe", tmp_path)
    prompts, params = [own[:30] for own in PROMPTS], [replace(p, max_tokens=60) for p in BIASED]
    with load(tmp_path, speculation="off") as llm:
        expected = generate(llm, prompts, params)
    with load(tmp_path, speculative_config=MTP, max_model_len=96, kv_cache_memory="250kB") as llm:
        assert generate(llm, prompts, params) == expected
        assert stats_of(llm).num_preemptions and always_drafting


def test_on_the_reference_backend(tmp_path, always_drafting, monkeypatch):
    class Described(ReferenceBackend):
        kernel_set, num_threads, weight_bytes, weight_format = "numpy", 1, 0, "float32"

    monkeypatch.setattr("tokenmill.loader.load._backend_class", lambda config: Described)
    probabilities = save_with_mtp("glm4_moe", tmp_path)
    with load(tmp_path, speculative_config=MTP, kv_cache_memory="2MiB") as llm:
        generate(llm, PROMPTS[2:], [replace(BIASED[0], max_tokens=14)])
    check_guesses(always_drafting, probabilities)


@pytest.mark.parametrize(
    ("name", "message"), [("llama", "has no multi-token"), ("glm4_moe", "was saved without its")]
)
def test_a_model_without_the_layer_is_refused(tiny, name, message):
    with pytest.raises(LoadError, match=message):
        load(tiny(name), speculative_config=MTP)
