"""The routes, and the shape of their errors."""

from importlib.metadata import version

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.budget import scratch
from tokenmill.core.errors import InvalidRequestError, UnknownModelError
from tokenmill.core.request import Text
from tokenmill.core.sampling_params import MAX_CHOICES, MAX_STOP_STRINGS
from tokenmill.core.workers import NUM_THREADS
from tokenmill.pipeline.input.prompts import PromptEncoder, tokenizing_bytes
from tokenmill.pipeline.output.generation import Generation
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.failures import Failure, renaming
from tokenmill.server.api.http import (
    EventStream,
    WholeResponse,
    find_model,
    health,
    json_response,
    off_loop,
    prepare,
    server_config,
    sse_frame,
)
from tokenmill.server.api.openai.completions import MAX_CHOICES_IN_ALL
from tokenmill.server.api.pooling.tei import describe_model
from tokenmill.server.api.tgi.bodies import SENT_AS, TgiBody
from tokenmill.server.api.tgi.rendering import TgiRenderer
from tokenmill.server.api.wire import Json

_LISTED_TOKEN_BYTES = 500
_STATUSES = {400: 422, 500: 424}
_ERROR_TYPES = {
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    429: "overloaded",
    502: "incomplete_generation",
    504: "incomplete_generation",
}


async def generate(body: TgiBody, http: HttpRequest) -> Response:
    generation, renderer = await _start(body, http, streams=False)
    return WholeResponse(generation, renderer.whole)


async def generate_stream(body: TgiBody, http: HttpRequest) -> Response:
    body.parameters.refuse_streaming()
    generation, renderer = await _start(body, http, streams=True)
    return EventStream(
        generation, renderer.frames, lambda f: sse_frame(_error_body(f)), keeps_tokens=True
    )


async def generate_as_pipeline(body: TgiBody, http: HttpRequest) -> Response:
    """As transformers' pipeline does, it answers with a list, and repeats the prompt."""
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = True
    if body.stream:
        return await generate_stream(body, http)
    generation, renderer = await _start(body, http, streams=False)
    return WholeResponse(generation, lambda events: [renderer.whole(events)])


async def tokenize(body: TgiBody, http: HttpRequest) -> Response:
    model = await find_model(http, None, None)
    return await off_loop(lambda: _list_tokens(body, model.prompts))


def _list_tokens(body: TgiBody, prompts: PromptEncoder) -> list[Json]:
    with renaming(SENT_AS):
        token_ids = prompts.encode(Text(body.inputs))  # which refuses a text that is too long
    num_bytes = tokenizing_bytes(body.inputs) + _LISTED_TOKEN_BYTES * len(token_ids)
    with scratch(num_bytes, "the list of tokens", "inputs"):
        (encoding,) = prompts.tokenizer.backend.encode_batch([body.inputs])
        tokens = [
            {"id": token_id, "text": body.inputs[start:stop], "start": start, "stop": stop}
            for token_id, (start, stop) in zip(token_ids, encoding.offsets, strict=True)
        ]
    return tokens[-(body.parameters.truncate or len(tokens)) :]


async def info(http: HttpRequest) -> Json:
    if (model := await find_model(http, None, None)).pooler:
        return describe_model(model, http)
    return {
        "model_id": model.name,
        "model_sha": model.commit,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": server_config(http).max_concurrent_requests or 2**31 - 1,
        "max_best_of": MAX_CHOICES,
        "max_stop_sequences": MAX_STOP_STRINGS,
        "max_input_tokens": model.source.max_model_len - 1,
        "max_total_tokens": model.source.max_model_len,
        "validation_workers": NUM_THREADS,
        "max_client_batch_size": MAX_CHOICES_IN_ALL,
        "router": "tokenmill",
        "version": version("tokenmill"),
        "sha": None,
        "docker_label": None,
    }


async def _find_adapted(http: HttpRequest, adapter_id: str | None) -> Pipeline:
    try:
        return await find_model(http, None if adapter_id == "__base_model__" else adapter_id)
    except UnknownModelError:
        if not adapter_id:
            raise
        message = f"adapter_id {adapter_id!r:.200} is not served here. See /v1/models."
        raise InvalidRequestError(message, "adapter_id") from None


async def _start(body: TgiBody, http: HttpRequest, streams: bool) -> tuple[Generation, TgiRenderer]:
    model, given = await _find_adapted(http, body.parameters.adapter_id), body.parameters
    with renaming(SENT_AS | {"logprobs": "top_n_tokens" if given.top_n_tokens else "best_of"}):
        generation = await _prepare(model, body, shows_logprobs=streams or given.has_details)
        special_ids = model.prompts.tokenizer.special_tokens
    prefix = body.inputs if given.return_full_text else ""
    return generation, TgiRenderer(given, prefix, special_ids)


async def _prepare(model: Pipeline, body: TgiBody, shows_logprobs: bool) -> Generation:
    try:
        return await prepare(model, lambda: [body.to_request(shows_logprobs)])
    except InvalidRequestError as error:
        if error.field != "logprobs" or not shows_logprobs:
            raise
    # Every listed token has a place for its logprob, but a server that we front may have none.
    return await _prepare(model, body, shows_logprobs=False)


def _error_body(failure: Failure) -> Json:
    usual = "validation" if failure.status < 500 else "generation"
    return {"error": failure.message, "error_type": _ERROR_TYPES.get(failure.status, usual)}


def _error_response(failure: Failure) -> Response:
    return json_response(_error_body(failure), _STATUSES.get(failure.status, failure.status))


DIALECT = Dialect(
    name="TGI",
    endpoints=[
        Endpoint("POST", "/", generate_as_pipeline, TgiBody),
        Endpoint("POST", "/generate", generate, TgiBody),
        Endpoint("POST", "/generate_stream", generate_stream, TgiBody),
        Endpoint("POST", "/tokenize", tokenize, TgiBody, when=lambda _, fields: "inputs" in fields),
        Endpoint("GET", "/info", info),
        Endpoint("GET", "/", health),
        Endpoint("GET", "/ping", health),
    ],
    error_response=_error_response,
    prefixes=("/generate", "/info"),
)
