"""Recurrent layers on the CPU: every kernel set, the step's states, and whole requests."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest

from tests.support.checkpoints import copy_with, save_babbler
from tests.support.kernel_sets import KERNEL_SETS
from tests.support.recurrent_steps import check_states, open_config
from tests.support.scoring import TOKEN_IDS, random_ids, reference_scores, score_errors
from tests.support.templates import source_of
from tokenmill import LLM, LoadError, SamplingParams
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.reference.backend import ReferenceBackend
from tokenmill.core.errors import UnsupportedModelError
from tokenmill.models.families import describe

each_kind = pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", "lfm2"])


@each_kind
def test_every_kernel_set_scores_as_the_reference(tiny, name):
    text = TOKEN_IDS[:40]
    expected = reference_scores(tiny(name), text)
    for kernels in KERNEL_SETS:
        errors = score_errors(expected, tiny(name), text, dtype="float32", kernels=kernels)
        assert errors.max() < 0.0005, kernels


@each_kind
def test_a_state_is_the_same_however_it_was_reached(tiny, name):
    for kernels in KERNEL_SETS:
        backend = CpuBackend(open_config(tiny(name), kernels=kernels))
        check_states(backend, np.testing.assert_array_equal)
    assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4)
    check_states(ReferenceBackend(open_config(tiny(name))), assert_close)


def test_tiles_that_are_updated_in_place(tiny, tmp_path):
    """With dummy weights, and pages that hold whole tiles, as a real model's do."""
    copy_with(tiny("qwen3_5_text"), tmp_path, head_dim=256, linear_key_head_dim=128)
    prompts, params = [random_ids(90)], SamplingParams(seed=1, max_tokens=9, logprobs=0)
    with LLM(tmp_path, load_format="dummy", threads=1) as llm:
        cold, warm = (llm.generate(prompts, params)[0] for _ in range(2))
    assert warm.num_cached_tokens == 80 and warm.outputs == cold.outputs


def test_beams_are_scored_as_their_texts_are(tiny):
    prompt = random_ids(30)
    params = SamplingParams(use_beam_search=True, n=4, max_tokens=12, logprobs=0, ignore_eos=True)
    with LLM(tiny("qwen3_5_text"), threads=1) as llm:
        for beam in llm.generate([prompt], params)[0].outputs:
            scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
            (scored,) = llm.generate([prompt + beam.token_ids], scoring)
            pairs = zip(beam.token_ids, beam.logprobs, scored.prompt_logprobs[30:], strict=True)
            assert all(ours[id].logprob == again[id].logprob for id, ours, again in pairs)


def test_chats_under_a_template_that_drops_the_thinking(tmp_path):
    folder = save_babbler(tmp_path)
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "qwen3_5_text"}
    (folder / "config.json").write_text(json.dumps(config | {"full_attention_interval": 2}))
    system = {"role": "system", "content": "Be brief and kind. " * 60}
    first = [system, {"role": "user", "content": "Why is the sky blue? " * 60}]
    reply = {"role": "assistant", "content": "Air.", "reasoning_content": "Hm."}
    chats = [
        first,
        [*first, reply, {"role": "user", "content": "Ta"}],
        [system, {"role": "user", "content": "Hi"}],
    ]
    with LLM(folder, load_format="dummy", chat_template=source_of("Qwen3.5-4B"), threads=1) as llm:
        cold, *others = (llm.chat(chat, SamplingParams(max_tokens=20))[0] for chat in chats)
    for later in others:
        pairs = zip(cold.prompt_token_ids, later.prompt_token_ids, strict=False)
        num_shared = next(index for index, (a, b) in enumerate(pairs) if a != b)
        assert 256 < num_shared - 24 < later.num_cached_tokens <= num_shared


def test_states_are_charged_to_the_cache(tiny):
    with pytest.raises(LoadError, match="Raise --kv-cache-memory"):
        LLM(tiny("qwen3_5_text"), kv_cache_memory="64KiB", max_model_len=16)
    params = SamplingParams(seed=1, max_tokens=4)
    with LLM(tiny("qwen3_5_text"), kv_cache_memory="200KiB", max_model_len=16) as llm:
        crowd = llm.generate([[5, 6]], replace(params, n=8))[0].outputs
        assert crowd[0] == llm.generate([[5, 6]], params)[0].outputs[0]
        assert max(llm._executor.model.source.stats.num_steps_by_tokens) < 8


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"model_type": "granitemoehybrid"}, UnsupportedModelError, "no attention layer"),
        ({"model_type": "qwen3_next", "attn_output_gate": False}, UnsupportedModelError, "gate"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 5}, LoadError, "must divide"),
        ({"model_type": "lfm2", "conv_L_cache": 99}, LoadError, "conv_L_cache is 99"),
        ({"model_type": "nemotron_h", "time_step_limit": [2, 1]}, LoadError, "two rising"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M?"}, LoadError, "made of M"),
    ],
)
def test_a_config_that_cannot_run(config, error, message):
    with pytest.raises(error, match=message):
        describe(config)
