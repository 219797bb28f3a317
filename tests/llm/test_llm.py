import gc
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.support.checkpoints import copy_with
from tokenmill import LLM, InvalidRequestError, LoadError, SamplingParams, TokenmillError
from tokenmill.core.config import ModelConfig

GREEDY = SamplingParams(temperature=0, max_tokens=4)


def test_outputs_are_shaped_as_in_vllm(smollm):
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=2, prompt_logprobs=0)
    (result,) = smollm.generate("One, two, three,", params)
    (output,) = result.outputs
    assert (result.prompt, output.text, output.finish_reason) == (
        "One, two, three,",
        " four,",
        "length",
    )
    assert len(result.prompt_logprobs) == len(result.prompt_token_ids)
    chosen = [
        step[token_id] for token_id, step in zip(output.token_ids, output.logprobs, strict=True)
    ]
    assert [(c.rank, c.decoded_token) for c in chosen] == [(1, " four"), (1, ",")]
    assert output.cumulative_logprob == sum(c.logprob for c in chosen)


def test_every_form_of_prompt(smollm):
    (expected,) = smollm.generate("One, two,", GREEDY)
    ids = expected.prompt_token_ids
    forms = ["One, two,", ids, np.array(ids), {"prompt_token_ids": ids}, {"prompt": "One, two,"}]
    results = smollm.generate(forms, GREEDY) + [smollm.generate(form, GREEDY)[0] for form in forms]
    assert [result.outputs for result in results] == [expected.outputs] * 10
    assert smollm.generate([]) == []


@pytest.mark.parametrize(
    "prompts", ["", [[]], [None], None, [[1.5]], [10**6], "\ud800", {"text": "a"}]
)
def test_a_bad_prompt(smollm, prompts):
    with pytest.raises(InvalidRequestError) as refusal:
        smollm.generate(prompts)
    assert refusal.value.field == "prompt"


def test_the_generation_config_supplies_defaults_and_stop_ids(tiny, tmp_path):
    def generate(llm, **options):
        return llm.generate([5], SamplingParams(seed=1, **options))[0].outputs[0].token_ids

    plain = LLM(tiny("llama"))
    greedy = generate(plain, temperature=0)
    for config in ({"top_k": 1}, {"do_sample": False, "top_k": None}):
        llm = LLM(copy_with(tiny("llama"), tmp_path, "generation_config.json", **config))
        assert generate(llm) == greedy != generate(plain)
        assert generate(llm, top_k=-1, temperature=1) == generate(plain)
    copy_with(tiny("llama"), tmp_path, "generation_config.json", eos_token_id=[2, greedy[1]])
    assert generate(LLM(tmp_path), temperature=0) == greedy[:2]
    copy_with(tiny("llama"), tmp_path, "generation_config.json", max_new_tokens=3)
    assert generate(LLM(tmp_path), temperature=0, max_tokens=None) == greedy[:3]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_dummy_weights_need_only_a_config(tiny, tmp_path, name):
    shutil.copy(tiny(name) / "config.json", tmp_path)
    params = SamplingParams(seed=0, ignore_eos=True, logprobs=0)
    first, second = (LLM(tmp_path, load_format="dummy").generate([5, 6], params) for _ in range(2))
    assert first == second and len(set(first[0].outputs[0].token_ids)) > 8
    with pytest.raises(InvalidRequestError, match="token ids"):
        LLM(tmp_path, load_format="dummy").generate("text")


def test_settings_are_checked(tiny):
    with pytest.raises(LoadError, match="Did you mean 'max_model_len'"):
        LLM(tiny("llama"), max_model_length=9)
    with pytest.raises(LoadError, match="none, int8, int4"):
        LLM(tiny("llama"), quantization="bitsandbytes")
    sizes = ["24MiB", "24 mib", "1.5GB", "2k", "100", 4096]
    parsed = [ModelConfig(model="", kv_cache_memory=size).kv_cache_bytes for size in sizes]
    assert parsed == [24 * 2**20, 24 * 2**20, 1_500_000_000, 2000, 100, 4096]


def test_closing_or_dropping_it_ends_the_engine(tiny):
    gc.collect()
    before = set(threading.enumerate())
    LLM(tiny("llama")).generate([5])
    with LLM(tiny("llama")) as llm:
        assert len(set(threading.enumerate()) - before) == 1
    assert set(threading.enumerate()) <= before
    with pytest.raises(TokenmillError, match="closed"):
        llm.generate([5])


def test_it_needs_neither_torch_nor_the_web_stack_and_exits_mid_step(tiny):
    script = f"""
import sys, threading, tokenmill
assert "numpy" not in sys.modules
llm = tokenmill.LLM({str(tiny("llama"))!r})
threading.excepthook = lambda arguments: None
long = tokenmill.SamplingParams(n=100, max_tokens=600, ignore_eos=True)
threading.Thread(target=llm.generate, args=([5], long), daemon=True).start()
llm.generate([5])
print({{"torch", "transformers", "pydantic", "fastapi"}} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "set()\n")
