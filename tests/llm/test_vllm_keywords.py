import pytest

from tokenmill import (
    LLM,
    InvalidRequestError,
    LoadError,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)
from tokenmill.core.vllm.keywords import SAMPLING_KEYWORDS
from tokenmill.llm.inputs import list_chats, pair_up


def test_a_vllm_script_runs_and_its_seed_repeats_it(tiny, tmp_path):
    import torch

    def script(seed):
        llm = LLM(
            model=str(tiny("llama")),
            dtype=torch.float32,
            download_dir=str(tmp_path),
            revision=None,
            tensor_parallel_size=1,
            trust_remote_code=True,
            gpu_memory_utilization=0.8,
            enforce_eager=True,
            disable_log_stats=True,
            served_model_name=["a", "b"],
            hf_token=True,
            enable_prefix_caching=True,
            kv_cache_memory_bytes=2**20,
            max_model_len=-1,
            quantization=None,
            seed=seed,
        )
        params = llm.get_default_sampling_params()
        params.max_tokens, params.ignore_eos = 8, True
        prompts = [TokensPrompt(prompt_token_ids=[5, 6])] * 2
        results = llm.generate(prompts, sampling_params=params, use_tqdm=False, lora_request=None)
        return [result.outputs[0].token_ids for result in results]

    first, second = script(seed=0)
    assert len(first) == 8 and first != second
    assert script(seed=0) == [first, second] != script(seed=1)


@pytest.mark.parametrize(
    "setting",
    [
        {"enable_prompt_adapter": True},
        {"kv_cache_dtype": "nvfp4"},
        {"tool_server": "secret"},
        {"seed": "1"},
    ],
)
def test_a_setting_that_would_change_results_is_refused(setting):
    with pytest.raises(LoadError, match=next(iter(setting))) as refusal:
        LLM("never-read", **setting)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("name", ["lora_request", "chat_template", "tols"])
def test_an_argument_that_would_change_results_is_refused(smollm, name):
    with pytest.raises(InvalidRequestError, match=name):
        smollm.chat([{"role": "user", "content": "Hi"}], **{name: "x"})


def test_sampling_keywords_that_change_nothing_are_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(SAMPLING_KEYWORDS, "_logged", set())
    for _ in range(2):
        params = SamplingParams(top_k=5, detokenize=False, extra_args={}, allowed_token_ids=None)
    assert params == SamplingParams(top_k=5)
    assert [line.split()[0] for line in caplog.messages] == ["detokenize", "extra_args"]
    assert StructuredOutputsParams(regex="a", disable_fallback=True).regex == "a"


def test_sampling_keywords_that_would_change_results_are_refused(smollm):
    with pytest.raises(InvalidRequestError, match=r"allowed_token_ids .* `logit_bias`"):
        SamplingParams(allowed_token_ids=[1])
    params = SamplingParams()
    params.logits_processors = [print]
    with pytest.raises(InvalidRequestError, match="logits_processors"):
        smollm.generate("Hi", params)
    with pytest.raises(TypeError, match="temprature"):
        SamplingParams(temprature=0)


def test_priorities_order_the_work_and_not_the_results(tiny, monkeypatch):
    with LLM(tiny("llama"), max_num_seqs=1, threads=1) as llm:
        source, jobs = llm._executor.model.source, []
        submit = source.submit
        monkeypatch.setattr(source, "submit", lambda job, to: jobs.append(job) or submit(job, to))
        prompts = [[5], [6], [7], [8]]
        results = llm.generate(prompts, SamplingParams(max_tokens=1), priority=[3, 0, 2, -1])
        assert [result.prompt_token_ids for result in results] == prompts
        assert [list(job.prompt_ids) for job in jobs] == [[8], [6], [7], [5]]
        for wrong in ([1], 1, ["a"] * 4):
            with pytest.raises(InvalidRequestError, match="priority"):
                llm.generate(prompts, priority=wrong)


def test_a_thinking_budget_goes_to_a_chat_and_is_refused_for_a_raw_prompt(smollm):
    chats = list_chats([[{"role": "user", "content": "Hi"}]] * 3, {})
    requests = pair_up(chats, [SamplingParams(thinking_token_budget=n) for n in (0, 9, -1)])
    assert [request.prompt.thinking_budget_tokens for request in requests] == [0, 9, None]
    with pytest.raises(InvalidRequestError, match="Use chat"):
        smollm.generate("Hi", SamplingParams(thinking_token_budget=9))


def test_an_image_is_not_dropped_in_silence(smollm):
    with pytest.raises(InvalidRequestError, match="multi_modal_data"):
        smollm.generate({"prompt": "Hi", "multi_modal_data": {"image": b""}})


def test_changed_params_are_checked_again(smollm):
    params = smollm.get_default_sampling_params()
    params.top_p = 7
    with pytest.raises(InvalidRequestError, match="top_p"):
        smollm.generate("Hi", params)
