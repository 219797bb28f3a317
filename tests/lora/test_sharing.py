"""Adapters share steps, memory and the cache, and no request's bits change."""

import shutil
from dataclasses import replace

import pytest

from tests.support.adapters import save_adapter
from tests.support.scoring import random_ids
from tokenmill import LLM, GenerationError, InvalidRequestError, LoRARequest, SamplingParams
from tokenmill.backends.cpu.backend import CpuBackend

PROMPT = random_ids(40)
PARAMS = SamplingParams(max_tokens=12, seed=1, logprobs=2, n=2, ignore_eos=True)


def load(folder, **settings):
    return LLM(folder, **{"threads": 1, "enable_lora": True} | settings)


def generate(llm, requests):
    return llm.generate([PROMPT] * len(requests), PARAMS, use_tqdm=False, lora_request=requests)


def choices(llm, requests):
    return [output.outputs for output in generate(llm, requests)]


@pytest.fixture
def adapters_in_steps(monkeypatch):
    counts, forward = [], CpuBackend.forward

    def count(backend, batch):
        counts.append(len(set(batch.adapters)))
        forward(backend, batch)

    monkeypatch.setattr(CpuBackend, "forward", count)
    return counts


@pytest.mark.parametrize(
    ("name", "format"),
    [("llama", {}), ("llama", {"quantization": "int4"}), ("glm4_moe", {"quantization": "int8"})],
    ids=str,
)
def test_the_same_bits_alone_and_among_others(
    tiny, adapters, tmp_path, adapters_in_steps, name, format
):
    if name != "llama":
        save_adapter(name, tmp_path / "a")
        save_adapter(name, tmp_path / "b", seed=1, r=17, target_modules=["down_proj"])
        adapters = [LoRARequest(own, i, tmp_path / own) for i, own in enumerate("ab", 1)]
    with load(tiny(name), enable_lora=False, **format) as llm:
        alone = choices(llm, [None])
    with load(tiny(name), enable_prefix_caching=False, **format) as llm:
        alone += [choices(llm, [request])[0] for request in adapters]
    assert len({own[0].cumulative_logprob for own in alone}) == len(alone)
    for settings in ({"threads": 2}, {"max_num_batched_tokens": 7, "max_loras": 1}):
        adapters_in_steps.clear()
        with load(tiny(name), **format, **settings) as llm:
            assert choices(llm, [None, *adapters] * 3) == alone * 3
        assert max(adapters_in_steps) == 1 + settings.get("max_loras", len(adapters))


def test_the_cache_goes_by_what_an_adapter_holds(tiny, adapters, tmp_path):
    first, second, _ = adapters
    shutil.copytree(first.lora_path, copy := tmp_path / "copy")
    with load(tiny("llama")) as llm:

        def num_cached(request):
            return generate(llm, [request])[0].num_cached_tokens

        renamed = LoRARequest("another name", 9, copy)
        assert [num_cached(own) for own in (None, first, first, renamed)] == [0, 0, 32, 32]
        shutil.copytree(second.lora_path, copy, dirs_exist_ok=True)
        assert num_cached(renamed) == 32  # it is not read again until that is asked for
        assert num_cached(replace(renamed, load_inplace=True)) == 0
        assert choices(llm, [renamed]) == choices(llm, [second])


def test_an_adapter_that_left_memory_is_read_again_but_only_as_it_was(tiny, adapters, tmp_path):
    first, second, third = adapters
    first = replace(first, lora_path=shutil.copytree(first.lora_path, tmp_path / "copy"))
    with load(tiny("llama"), max_cpu_loras=1) as llm:
        expected = choices(llm, [first, second])
        assert choices(llm, [first, second]) == expected
        shutil.copytree(third.lora_path, first.lora_path, dirs_exist_ok=True)
        with pytest.raises(GenerationError, match="files of adapter-1 have changed"):
            choices(llm, [first])
        assert choices(llm, [second]) == expected[1:]


def test_every_method_takes_an_adapter(tiny, adapters):
    first = adapters[0]
    with load(tiny("llama"), lora_modules=[f"named={first.lora_path}"]) as llm:
        params = replace(PARAMS, n=1)
        (expected,) = llm.generate([PROMPT], params, lora_request=first)[0].outputs
        pieces = llm.stream(PROMPT, params, lora_request=LoRARequest("named", 7))
        assert [id for piece in pieces for id in piece.token_ids] == expected.token_ids
        (scored,) = llm.score([PROMPT], [expected.token_ids], lora_request=first)
        assert scored.cumulative_logprob == expected.cumulative_logprob
        for wrong, message in [
            (LoRARequest("unknown", 1), "not in lora_modules"),
            ([first, first], "1 prompts and 2 lora_request"),
            ("adapter-1", "must be a LoRARequest"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                llm.generate([PROMPT], lora_request=wrong)
    with LLM(tiny("llama")) as llm, pytest.raises(InvalidRequestError, match="enable_lora=True"):
        llm.generate([PROMPT], lora_request=first)


def test_an_adapter_in_the_place_of_a_model_finds_its_base(tiny, adapters):
    with load(tiny("llama")) as base, LLM(adapters[0].lora_path, threads=1) as llm:
        assert choices(llm, [None, adapters[1]]) == choices(base, adapters[:2])
