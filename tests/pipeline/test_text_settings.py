"""The settings, named as vLLM's, that change how a checkpoint's files are read."""

import json
import random

import pytest

from tests.support.checkpoints import SMOLLM, real_folder
from tests.support.vocabularies import write_files
from tokenmill import LoadError, SamplingParams
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate
from tokenmill.checkpoints.overrides import override_config
from tokenmill.core.config import ModelConfig
from tokenmill.core.request import Chat, Message
from tokenmill.pipeline.builder import PipelineBuilder
from tokenmill.pipeline.input.defaults import GenerationDefaults

CHAT = Chat([Message("user", ["a", "b"])])
OWN = {"temperature": 0.5, "max_new_tokens": 3, "eos_token_id": [7]}


def defaults_of(folder, **settings):
    checkpoint = Checkpoint(write_files(folder, {"generation_config.json": OWN}))
    return GenerationDefaults.load(ModelConfig(model="m", **settings), checkpoint, None, 100)


def template_of(source, **settings):
    config = ModelConfig(model=SMOLLM, chat_template=source, **settings)
    return PipelineBuilder.load(config, Checkpoint(real_folder(SMOLLM)), 50_000).template


def test_sampling_defaults_can_come_from_elsewhere_and_the_end_tokens_stay(tmp_path):
    other = write_files(tmp_path / "other", {"generation_config.json": {"temperature": 0.25}})
    for origin, expected in [("auto", (0.5, 3)), ("vllm", (1.0, None)), (str(other), (0.25, None))]:
        defaults = defaults_of(tmp_path, generation_config=origin)
        assert (defaults.values["temperature"], defaults.max_tokens) == expected
        assert defaults.end_ids == {7}
    with pytest.raises(LoadError, match="auto, vllm, or a folder"):
        defaults_of(tmp_path, generation_config="absent")


def test_the_servers_seed_seeds_the_requests_that_bring_none(tmp_path):
    defaults, expected = defaults_of(tmp_path, seed=5), random.Random(5)
    drawn = [defaults.resolve(SamplingParams(seed=seed), 100) for seed in (None, 9, None)]
    assert [one.seed for one in drawn] == [expected.getrandbits(63), 9, expected.getrandbits(63)]
    assert all("seed" in one.given for one in drawn)


def test_a_top_p_of_zero_is_greedy(tmp_path):
    sampling = defaults_of(tmp_path).resolve(SamplingParams(top_p=0), 100)
    assert (sampling.temperature, sampling.top_p) == (0.0, 1.0)


def test_default_template_variables_lie_under_the_requests():
    defaults = {"enable_thinking": False, "tone": "dry"}
    template = template_of(
        "{{ enable_thinking }} {{ tone }}", default_chat_template_kwargs=defaults
    )
    assert template.render(CHAT) == "False dry"
    own = Chat(CHAT.messages, thinking=True, template_kwargs={"tone": "warm"})
    assert template.render(own) == "True warm"
    with pytest.raises(LoadError, match="cannot set messages"):
        template_of("{{ 1 }}", default_chat_template_kwargs={"messages": []})


@pytest.mark.parametrize(("format", "kind"), [("string", str), ("openai", list)])
def test_the_content_format_can_be_forced(format, kind):
    template = template_of(
        "{{ messages[0].content | tojson }}", chat_template_content_format=format
    )
    assert isinstance(json.loads(template.render(CHAT)), kind)


def test_overrides_reach_the_config_before_it_is_vetted(tmp_path):
    config = {"max_position_embeddings": 9, "text_config": {"a": 1, "b": 2}}
    folder = write_files(tmp_path, {"config.json": config, "model.safetensors": b""})
    overrides = {"max_position_embeddings": 50, "text_config": {"b": 3}}
    seen = []
    checkpoint = locate(
        ModelConfig(model=str(folder), hf_overrides=overrides),
        vet=lambda found: seen.append(found.read_config()),
    )
    assert seen == [checkpoint.read_config()]
    assert (seen[0]["max_position_embeddings"], seen[0]["text_config"]) == (50, {"a": 1, "b": 3})


def test_a_ropes_base_and_its_scaling_are_overridden_apart():
    linear, yarn = {"rope_type": "linear", "factor": 2}, {"rope_type": "yarn", "factor": 4}
    config = {"rope_parameters": linear | {"rope_theta": 5}}
    for overrides, expected in [
        ({"rope_scaling": yarn}, {"rope_theta": 5, "rope_scaling": yarn}),
        ({"rope_theta": 9}, {"rope_theta": 9, "rope_scaling": linear}),
        ({"rope_parameters": yarn}, {"rope_theta": 5, "rope_parameters": yarn}),
    ]:
        assert override_config(config, overrides) == expected
