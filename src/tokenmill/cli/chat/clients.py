"""What answers: a model in this process, or any OpenAI-compatible server."""

import contextlib
import json
import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import httpx2

from tokenmill.core.errors import GenerationError, LoadError
from tokenmill.core.sampling_params import SamplingParams, StructuredOutputsParams
from tokenmill.llm.classes import LLM

logger = logging.getLogger(__name__)

_TIMEOUT = httpx2.Timeout(900, connect=10)


class Piece(NamedTuple):
    reasoning: str = ""
    text: str = ""
    num_tokens: int = 0  # since the last piece that had any
    is_cut_off: bool = False


Content = str | list[dict[str, Any]]  # of a message, in OpenAI's form
Messages = Sequence[Mapping[str, Any]]
Options = Mapping[str, Any]  # sampling parameters, `think` and `format`
ChatClient = Callable[[Messages, Options], Generator[Piece, None, None]]


@contextlib.contextmanager
def local_client(model: str, settings: Mapping[str, Any]) -> Iterator[ChatClient]:
    def stream_reply(messages: Messages, options: Options) -> Generator[Piece, None, None]:
        sampling, thinking = _split(options)
        if "format" in options:
            sampling["structured_outputs"] = StructuredOutputsParams(json_object=True)
        params = replace(SamplingParams(max_tokens=None), **sampling)
        with contextlib.closing(llm.stream_chat(messages, params, **thinking)) as outputs:
            for output in outputs:
                is_cut_off = output.finish_reason == "length"
                yield Piece(output.reasoning or "", output.text, len(output.token_ids), is_cut_off)

    with LLM(model, **settings) as llm:
        yield stream_reply


@contextlib.contextmanager
def remote_client(url: str, api_key: str | None, model: str | None) -> Iterator[ChatClient]:
    """Without a model's name, the first that the server lists and that can chat."""
    base_url = url.rstrip("/").removesuffix("/v1") + "/v1"
    headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}

    def stream_reply(messages: Messages, options: Options) -> Generator[Piece, None, None]:
        sampling, thinking = _split(options)
        if "format" in options:
            sampling["response_format"] = {"type": "json_object"}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body = {"model": model, "messages": messages, **sampling, **thinking, **streaming}
        try:
            with http.stream("POST", f"{base_url}/chat/completions", json=body) as response:
                yield from _read_stream(response)
        except (httpx2.HTTPError, ValueError) as error:
            raise GenerationError(f"The request to {base_url} failed: {error}.") from error

    with httpx2.Client(headers=headers, timeout=_TIMEOUT) as http:
        try:
            listed = http.get(f"{base_url}/models").raise_for_status().json()["data"]
            names = [str(m["id"]) for m in listed if "chat" in (dict(m).get("tasks") or ["chat"])]
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise LoadError(
                f"Cannot list the models at {base_url}: {cause}. Check the URL and --api-key."
            ) from error
        if not (model or names):
            raise LoadError(f"{url} offers no chat model. Run `tokenmill pull` on its machine.")
        if not model and len(names) > 1:
            logger.info("Talking to %s. --served-model-name chooses another.", names[0])
        model = model or names[0]
        yield stream_reply


def _split(options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sampling parameters, and the chat's keywords for thinking."""
    sampling = {name: value for name, value in options.items() if name not in ("think", "format")}
    if "think" not in options:
        return sampling, {}
    return sampling, {"chat_template_kwargs": {"enable_thinking": options["think"]}}


def _read_stream(response: httpx2.Response) -> Iterator[Piece]:
    if response.is_error:
        response.read()
        cause = response.text
        with contextlib.suppress(ValueError, LookupError, TypeError):
            cause = str(response.json()["error"]["message"])
        raise GenerationError(f"The server answered {response.status_code}: {cause:.500}")
    for event in httpx2.EventSource(response):
        if event.data == "[DONE]":
            return
        chunk = json.loads(event.data or "{}")
        if "error" in chunk:
            raise GenerationError(f"The server failed in mid-reply: {chunk['error']}")
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
            is_cut_off = choice.get("finish_reason") == "length"
            yield Piece(reasoning, delta.get("content") or "", is_cut_off=is_cut_off)
        if usage := chunk.get("usage"):
            yield Piece(num_tokens=usage["completion_tokens"])
    raise GenerationError("The server broke off the reply.")
