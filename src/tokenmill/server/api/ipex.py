"""IPEX-LLM's FastAPI server, which takes bodies like TGI's and answers in its own way."""

import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Literal

from pydantic import ConfigDict, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.events import Delta, Event, Finished, FinishReason, fold
from tokenmill.core.request import Request, Text
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.failures import Failure, renaming
from tokenmill.server.api.http import (
    EventStream,
    WholeResponse,
    find_model,
    json_response,
    prepare,
    server_config,
    sse_frame,
)
from tokenmill.server.api.tgi.bodies import TgiParameters
from tokenmill.server.api.wire import Json, WireModel

_SENT_AS = {
    "prompt": "inputs",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "truncate_prompt_tokens": "the server's --truncate",
}


class _LaxModel(WireModel):
    model_config = ConfigDict(strict=False)  # as under FastAPI, "8" is a number too


class IpexParameters(_LaxModel):
    """They go to transformers unchecked, where 0 turns `top_k` off and 1 turns the others off."""

    max_new_tokens: int = Field(default=32, gt=0)
    min_new_tokens: int = 0
    do_sample: bool | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float = 1.0
    repetition_penalty: float | None = None
    cache_salt: str | None = None  # ours

    ignored_fields = frozenset(TgiParameters.model_fields)  # or refused

    @property
    def samples(self) -> bool:
        if self.do_sample is not None:
            return self.do_sample
        is_narrowed = self.top_k or self.top_p not in (None, 1) or self.typical_p != 1
        return bool(self.temperature or is_narrowed)


_ONLY_TGIS = TgiParameters.model_fields.keys() - IpexParameters.model_fields.keys()


class IpexBody(_LaxModel):
    inputs: str
    parameters: IpexParameters = Field(default_factory=IpexParameters)
    stream: bool = False
    req_type: Literal["completion", "chat"] = "completion"  # it only shapes a stream's chunks

    def to_requests(self) -> list[Request]:
        given = self.parameters
        for name in sorted(filter((given.model_extra or {}).get, _ONLY_TGIS)):
            raise InvalidRequestError(
                f"{name} is TGI's, while req_type and min_new_tokens are IPEX-LLM's. Send the "
                "parameters of only one.",
                name,
            )
        temperature = 1.0 if given.temperature is None else given.temperature
        params = SamplingParams(
            max_tokens=given.max_new_tokens,
            min_tokens=min(given.min_new_tokens, given.max_new_tokens),
            temperature=temperature if given.samples else 0.0,
            top_k=given.top_k,
            top_p=given.top_p,
            typical_p=given.typical_p,
            repetition_penalty=given.repetition_penalty,
            cache_salt=given.cache_salt,
        )
        return [Request(Text(self.inputs), params)]


async def generate(body: IpexBody, http: HttpRequest) -> Response:
    model, request_id = await find_model(http, None), str(uuid.uuid4())
    with renaming(_SENT_AS):
        generation = await prepare(model, body.to_requests)
    if not body.stream:
        return WholeResponse(generation, lambda e: [request_id, fold(e)[0].choices[0].text])

    def frame(text: str, finish_reason: FinishReason | None) -> bytes:
        delta = {"role": "assistant", "content": text or None}
        piece: Json = {"delta": delta} if body.req_type == "chat" else {"text": text}
        choice = {"index": 0, **piece, "logprobs": None, "finish_reason": finish_reason}
        return sse_frame({"id": request_id, "model": model.name, "choices": [choice]})

    async def frames(events: AsyncIterator[Event]) -> AsyncGenerator[bytes, None]:
        async for event in events:
            if isinstance(event, Delta) and event.text:
                yield frame(event.text, None)
            elif isinstance(event, Finished):
                yield frame("", event.reason)

    return EventStream(generation, frames, lambda failure: sse_frame({"detail": failure.message}))


async def generate_stream(body: IpexBody, http: HttpRequest) -> Response:
    body.stream = True
    return await generate(body, http)


def _is_ipex(http: HttpRequest, fields: Json) -> bool:
    if "inputs" not in fields:
        return False
    parameters = fields.get("parameters")
    given = parameters if isinstance(parameters, dict) else {}
    if "req_type" in fields or given.get("min_new_tokens") is not None:
        return True
    could_be_either = all(given.get(name) is None for name in _ONLY_TGIS)
    return could_be_either and server_config(http).generate_dialect == "ipex"


def _error_response(failure: Failure) -> Response:
    """As FastAPI answers."""
    status = 422 if failure.status == 400 else failure.status
    return json_response({"detail": failure.message}, status)


DIALECT = Dialect(
    name="IPEX-LLM",
    endpoints=[
        Endpoint("POST", "/generate", generate, IpexBody, when=_is_ipex),
        Endpoint("POST", "/generate_stream", generate_stream, IpexBody, when=_is_ipex),
    ],
    error_response=_error_response,
)
