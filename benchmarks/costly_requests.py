"""Costly requests: a kind for each field that multiplies another."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_numbers = itertools.count(1)  # so that no request finds another's prompt or grammar in a cache
_CUT = {"truncate_prompt_tokens": 16, "max_tokens": 1}  # spares the model, but not the server
_ENDLESS = {"prompt": "Once", "max_tokens": 16, "ignore_eos": True}


@dataclass(frozen=True)
class Kind:
    description: str  # with a place for the size
    path: str
    make_bodies: Callable[[int], list[Json]]  # from a size
    usual_size: int  # 0 for a kind that is there to be refused
    costly_size: int
    in_turn: bool = False  # else all at once


def _ids(count: int) -> list[int]:
    return [1000 + next(_numbers) % 9000 for _ in range(count)]


def _regex(n: int) -> Json:
    pattern = f"(lorem ipsum dolor {next(_numbers)} ){{10000}}"
    return {"prompt": "Say:", "guided_regex": pattern, "n": n, "max_tokens": 4}


def _schema(num_properties: int) -> Json:
    properties = {f"key_{next(_numbers)}": {"type": "string"} for _ in range(num_properties)}
    return {"type": "object", "properties": properties}


def _tools(count: int) -> list[Json]:
    functions = [{"name": f"f{i}", "parameters": _schema(5)} for i in range(count)]
    return [{"type": "function", "function": function} for function in functions]


def _turns(count: int, text: str = "Hi") -> list[Json]:
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i in range(count)]


def _phrases(count: int) -> list[str]:
    return [f"{next(_numbers)} {'ab ' * 330}" for _ in range(count)]


def _tokenize(size: int) -> list[Json]:
    return [{"prompt": "1 " * size}] * 32


def _echo(size: int) -> list[Json]:
    return [{"messages": _turns(2, "word " * (size // 5)), "echo": True, "n": 128} | _CUT]


def _prompt_logprobs(size: int) -> list[Json]:
    return [{"prompt": _ids(size), "prompt_logprobs": 20, "n": 128, "max_tokens": 1}]


KINDS = {
    "regexes": Kind(
        "{} regexes of 10,000 repeats, in turn",
        COMPLETIONS,
        lambda size: [_regex(1) for _ in range(size)],
        3,
        31,
        in_turn=True,
    ),
    "regex-choices": Kind("Such a regex, `n` {}", COMPLETIONS, lambda n: [_regex(n)], 12, 128),
    "tokenize-over": Kind("32 x `/tokenize` of {} digits", "/tokenize", _tokenize, 0, 500_000),
    "tokenize": Kind("32 x `/tokenize` of {} digits", "/tokenize", _tokenize, 1500, 300_000),
    "echo-over": Kind("Chat `echo` of {} characters, `n` 128", CHAT, _echo, 0, 10**6),
    "echo": Kind("Chat `echo` of {} characters, `n` 128", CHAT, _echo, 20_000, 200_000),
    "prompt-logprobs-over": Kind(
        "`prompt_logprobs` of {} tokens, `n` 128", COMPLETIONS, _prompt_logprobs, 0, 1000
    ),
    "prompt-logprobs": Kind(
        "`prompt_logprobs` of {} tokens, `n` 128", COMPLETIONS, _prompt_logprobs, 20, 200
    ),
    "prompts-schema": Kind(
        "{} prompts with one schema",
        COMPLETIONS,
        lambda size: [{"prompt": ["Say"] * size, "guided_json": _schema(200), "max_tokens": 1}],
        20,
        4096,
    ),
    "long-prompt": Kind(
        "A prompt of {} tokens",
        COMPLETIONS,
        lambda size: [{"prompt": _ids(size), "max_tokens": 1}],
        60,
        4000,
    ),
    "choices": Kind("2 x `n` {}", COMPLETIONS, lambda n: [_ENDLESS | {"n": n}] * 2, 2, 128),
    "beams": Kind(
        "{} beams", COMPLETIONS, lambda n: [_ENDLESS | {"n": n, "use_beam_search": True}], 3, 128
    ),
    "penalized-beams": Kind(
        "32 beams with `repetition_penalty`, after {} tokens",
        COMPLETIONS,
        lambda size: [
            _ENDLESS
            | {"prompt": _ids(size), "n": 32, "use_beam_search": True}
            | {"repetition_penalty": 1.2, "max_tokens": 2}
        ],
        40,
        4000,
    ),
    "logprobs": Kind(
        "20 `logprobs`, `n` {}",
        COMPLETIONS,
        lambda n: [_ENDLESS | {"n": n, "logprobs": 20}],
        3,
        128,
    ),
    "scoring": Kind(
        "64 prompts of {} tokens, `echo` and `logprobs`",
        COMPLETIONS,
        lambda size: [
            {
                "prompt": [_ids(size) for _ in range(64)],
                "echo": True,
                "logprobs": 1,
                "max_tokens": 0,
            }
        ],
        1,
        2000,
    ),
    "logit-bias": Kind(
        "20 prompts, `logit_bias` of {} ids",
        COMPLETIONS,
        lambda size: [
            {"prompt": ["Say"] * 20, "logit_bias": {str(i): 1 for i in range(size)}} | _CUT
        ],
        4900,
        49_000,
    ),
    "bad-words": Kind(
        "{} long `bad_words`, `n` 32",
        COMPLETIONS,
        lambda size: [_ENDLESS | {"bad_words": _phrases(size), "n": 32, "max_tokens": 4}],
        25,
        256,
    ),
    "stop": Kind(
        "{} long `stop` strings, `n` 128",
        COMPLETIONS,
        lambda size: [_ENDLESS | {"stop": _phrases(size), "n": 128, "max_tokens": 2}],
        25,
        256,
    ),
    "messages": Kind(
        "4 x {} messages", CHAT, lambda size: [{"messages": _turns(size)} | _CUT] * 4, 400, 30_000
    ),
    "tools": Kind(
        "4 x {} tools",
        CHAT,
        lambda size: [{"messages": _turns(1), "tools": _tools(size)} | _CUT for _ in range(4)],
        20,
        1000,
    ),
    "bodies": Kind(
        "16 bodies of {} bytes",
        COMPLETIONS,
        lambda size: [{"prompt": "Say", "user": "a" * size} | _CUT] * 16,
        10**6,
        30 * 10**6,
    ),
    "detokenize": Kind(
        "8 x `/detokenize` of {} ids",
        "/detokenize",
        lambda size: [{"tokens": [5000] * size}] * 8,
        10_000,
        600_000,
    ),
    "token-offsets": Kind(
        "8 x TGI's `/tokenize` of {} digits",
        "/tokenize",
        lambda size: [{"inputs": "1 " * size}] * 8,
        1000,
        120_000,
    ),
    "repeating-stream": Kind(
        "vLLM's old stream, repeating {} characters, `n` 128",
        "/generate",
        lambda size: [
            _CUT | {"prompt": "word " * (size // 5), "n": 128, "stream": True, "max_tokens": 3}
        ],
        20_000,
        200_000,
    ),
    "stored-responses": Kind(
        "{} stored responses of 2 MB, in turn",
        "/v1/responses",
        lambda size: [{"input": "a" * 2 * 10**6, "max_output_tokens": 1} | _CUT] * size,
        1,
        64,
        in_turn=True,
    ),
}
