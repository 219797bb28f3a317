"""The contract: the same tokens and logprobs, bit for bit, under every condition."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.checkpoints import SMOLLM
from tests.support.kernel_sets import KERNEL_SETS
from tests.support.scoring import random_ids
from tests.support.tiny_configs import REPEATS
from tokenmill import LLM, SamplingParams
from tokenmill.engine.cache.capacity import Capacity, pages_per_sequence
from tokenmill.engine.drafts import LookupDrafter
from tokenmill.engine.scheduler import Scheduler
from tokenmill.models.families import FAMILIES

COMMON = SamplingParams(max_tokens=24, logprobs=3, ignore_eos=True)
GREEDY = replace(COMMON, temperature=0)
SEEDED = replace(COMMON, temperature=0.9, seed=0, top_p=0.9, top_k=40, min_p=0.01, n=2)
# The bias narrows the output to a few tokens, which then repeat often enough to be drafted.
PENALIZED = replace(
    COMMON,
    max_tokens=60,
    seed=7,
    logit_bias={5: 17, 6: 15},
    repetition_penalty=1.1,
    frequency_penalty=0.05,
    presence_penalty=0.3,
    min_tokens=50,
    stop_token_ids=[6],
)
# The first prompt ends just short of a span of keys, and the second spans three.
PROMPTS = [random_ids(250), random_ids(530, seed=1), random_ids(7, seed=2)]
PARAMS = [GREEDY, SEEDED, PENALIZED]

FORMATS = [
    {},
    {"dtype": "float16"},
    {"dtype": "float32"},
    {"quantization": "int8"},
    {"quantization": "int4"},
]
SETUPS = [
    *(("llama", kernels, format) for kernels in KERNEL_SETS for format in FORMATS),
    *(
        (name, KERNEL_SETS[0], {})
        for name in [*FAMILIES, "llama-wide-heads"]
        if name not in {"llama", *REPEATS}
    ),
    ("glm4_moe", KERNEL_SETS[0], {"quantization": "int4"}),
    ("llama-wide-heads", KERNEL_SETS[0], {"kv_cache_dtype": "int8"}),
]


def outputs(llm, prompts, params):
    return [result.outputs for result in llm.generate(prompts, params)]


def alone(llm, prompts, params):
    return [outputs(llm, [prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]


def spy(monkeypatch, owner, name):
    """The arguments of every call, so that a test can show its condition really arose."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: calls.append(a) or original(*a))
    return calls


@pytest.fixture(scope="module", params=SETUPS, ids=lambda s: "-".join([*s[:2], *s[2].values()]))
def setup(request, tiny):
    name, kernels, format = request.param

    def load(**settings):
        defaults = {"speculation": "off", "max_model_len": 700, "threads": 1}
        return LLM(tiny(name), kernels=kernels, **format, **defaults | settings)

    return load, alone(load(max_num_batched_tokens=10**9), PROMPTS, PARAMS)


def test_in_a_crowd(setup):
    load, expected = setup
    others = [random_ids(3 + 11 * seed, seed + 10) for seed in range(12)]
    prompts, params = others[:6] + PROMPTS + others[6:], [SEEDED] * 6 + PARAMS + [GREEDY] * 6
    assert outputs(load(threads=2), prompts, params)[6:9] == expected


@pytest.mark.parametrize("budget", [1, 5, 37])
def test_however_the_prompt_is_chunked(setup, budget):
    load, expected = setup
    assert outputs(load(max_num_batched_tokens=budget), PROMPTS, PARAMS) == expected


@pytest.mark.parametrize("threads", [2, 7])
def test_on_any_number_of_threads(setup, threads):
    load, expected = setup
    assert alone(load(threads=threads), PROMPTS, PARAMS) == expected


def test_from_the_prefix_cache(setup):
    load, expected = setup
    llm = load()
    llm.generate([PROMPTS[0][:115] + random_ids(15, seed=5), PROMPTS[1]], GREEDY)
    results = llm.generate(PROMPTS, PARAMS)
    # A recurrent state is saved only here and there.
    has_state = llm._executor.model.source._core.cache.states
    num_cached = [112, 512, 0] if has_state else [112, 528, 0]
    assert [result.num_cached_tokens for result in results] == num_cached
    assert [result.outputs for result in results] == expected


def test_after_preemption(setup, monkeypatch):
    load, expected = setup
    preemptions = spy(monkeypatch, Scheduler, "_preempt")

    def barely_enough(config, context, windows, info):
        """For the longest prompt and the shortest, but not for their replies."""
        sizes = 530, info.page_tokens, config.max_step_tokens
        num_pages = pages_per_sequence(windows, *sizes, info.state_pages)
        return Capacity(num_pages + len(windows), 560, windows)

    monkeypatch.setattr("tokenmill.loader.load.plan_capacity", barely_enough)
    llm = load(max_num_batched_tokens=16)
    assert outputs(llm, PROMPTS[::-1], PARAMS[::-1]) == expected[::-1]
    assert preemptions


def test_with_speculation(setup, monkeypatch):
    load, expected = setup
    verdicts = spy(monkeypatch, LookupDrafter, "record")
    assert alone(load(speculation="lookup"), PROMPTS, PARAMS) == expected
    assert {proposed == accepted for _, proposed, accepted in verdicts} == {True, False}


def test_scoring_the_output_gives_the_logprobs_it_was_made_with(setup):
    load, expected = setup
    llm = load()
    for prompt, choices in zip(PROMPTS, expected, strict=True):
        for choice in choices:
            scoring = SamplingParams(max_tokens=0, prompt_logprobs=3)
            (result,) = llm.generate([prompt + choice.token_ids], scoring)
            assert result.prompt_logprobs[len(prompt) :] == choice.logprobs


def test_real_weights_under_every_condition_at_once(monkeypatch):
    prompts = [f"{n} green bottles hanging on the wall, " * 3 for n in ("Ten", "Nine", "Eight")] * 2
    params = [replace(own, max_tokens=50) for own in PARAMS + PARAMS[::-1]]
    expected = alone(LLM(SMOLLM, speculation="off", threads=1), prompts, params)

    preemptions = spy(monkeypatch, Scheduler, "_preempt")
    verdicts = spy(monkeypatch, LookupDrafter, "record")
    llm = LLM(SMOLLM, kv_cache_memory="4MiB", max_num_batched_tokens=13, threads=3)
    with ThreadPoolExecutor(len(prompts)) as pool:
        crowd = list(pool.map(lambda prompt, own: outputs(llm, prompt, own)[0], prompts, params))
    assert crowd == expected
    assert preemptions and verdicts
