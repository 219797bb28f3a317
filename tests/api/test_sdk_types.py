"""Every field and branch of the SDKs' request types, and vLLM's, at the ends of each range."""

import collections.abc
import re
import sys
import types
from typing import Literal, Union, get_args, get_origin

import httpx2
import pytest
from anthropic.types.beta import message_create_params as anthropic_params
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params as response_params
from typing_extensions import get_type_hints, is_typeddict

from tests.support.checkpoints import save_babbler
from tests.support.servers import serve_in_thread
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
INT64_ENDS = [-(2**63), 2**63 - 1]
SCHEMA = {"type": "object", "properties": {}}
USER, ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}
FUNCTION = {"type": "function", "name": "a"}
SENT_AS_HEADERS = ("betas", "user_profile_id", "workspace_id")

# The types of hosted tools and of their calls. Only the type is read, so one value of each is sent.
LEFT_OUT = re.compile(
    r"_\d{8}|mcp|web_|file_search|computer|code_|image_gen|shell|apply_patch|video|clock|advisor"
)

# By a field's name, where its type says too little. The ranges are from the SDKs' docstrings.
VALUES = {
    "model": ["a"],
    "temperature": [0, 2, 0.5],
    "top_p": [0, 1],
    "frequency_penalty": [-2, 2],
    "presence_penalty": [-2, 2],
    "logit_bias": [{}, {"1": -100, "2": 100}],
    "seed": [*INT64_ENDS, 0, 1.0],
    "n": [1, 128, 1.0],
    "best_of": [1, 20],
    "top_logprobs": [0, 20],
    "max_tokens": [1, 1.0, 2**31],
    "max_completion_tokens": [1, 2**31],
    "max_output_tokens": [16, 2**31],
    "budget_tokens": [1024, 2**20],
    "stop": ["a", [], ["a", "b", "c", "d"]],
    "prompt": ["a", ["a"], [1], [[1]]],
    "parameters": [SCHEMA, {}],
    "schema": [SCHEMA],
    "input_schema": [SCHEMA],
}
VLLM_VALUES = {
    "use_beam_search": [False],
    "top_k": [-1, 0, 2**31],
    "min_p": [0, 1],
    "repetition_penalty": [1e-3, 2],
    "length_penalty": [1, 2],
    "stop_token_ids": [[], [0]],
    "include_stop_str_in_output": [True],
    "ignore_eos": [True],
    "min_tokens": [0, 1],
    "skip_special_tokens": [False],
    "spaces_between_special_tokens": [False],
    "truncate_prompt_tokens": [-1, 1, 2**63 - 1],
    "truncation_side": ["left", "right"],
    "prompt_logprobs": [0, 20],
    "bad_words": [[], ["a"]],
    "add_special_tokens": [False, True],
    "structured_outputs": [{"json": SCHEMA, "disable_any_whitespace": True}],
    "guided_decoding_backend": ["xgrammar"],
    "priority": INT64_ENDS,
    "request_id": ["a"],
    "session_id": ["a"],
    "return_token_ids": [True],
    "return_tokens_as_token_ids": [True],
    "cache_salt": ["a", "a" * 1024],
    "watermarking": [False],
    "kv_transfer_params": [{}],
    "vllm_xargs": [{}],
    "stream_interval": [1, 100],
    "thinking_token_budget": [-1],
}
VLLM_CHAT_VALUES = VLLM_VALUES | {
    "thinking_token_budget": [-1, 0, 2**63 - 1],
    "echo": [True],
    "include_reasoning": [False],
    "add_generation_prompt": [False],
    "documents": [[{"title": "a", "text": "a"}]],
    "chat_template_kwargs": [{"enable_thinking": False}],
    "mm_processor_kwargs": [{}],
    "return_prompt_text": [True],
}

# By route: its type, its least body, and the paths that would change a result that we cannot give.
ROUTES = {
    CHAT: (
        chat_params.CompletionCreateParamsBase,
        {"messages": [USER], "max_tokens": 1},
        ["audio", "moderation", "web_search_options", "modalities=audio"],
    ),
    COMPLETIONS: (
        completion_params.CompletionCreateParamsBase,
        {"prompt": "a", "max_tokens": 1},
        ["suffix"],  # this model has no tokens for infilling
    ),
    RESPONSES: (
        response_params.ResponseCreateParamsBase,
        {"input": "a", "max_output_tokens": 1},
        [
            *("background=True", "conversation", "moderation", "prompt", "previous_response_id"),
            *("input:ItemReference", "input:CompactionTrigger"),
            r"tool_choice:ToolChoice(Types|Mcp|SpecificProgrammaticToolCalling|ApplyPatch|Shell)\w*",
        ],
    ),
    MESSAGES: (
        anthropic_params.MessageCreateParamsBase,
        {"messages": [USER], "max_tokens": 1},
        ["compaction", "thread:BetaThreadContinueParams"],
    ),
}


def variants(kind, name, seen):
    """Pairs of a path and a value. The first is the least value; each other changes one thing."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        yield from object_variants(kind, seen)
    elif name in VALUES and not any(map(is_typeddict, arguments)):
        yield from ((f"={value}", value) for value in VALUES[name])
    elif origin in (Union, types.UnionType):
        for branch in arguments:
            if branch is not type(None):
                yield from variants(branch, name, seen)
    elif origin is Literal or kind is bool:
        yield from ((f"={value}", value) for value in arguments or (False, True))
    elif origin in (dict, collections.abc.Mapping) or kind is object:
        yield "", {}
    elif origin and not origin.__name__.startswith(("IO", "PathLike")):
        yield from ((path, [value]) for path, value in variants(arguments[0], "", seen))
    elif kind in (str, int, float):
        yield "", "a" if kind is str else 1


def object_variants(kind, seen):
    namespace = vars(sys.modules[kind.__module__])
    hints = get_type_hints(kind, namespace)
    marked = get_type_hints(kind, namespace, include_extras=True)
    least = {
        key: next(variants(hint, key, set()))[1]
        for key, hint in hints.items()
        if "Required[" in str(marked[key])[:30] or key in ("type", "schema")
    }
    yield f":{kind.__name__}", least
    if kind.__name__ not in seen and not LEFT_OUT.search(str(least.get("type"))):
        seen.add(kind.__name__)
        for key, hint in hints.items():
            for path, value in [*variants(hint, key, seen), *nulls(hint)]:
                if least | {key: value} != least:
                    yield f":{kind.__name__}.{key}{path}", least | {key: value}


def nulls(hint):
    return [("=None", None)] if type(None) in get_args(hint) else []


def in_context(route, field, value):
    """The fields that a value needs beside it."""
    if field in ("messages", "input") and isinstance(value, list):
        (item,) = value
        if route == MESSAGES and isinstance(blocks := item.get("content"), list):
            kind = blocks[0]["type"]
            if kind in ("tool_use", "thinking", "redacted_thinking", "tool_result"):
                item = item | {"role": "user" if kind == "tool_result" else "assistant"}
        return {field: [USER, ASSISTANT, item, USER]}
    if field == "tool_choice":
        tool = {"name": "a", "input_schema": SCHEMA} if route == MESSAGES else FUNCTION
        if isinstance(value, dict) and value["type"] == "allowed_tools":
            limit = value.get("allowed_tools", value) | {"tools": [FUNCTION]}
            value = value | ({"allowed_tools": limit} if route == CHAT else limit)
        return {field: value, "tools": [tool]}
    companions = {"function_call": {"functions": [{"name": "a"}]}}
    companions["top_logprobs"] = {"logprobs": True} if route == CHAT else {}
    return {field: value} | companions.get(field, {})


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    folder = save_babbler(tmp_path_factory.mktemp("babbler"))
    config = ModelConfig(
        model=str(folder), served_model_name="a", load_format="dummy", threads=1, max_model_len=400
    )
    with serve_in_thread(load(config).model) as server, httpx2.Client(timeout=120) as client:
        yield lambda route, body: client.post(server.url + route, json=ROUTES[route][1] | body)


@pytest.mark.parametrize("route", ROUTES)
def test_what_the_sdk_can_send_is_accepted_or_refused_by_name(post, route, caplog):
    kind, least, refused_paths = ROUTES[route]
    seen, faults, matched = set(), [], set()
    for field, hint in get_type_hints(kind).items():
        if field in SENT_AS_HEADERS:
            continue
        for path, value in [*variants(hint, field, seen), *([] if field in least else nulls(hint))]:
            response = post(route, in_context(route, field, value))
            refusals = [p for p in refused_paths if re.match(rf"{p}\b", field + path)]
            if refusals and value is not None:
                matched.update(refusals)
                is_right = response.status_code in (400, 404)
            else:
                is_right = response.status_code == 200
            if not is_right:
                faults.append(f"{field}{path}: {response.status_code} {response.text:.200}")
    assert faults == []
    assert matched == set(refused_paths)
    assert [message for message in caplog.messages if "unknown field" in message] == []


@pytest.mark.parametrize(
    ("route", "fields"), [(CHAT, VLLM_CHAT_VALUES), (COMPLETIONS, VLLM_VALUES)]
)
def test_vllms_fields_are_accepted(post, route, fields):
    for field, values in fields.items():
        for value in [*values, None]:
            response = post(route, {field: value})
            assert response.status_code == 200, (field, value, response.text)
