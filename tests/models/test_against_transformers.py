import functools
import pydoc_data.topics

import numpy as np
import pytest
import transformers

from tests.support.checkpoints import GPT2, SMOLLM, copy_with, make_tiny, save_tiny
from tests.support.kernel_sets import KERNEL_SETS
from tests.support.scoring import (
    TOKEN_IDS,
    model_scores,
    oracle_scores,
    random_ids,
    score_errors,
)
from tokenmill import LLM, SamplingParams


@pytest.mark.parametrize(
    "name", ["llama-biased-tied", "llama-wide-heads", "gpt2", "gemma2", "qwen3"]
)
def test_tiny_checkpoints_on_every_kernel_set(tiny, name):
    expected = oracle_scores(tiny(name), TOKEN_IDS)
    for kernels in KERNEL_SETS:
        assert score_errors(expected, tiny(name), kernels=kernels, dtype="float32").max() < 0.001
        assert score_errors(expected, tiny(name), kernels=kernels, dtype="float16").mean() < 0.005
        assert score_errors(expected, tiny(name), kernels=kernels).mean() < 0.03


@pytest.mark.parametrize("name", ["llama", "llama-biased-tied", "gpt2"])
@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_quantization_handles_widths_that_no_group_divides(tiny, name, kernels):
    expected = oracle_scores(tiny(name), TOKEN_IDS)
    int8, int4 = (
        score_errors(expected, tiny(name), kernels=kernels, quantization=quantization).mean()
        for quantization in ("int8", "int4")
    )
    assert 0.002 < int8 < 0.05 < int4 < 0.35


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_sharded_checkpoints_of_each_dtype(tmp_path, dtype, caplog):
    save_tiny("llama", tmp_path, dtype, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    with caplog.at_level("INFO", "tokenmill"):
        assert score_errors(oracle_scores(tmp_path, TOKEN_IDS), tmp_path).mean() < 0.03
    assert f" in {dtype}." in caplog.text


def test_a_stored_head_outranks_the_tie_in_the_config(tmp_path):
    make_tiny("llama").save_pretrained(tmp_path / "untied")
    folder = copy_with(tmp_path / "untied", tmp_path / "tied", tie_word_embeddings=True)
    assert score_errors(oracle_scores(folder, TOKEN_IDS), folder).max() < 0.001


def test_far_into_a_long_text(tmp_path):
    """Where an angle that is computed carelessly has lost its last digits."""
    model = make_tiny("llama", max_position_embeddings=4200, num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    token_ids = random_ids(4200)
    assert score_errors(model_scores(model, token_ids), tmp_path, token_ids).max() < 0.001


def real_text_ids(model, length):
    text = pydoc_data.topics.topics["execmodel"] + pydoc_data.topics.topics["exceptions"]
    token_ids = transformers.AutoTokenizer.from_pretrained(model)(text).input_ids[:length]
    assert len(token_ids) == length
    return token_ids


@functools.cache
def scored_text(model, length):
    token_ids = real_text_ids(model, length)
    return token_ids, oracle_scores(model, token_ids)


@pytest.mark.parametrize(
    ("model", "length", "dtype", "limit"),
    [(SMOLLM, 2300, "auto", 0.03), (SMOLLM, 560, "float32", 0.001), (GPT2, 1024, "auto", 0.001)],
)
def test_real_models(model, length, dtype, limit):
    token_ids, expected = scored_text(model, length)
    errors = score_errors(expected, model, token_ids, dtype=dtype)
    assert max(errors.mean(), errors[-290:].mean()) < limit


def round_to_gguf(values, bits):
    """Q8_0 or Q4_0: groups of 32, evenly spaced levels, scaled by the largest value."""
    groups = values.reshape(-1, 32)
    peaks = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    scales = (peaks / (127 if bits == 8 else -8)).half().float()
    codes = (groups / scales).nan_to_num().round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return (codes * scales).reshape(values.shape)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_real_weights_beat_q8_0_and_q4_0(bits):
    def as_llama_cpp(oracle):
        for name, module in oracle.named_modules():
            if name.endswith(("_proj", "lm_head")):
                module.weight.copy_(round_to_gguf(module.weight, 8 if name == "lm_head" else bits))
                module.register_forward_pre_hook(lambda _, inputs: round_to_gguf(inputs[0], 8))

    token_ids, expected = scored_text(SMOLLM, 560)
    theirs = np.abs(oracle_scores(SMOLLM, token_ids, as_llama_cpp) - expected).mean()
    assert (
        score_errors(expected, SMOLLM, token_ids, quantization=f"int{bits}").mean() < 0.9 * theirs
    )


def test_greedy_text_with_a_repetition_penalty():
    prompt = real_text_ids(GPT2, 30)
    oracle = transformers.pipeline("text-generation", GPT2)
    inputs = oracle.tokenizer(oracle.tokenizer.decode(prompt), return_tensors="pt")
    expected = oracle.model.generate(
        **inputs, do_sample=False, max_new_tokens=25, repetition_penalty=1.3
    )
    params = SamplingParams(temperature=0, max_tokens=25, repetition_penalty=1.3)
    (result,) = LLM(GPT2).generate(prompt, params)
    assert prompt + result.outputs[0].token_ids == expected[0].tolist()
