"""The contract: the same tokens and logprobs, bit for bit, under every condition.

Under the interpreter this checks the scheme. Only a GPU can show that its arithmetic keeps to it.
"""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.checkpoints import make_tiny
from tests.support.cuda import IS_INTERPRETED, RUNS_ALL_CASES, cases, load
from tests.support.encoders import save_encoder
from tests.support.scoring import random_ids
from tests.support.tiny_configs import FAMILIES
from tokenmill import SamplingParams
from tokenmill.backends.cuda import backend, ops
from tokenmill.backends.cuda.kernels import tuning
from tokenmill.engine.cache.capacity import Capacity
from tokenmill.engine.drafts import LookupDrafter
from tokenmill.engine.scheduler import Scheduler

COMMON = SamplingParams(max_tokens=4 if IS_INTERPRETED else 24, logprobs=0, ignore_eos=True)
GREEDY = replace(COMMON, temperature=0)
SEEDED = replace(COMMON, temperature=0.9, seed=0, top_p=0.9, n=2, logprobs=1)
# The bias makes it write fives. The first draft, a nine from the prompt, is wrong.
PENALIZED = replace(GREEDY, logit_bias={5: 100, 6: 50}, frequency_penalty=2, presence_penalty=2)
PROMPTS = [random_ids(254), random_ids(15, seed=1), [8, 7, 5, 5, 5, 5, 9, 8, 7, 5, 5, 5]]
PARAMS = [GREEDY, SEEDED, PENALIZED]

MODELS = {name: (name, {}) for name in FAMILIES} | {
    "narrow": (
        "llama",
        {
            "num_attention_heads": 1,
            "num_hidden_layers": 1,
            "hidden_size": 24,
            "intermediate_size": 30,
        },
    ),
    # Wide enough that a GPU uses other tiles for other numbers of rows.
    "wide": (
        "llama",
        {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32_000}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128},
    ),
}
FORMATS = [
    {},
    {"dtype": "float16"},
    {"dtype": "float32"},
    {"quantization": "int8"},
    {"quantization": "int4"},
    {"kv_cache_dtype": "int8"},
]
SETUPS = [("narrow", 0)]
if IS_INTERPRETED:
    SETUPS = cases(SETUPS, [("gemma2", 1), ("qwen3_moe", 4), ("narrow", 5)])
else:
    SETUPS += [(name, 0) for name in FAMILIES] + [("wide", i) for i in range(len(FORMATS))]


def outputs(llm, prompts, params):
    with llm:
        return [result.outputs for result in llm.generate(prompts, params)]


def alone(llm):
    with llm:
        return [llm.generate([p], own)[0].outputs for p, own in zip(PROMPTS, PARAMS, strict=True)]


def spy(owner, name):
    """So that a test can show that its condition really arose."""
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.fixture(
    scope="module", params=SETUPS, ids=lambda s: "-".join([s[0], *FORMATS[s[1]].values()])
)
def setup(request, tmp_path_factory):
    (name, changes), format = MODELS[request.param[0]], FORMATS[request.param[1]]
    folder = tmp_path_factory.mktemp("exact")
    make_tiny(name, **changes).to(torch.bfloat16).save_pretrained(folder)

    def load_own(**settings):
        return load(folder, max_model_len=300, **format, **settings)

    return load_own, alone(load_own())


@pytest.mark.parametrize("budget", [100] if IS_INTERPRETED else [1, 5, 37, 100, 2048])
def test_in_a_crowd_however_the_prompts_are_chunked(setup, budget):
    load, expected = setup
    others = [random_ids(3 + 7 * seed, seed + 10) for seed in range(1 if IS_INTERPRETED else 40)]
    params = [GREEDY] * len(others) + PARAMS
    assert outputs(load(max_num_batched_tokens=budget), others + PROMPTS, params)[-3:] == expected


@pytest.mark.parametrize("options", cases(["persistent,prefetch,fused_rope"], ["tma,pdl,wgmma"]))
def test_tuning_options_change_no_bit(setup, options, monkeypatch, request):
    load, expected = setup
    if not request.node.callspec.id.startswith(("narrow", "wide")):
        pytest.skip("each model would compile its kernels again")
    monkeypatch.setenv(tuning.VARIABLE, options)
    with spy(ops.CudaOps, "project_and_attend") as fused:
        first = 0 if RUNS_ALL_CASES else 2  # only the first prompt is long enough for TMA
        assert outputs(load(), PROMPTS[first:], PARAMS[first:]) == expected[first:]
    assert fused.called == ("fused_rope" in options)


@pytest.mark.parametrize("generates", [True, False])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_check_at_start_names_the_sizes_that_differ(
    tmp_path, monkeypatch, caplog, is_faulty, generates
):
    def matmul(rows, *arguments, **options):
        return original(rows, *arguments, **options) * (1.01 if is_faulty and len(rows) == 2 else 1)

    original = ops.matmul
    monkeypatch.setattr(ops, "matmul", matmul)
    monkeypatch.setattr(backend, "IS_INTERPRETED", False)
    if generates:
        make_tiny("llama", **MODELS["narrow"][1]).save_pretrained(tmp_path)
    else:
        save_encoder("bert", tmp_path, **MODELS["narrow"][1])
    load(tmp_path, max_num_batched_tokens=4, max_num_seqs=4).close()
    assert re.findall("in a step of (.*) rows differ", caplog.text) == ["2"] * is_faulty


def test_from_the_prefix_cache(setup):
    load, expected = setup
    with load() as llm:
        llm.generate([PROMPTS[0][:245] + random_ids(20, seed=5)], replace(GREEDY, max_tokens=1))
        (result,) = llm.generate([PROMPTS[0]], GREEDY)
    assert (result.num_cached_tokens, result.outputs) == (240, expected[0])


def test_after_preemption(setup):
    load, expected = setup
    with (
        spy(Scheduler, "_preempt") as preempt,
        mock.patch("tokenmill.loader.load.plan_capacity", lambda *_: Capacity(3, 48)),
    ):
        # There is a page each, until the older sequences need a second.
        prompts = [random_ids(15, seed=8), random_ids(15, seed=9), PROMPTS[2]]
        params = [replace(GREEDY, max_tokens=3)] * 2 + [PARAMS[2]]
        assert outputs(load(), prompts, params)[2] == expected[2]
    assert preempt.called


def test_with_speculation(setup):
    load, expected = setup
    with spy(LookupDrafter, "record") as record:
        assert outputs(load(speculation="lookup"), PROMPTS[2:], PARAMS[2:]) == expected[2:]
    verdicts = [call.args[1:] for call in record.call_args_list]
    assert any(accepted for _, accepted in verdicts)
    assert any(accepted < proposed for proposed, accepted in verdicts)


def test_scoring_the_output_gives_the_logprobs_it_was_made_with(setup):
    load, expected = setup
    with load() as llm:
        for index in [2] if IS_INTERPRETED else range(3):
            prompt, choice = PROMPTS[index], expected[index][-1]
            scoring = SamplingParams(max_tokens=0, prompt_logprobs=PARAMS[index].logprobs)
            (result,) = llm.generate([prompt + choice.token_ids], scoring)
            assert result.prompt_logprobs[len(prompt) :] == choice.logprobs
