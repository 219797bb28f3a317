"""A draft model changes no bit, and drafts what it would generate itself."""

from dataclasses import replace

import pytest

from tests.support.checkpoints import SMOLLM, copy_with, make_tiny, real_folder, save_babbler
from tests.support.drafts import PARAMS, PROMPTS, generate, load, stats_of
from tests.support.fake_hub import REPO
from tests.support.gguf_files import write_gguf
from tokenmill import LLM, LoadError, StructuredOutputsParams
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.core.config import ModelConfig
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.loader import drafting


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_poor_drafts_change_no_bit(tiny, always_drafting, name):
    with load(tiny(name), speculation="off") as llm:
        expected = generate(llm, PROMPTS, PARAMS)
    wanted = {"model": tiny("llama"), "quantization": "int4", "num_speculative_tokens": 3}
    with load(tiny(name), speculative_config=wanted, max_num_batched_tokens=64) as llm:
        assert generate(llm, PROMPTS, PARAMS) == expected
        stats = stats_of(llm)
    assert stats.num_accepted_tokens < stats.num_draft_tokens > 30
    assert max(stats.num_accepted_by_position, default=0) < 3


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_model_that_drafts_for_itself_is_never_wrong(tiny, always_drafting, name):
    """At any temperature, for several sequences at once, and whatever its slots held before."""
    wanted = {"model": tiny(name), "quantization": "none"}
    with load(tiny(name), speculative_config=wanted) as llm:
        for prompts in (PROMPTS[:2], PROMPTS[1:], PROMPTS[:2]):
            generate(llm, prompts, PARAMS[:2])
        stats = stats_of(llm)
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 100


def test_its_cache_serves_the_next_turn_and_bounds_what_is_drafted_for(
    tiny, always_drafting, monkeypatch
):
    num_rows, forward = [], CpuBackend.forward
    monkeypatch.setattr(
        CpuBackend, "forward", lambda b, s: num_rows.append(len(s.token_ids)) or forward(b, s)
    )
    monkeypatch.setattr(drafting, "_MAX_CACHE_BYTES", 2**17)
    with load(tiny("llama"), speculative_config={"model": tiny("llama")}) as llm:
        ((reply,),) = generate(llm, PROMPTS[:1], PARAMS[:1])
        num_rows.clear()
        generate(llm, [PROMPTS[0] + reply.token_ids], PARAMS[:1])
        assert max(num_rows) < 32 < len(PROMPTS[0])

        def count_accepted(prompt):
            before = stats_of(llm).num_accepted_tokens
            generate(llm, [prompt], PARAMS[1:2])
            return stats_of(llm).num_accepted_tokens - before

        assert count_accepted(PROMPTS[1]) > 10  # with the pages of the first
        assert count_accepted(list(range(3, 200)) * 3) == 0


@pytest.mark.parametrize(("stored", "loaded"), [("F16", "int8"), ("Q4_0", "q4_0")])
def test_only_wide_weights_are_quantized(tiny, tmp_path, caplog, stored, loaded):
    sizes = {"hidden_size": 160, "intermediate_size": 64, "head_dim": 32}
    make_tiny("llama", **sizes).save_pretrained(tmp_path)
    path = write_gguf(tmp_path, tmp_path / "draft.gguf", lambda *_: stored)
    with caplog.at_level("INFO"), load(tiny("llama"), speculative_config={"model": path}):
        assert f"of weights in {loaded}," in caplog.text


def test_reading_the_first_prompt_is_not_timed_as_a_guess(tiny, monkeypatch):
    """Guesses would then seem too slow to pay."""
    timed, guess = [], Speculator._guess
    monkeypatch.setattr(
        Speculator, "_guess", lambda s, d, is_timed: timed.append(is_timed) or guess(s, d, is_timed)
    )
    with load(tiny("llama"), speculative_config={"model": tiny("llama")}) as llm:
        generate(llm, PROMPTS[:1], PARAMS[:1])
    assert timed[:2] == [False, True]


def test_under_a_grammar(always_drafting, tmp_path):
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 3}
    params = replace(PARAMS[0], structured_outputs=StructuredOutputsParams(json=schema))
    prompts = ["Three fruits, as JSON: "]
    with load(save_babbler(tmp_path), load_format="dummy", speculation="off") as llm:
        expected = generate(llm, prompts, [params])
    with load(tmp_path, load_format="dummy", speculative_config={"model": tmp_path}) as llm:
        assert generate(llm, prompts, [params]) == expected
        assert stats_of(llm).num_accepted_tokens > 3


def test_a_model_that_cannot_draft_is_refused_before_any_weights(hub, tiny, tmp_path):
    hub.publish(tiny("llama"))
    hub.publish(copy_with(tiny("llama"), tmp_path / "other", vocab_size=300), "other")
    hub.publish(tiny("lfm2"), "recurrent")
    for revision, message in [("other", "300 and 211 tokens"), ("recurrent", "recurrent layers")]:
        wanted = {"model": REPO, "revision": revision}
        with pytest.raises(LoadError, match=f"{REPO} cannot draft for {REPO}.*{message}"):
            LLM(REPO, speculative_config=wanted, download_dir=tmp_path / "cache")
    assert not [name for name, _ in hub.downloads if name.endswith(".safetensors")]


def test_another_tokenizer_is_refused():
    wanted = {"model": real_folder("openai-community/gpt2")}
    with pytest.raises(LoadError, match=r"vocabulary is another: \d+ of their ids differ"):
        LLM(real_folder(SMOLLM), speculative_config=wanted)


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({"model": "a/b", "draft_tensor_parallel_size": 1}, "draft_model"),
        ({"method": "deepseek_mtp", "num_speculative_tokens": 1}, "mtp"),
        ({"method": "ngram", "prompt_lookup_max": 4}, None),
        ({"model": "[ngram]"}, None),
        ({"model": "a/EAGLE3-b"}, None),
    ],
    ids=str,
)
def test_vllms_methods(given, method):
    wanted = ModelConfig(model="m", speculative_config=given).model_drafts
    assert (wanted and wanted.method) == method


@pytest.mark.parametrize(
    "given", [{"method": "draft_model"}, {"model": 7}, {"model": "m", "num_speculative_tokens": 0}]
)
def test_a_mistake_is_refused(given):
    with pytest.raises(LoadError, match="--speculative-config"):
        ModelConfig(model="m", speculative_config=given)
