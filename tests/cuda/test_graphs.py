"""Recorded graphs give the bits that their Python gives, and pass the check at start."""

import pytest

from tests.support.checkpoints import make_tiny
from tests.support.cuda import IS_INTERPRETED, cases, load
from tests.support.drafts import drafting_at_no_cost, stats_of
from tests.support.scoring import TOKEN_IDS
from tokenmill import LoRARequest, SamplingParams
from tokenmill.backends.cuda import backend
from tokenmill.backends.cuda.device import Device

PARAMS = SamplingParams(max_tokens=3, seed=1, logprobs=0, ignore_eos=True)
PROMPTS = [TOKEN_IDS[:2], TOKEN_IDS[2:5]]
SMALL = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
SMALL |= {"hidden_size": 24, "intermediate_size": 30, "first_k_dense_replace": 0}


@pytest.fixture
def compare(monkeypatch, caplog):
    def run(folder, generate=lambda llm: llm.generate(PROMPTS, PARAMS), **settings):
        def outputs():
            with load(folder, **{"max_num_batched_tokens": 4} | settings) as llm:
                return [result.outputs for result in generate(llm)]

        with monkeypatch.context() as patch:
            patch.setattr(Device, "capture", lambda _, work: work)
            expected = outputs()
        if IS_INTERPRETED:
            from tests.support.recording import RecordingDevice

            monkeypatch.setattr(backend, "open_device", lambda index: RecordingDevice())
            monkeypatch.setattr(backend, "IS_INTERPRETED", False)
        assert outputs() == expected
        assert "rows differ" not in caplog.text

    return run


@pytest.mark.parametrize(
    ("name", "sizes", "settings"),
    cases(
        [("llama", SMALL, {"kv_cache_dtype": "int8"})],
        [
            (name, {}, {})
            for name in ["gemma4_text", "deepseek_v3", "gpt_oss", "qwen3_5_text", "lfm2"]
        ],
    ),
)
def test_a_family(compare, tmp_path, name, sizes, settings):
    make_tiny(name, **sizes).save_pretrained(tmp_path)
    compare(tmp_path, **settings)


@pytest.mark.parametrize("name", cases([], ["glm4_moe"]))
def test_adapters(compare, tmp_path, name):
    pytest.importorskip("peft")
    from tests.support.adapters import EVERY_MODULE, save_adapter

    make_tiny(name, **SMALL).save_pretrained(tmp_path)
    save_adapter(name, tmp_path / "a", sizes=SMALL, target_modules=EVERY_MODULE)
    requests = [None, LoRARequest("a", 1, tmp_path / "a")]
    compare(
        tmp_path, lambda llm: llm.generate(PROMPTS, PARAMS, lora_request=requests), enable_lora=True
    )


@pytest.mark.parametrize("name", cases([], ["glm4_moe"]))
def test_a_drafting_layer(compare, tmp_path, name):
    from tests.support.mtp import save_with_mtp

    def generate(llm):
        with drafting_at_no_cost() as verified:
            results = llm.generate(PROMPTS[:1], SamplingParams(max_tokens=5, seed=1, logprobs=0))
        assert stats_of(llm).num_draft_tokens
        guesses.append([draft.probabilities for _, draft in verified])
        return results

    guesses = []
    save_with_mtp(name, tmp_path, **SMALL)
    compare(tmp_path, generate, speculation="lookup", speculative_config={"method": "mtp"})
    assert guesses[0] == guesses[1]


@pytest.mark.parametrize("name", cases([], ["qwen3_vl"]))
def test_images(compare, tmp_path, name):
    from tests.support.vision import noise, save_tiny_vlm, user

    chat = [user(noise(24, 16), "?")]
    folder = save_tiny_vlm(name, tmp_path)
    compare(folder, lambda llm: llm.chat(chat, PARAMS), max_num_batched_tokens=16)
