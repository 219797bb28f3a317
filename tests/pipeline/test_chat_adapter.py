"""Whatever the order of its messages, all of a chat's text reaches the prompt."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.support.checkpoints import SMOLLM, real_folder
from tests.support.conversations import TOOL, random_chat
from tests.support.scripted_text import CHATML, ScriptedModel
from tests.support.templates import TEMPLATES, source_of
from tokenmill.core.request import Chat, Message, ToolCall
from tokenmill.pipeline.input import chat_template
from tokenmill.pipeline.input.chat_formats import CHAT_FORMATS
from tokenmill.pipeline.input.chat_shapes import probe_chat
from tokenmill.pipeline.input.chat_template import ChatTemplate
from tokenmill.pipeline.tool_calls.registry import FORMATS

NEMO, SMALL = "mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"
R1, SMOLLM3 = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "HuggingFaceTB-SmolLM3-3B"
# These move a late system message to the top by themselves, and lose none of it.
HOISTING = ("deepseekv3", "deepseek-ai-DeepSeek-V3.1")
NO_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")
NAMES = [*TEMPLATES, "published SmolLM2", "published SmolLM3", "no system", "llama2", "chatglm3"]


@functools.cache
def template_of(name):
    if name == "published SmolLM2":
        settings = json.loads((real_folder(SMOLLM) / "tokenizer_config.json").read_bytes())
        source = settings["chat_template"]
    elif name == "published SmolLM3":
        path = hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")
        source = Path(path).read_bytes().decode()
    elif name in CHAT_FORMATS:
        source = CHAT_FORMATS[name].source
    else:
        source = NO_SYSTEM if name == "no system" else source_of(name)
    return ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})


@pytest.mark.parametrize("name", [*NAMES, "qwen"])
def test_no_text_is_lost_and_a_chat_that_loses_none_is_left_alone(name, monkeypatch):
    template = template_of(name)
    for seed in range(60):
        chat, words = random_chat(seed)
        prompt = template.render(chat)
        assert [word for word in words if word not in prompt] == [], seed
        with monkeypatch.context() as patch:
            patch.setattr(chat_template, "adapt", lambda messages, keeps: messages)
            try:
                unadapted = template.render(chat)
            except ValueError:
                continue
        assert prompt == unadapted or not all(word in unadapted for word in words), seed


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_chat_loses_nothing_either(name):
    chat, words = random_chat(5, max_turns=100)
    prompt = template_of(name).render(chat)
    assert len(chat.messages) > 64 and all(word in prompt for word in words)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in (*HOISTING, "llama2")])
@pytest.mark.parametrize("shape", ["ssusctsCtsct", "dduuctdCtd"], ids=["system", "developer"])
def test_each_request_of_an_agent_starts_with_the_text_of_the_one_before(name, shape):
    messages, _ = probe_chat(shape)
    messages = [replace(m, reasoning="Hm." if m.tool_calls else "") for m in messages]
    ends = [end for end in range(4, len(shape) + 1) if shape[end - 1] not in "cC"]
    prompts = [template_of(name).render(Chat(messages[:end], tools=[TOOL])) for end in ends]
    for end, earlier, later in zip(ends, prompts, prompts[1:], strict=False):
        before, text, _ = earlier.partition(messages[end - 1].content)
        assert text and later.startswith(before + text), end


def render(name, *messages):
    return template_of(name).render(Chat([Message(*message) for message in messages]))


def test_a_late_instruction_stays_where_it_stands():
    turns = [("system", "S1"), ("user", "Q"), ("assistant", "A"), ("developer", "S2")]
    assert render(SMOLLM3, *turns).endswith(
        "A<|im_end|>\n<|im_start|>user\nS2<|im_end|>\n<|im_start|>assistant\n"
    )
    assert render(R1, *turns) == render(R1, *turns[:3], ("user", "S2"))
    assert render("gemma3", *turns, ("user", "R")) == render(
        "gemma3", *turns[:3], ("user", "S2\n\nR")
    )


@pytest.mark.parametrize("name", [NEMO, SMALL])
def test_mistral_gets_the_text_beside_calls_as_the_model_wrote_it(name):
    call = ToolCall("abcDEF123", "look", "{}")
    turn, result = Message("assistant", "Wait.", tool_calls=[call]), Message("tool", "R")
    messages = [Message("system", "Be brief."), Message("user", "Q"), turn, result]
    prompt = template_of(name).render(Chat(messages))
    assert "Be brief." in prompt and "Q[/INST]Wait.[TOOL_CALLS]" in prompt


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_a_call_that_was_cut_off_keeps_its_text_in_every_format(format):
    turn = Message("assistant", "", tool_calls=[ToolCall("a", "look", '{"q": "half a wo')])
    messages = [Message("user", "Q"), turn, Message("tool", "Bad JSON.", tool_call_id="a")]
    prompt = ScriptedModel(parser=format.name).render(Chat(messages, tools=[TOOL]))
    assert prompt.index("raw_arguments") < prompt.index("half a wo") < prompt.index("Bad JSON.")
