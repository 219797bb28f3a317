"""The routes, and the shape of their errors."""

from dataclasses import replace
from datetime import UTC, datetime

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.server.api.anthropic.bodies import (
    SENT_AS,
    THREAD_LOST,
    ConversationBody,
    MessageBody,
)
from tokenmill.server.api.anthropic.rendering import MessageRenderer
from tokenmill.server.api.catalog import ModelInfo
from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.failures import Failure, renaming
from tokenmill.server.api.http import (
    EventStream,
    WholeResponse,
    catalog_of,
    find_model,
    json_response,
    off_loop,
    prepare,
    typed_sse_frame,
)
from tokenmill.server.api.wire import Json

_TOO_LONG = "prompt is too long"  # on these words, Claude Code compacts its conversation
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


async def create_message(body: MessageBody, http: HttpRequest) -> Response:
    model = await find_model(http, body.model)
    with renaming(SENT_AS):
        generation = await prepare(model, body.to_requests)
    renderer = MessageRenderer(body, model)
    if body.stream:
        return EventStream(generation, renderer.frames, _error_frame, keep_alive=_ping)
    return WholeResponse(generation, renderer.whole)


async def count_tokens(body: ConversationBody, http: HttpRequest) -> Response:
    model = await find_model(http, body.model)
    with renaming(SENT_AS):
        return await off_loop(lambda: {"input_tokens": len(model.prompts.encode(body.to_chat()))})


async def list_models(http: HttpRequest) -> Json:
    models = [_model_object(info) for info in await catalog_of(http).list_models()]
    return {
        "data": models,
        "has_more": False,
        "first_id": models[0]["id"] if models else None,
        "last_id": models[-1]["id"] if models else None,
    }


async def retrieve_model(http: HttpRequest) -> Json:
    return _model_object(await catalog_of(http).describe(http.path_params["name"]))


def _model_object(info: ModelInfo) -> Json:
    most_tokens = info.max_model_len and info.max_model_len - 1
    return {
        "id": info.name,
        "type": "model",
        "display_name": info.name,
        "created_at": datetime.fromtimestamp(info.created_at, UTC),
        "lifecycle": "active",
        "max_input_tokens": most_tokens,
        "max_tokens": most_tokens,
    }


def _has_version_header(http: HttpRequest, fields: Json) -> bool:
    return "anthropic-version" in http.headers


def _error_body(failure: Failure) -> Json:
    usual = "invalid_request_error" if failure.status < 500 else "api_error"
    message = failure.message
    if failure.code == "context_length_exceeded" and _TOO_LONG not in message:
        message = f"The {_TOO_LONG}. {message}"
    error = {"type": _ERROR_TYPES.get(failure.status, usual), "message": message}
    return {"type": "error", "error": error}


def _error_response(failure: Failure) -> Response:
    if failure.code != THREAD_LOST:
        return json_response(_error_body(failure), failure.status)
    body = _error_body(replace(failure, status=404))
    body["error"]["details"] = {"error_code": THREAD_LOST}
    return json_response(body, 404)


def _ping() -> bytes:
    return typed_sse_frame({"type": "ping"})


def _error_frame(failure: Failure) -> bytes:
    return typed_sse_frame(_error_body(failure))


DIALECT = Dialect(
    name="Anthropic",
    endpoints=[
        Endpoint("POST", "/v1/messages", create_message, MessageBody),
        Endpoint("POST", "/v1/messages/count_tokens", count_tokens, ConversationBody),
        Endpoint("GET", "/v1/models", list_models, when=_has_version_header),
        Endpoint("GET", "/v1/models/{name:path}", retrieve_model, when=_has_version_header),
    ],
    error_response=_error_response,
    prefixes=("/v1/messages",),
)
