"""Tool calls and thinking on a model that was trained for both."""

import contextlib
import json
import os
from dataclasses import replace

import pytest

from tests.support.checkpoints import real_folder
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.config import ModelConfig
from tokenmill.core.events import fold
from tokenmill.core.request import Chat, Message, Request, Tool, ToolGrammar
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.loader.load import load
from tokenmill.pipeline.builder import PipelineBuilder

pytestmark = pytest.mark.skipif(os.environ.get("LARGE_MODELS") != "1", reason="set LARGE_MODELS=1")

MODEL = "HuggingFaceTB/SmolLM3-3B"
SEND_MAIL = Tool(
    "send_mail",
    "Sends an email.",
    {
        "type": "object",
        "properties": {key: {"type": "string"} for key in ("body", "cc", "subject", "to")},
        "required": ["to"],
    },
)
MAIL = Chat(
    [Message("user", "Email to: ana@example.org, subject: Lunch, body: Noon?")],
    tools=[SEND_MAIL],
    thinking=False,
)
ARGUMENTS = {"to": "ana@example.org", "subject": "Lunch", "body": "Noon?"}


@pytest.fixture(scope="module")
def model():
    settings = {"quantization": "int8", "max_model_len": 1024, "speculation": "lookup"}
    with contextlib.closing(load(ModelConfig.from_keywords(MODEL, settings)).model) as model:
        yield model


def prepare(model, chat, max_tokens=80):
    return model.prepare(Request(chat, SamplingParams(temperature=0, max_tokens=max_tokens)))


def replies(model, *prepared):
    return [reply.choices[0] for reply in fold(model.generate(prepared).events())]


def test_a_call_is_token_for_token_what_the_model_writes_without_a_grammar(model):
    constrained = prepare(model, MAIL)
    free = replace(constrained, job=replace(constrained.job, constraint=None))
    with_grammar, without = replies(model, constrained, free)
    assert [token.id for token in with_grammar.tokens] == [token.id for token in without.tokens]
    assert [json.loads(call.arguments) for call in with_grammar.calls] == [ARGUMENTS]
    assert with_grammar.finished.reason == "tool_calls"


@pytest.mark.parametrize("parser", ["pythonic", "qwen3_coder", "granite", "gemma4"])
def test_a_forced_call_in_a_format_that_the_model_was_not_trained_on(model, parser):
    config = ModelConfig(model=MODEL, tool_call_parser=parser)
    builder = PipelineBuilder.load(config, Checkpoint(real_folder(MODEL)), model.source.vocab_size)
    other = builder.join(model.source)
    chat = replace(MAIL, tool_choice="required", parallel_tool_calls=False)
    (reply,) = replies(other, prepare(other, chat))
    assert [json.loads(call.arguments) for call in reply.calls] == [ARGUMENTS]


def test_thinking_ends_at_its_budget_and_a_custom_tools_grammar_holds(model):
    grammar = ToolGrammar("lark", 'start: "SET " /[a-z]+/ "=" /[0-9]+/')
    chat = Chat(
        [Message("system", "Be brief."), Message("user", "Set the volume to 7.")],
        tools=[Tool.custom("command", "Changes a setting.", grammar)],
        tool_choice="required",
        parallel_tool_calls=False,
        thinking=True,
        thinking_budget_tokens=6,
    )
    (reply,) = replies(model, prepare(model, chat))
    opening, *thoughts, closing = (token.utf8 for token in reply.tokens[:8])
    assert (opening, closing) == (b"<think>", b"</think>")
    assert b"".join(thoughts).decode().strip() == reply.reasoning
    assert [json.loads(call.arguments) for call in reply.calls] == [{"input": "SET volume=7"}]
