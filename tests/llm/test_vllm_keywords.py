import pytest

from tokenmill import LLM, InvalidRequestError, LoadError, TokensPrompt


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
    [{"enable_lora": True}, {"kv_cache_dtype": "fp8"}, {"hf_token": "secret"}, {"seed": "1"}],
)
def test_a_setting_that_would_change_results_is_refused(setting):
    with pytest.raises(LoadError, match=next(iter(setting))) as refusal:
        LLM("never-read", **setting)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("name", ["lora_request", "chat_template", "tols"])
def test_an_argument_that_would_change_results_is_refused(smollm, name):
    with pytest.raises(InvalidRequestError, match=name):
        smollm.chat([{"role": "user", "content": "Hi"}], **{name: "x"})


def test_an_image_is_not_dropped_in_silence(smollm):
    with pytest.raises(InvalidRequestError, match="multi_modal_data"):
        smollm.generate({"prompt": "Hi", "multi_modal_data": {"image": b""}})


def test_changed_params_are_checked_again(smollm):
    params = smollm.get_default_sampling_params()
    params.top_p = 7
    with pytest.raises(InvalidRequestError, match="top_p"):
        smollm.generate("Hi", params)
