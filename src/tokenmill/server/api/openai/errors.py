"""Errors in OpenAI's shape."""

from starlette.responses import Response

from tokenmill.server.api.failures import Failure
from tokenmill.server.api.http import json_response, sse_frame
from tokenmill.server.api.wire import Json


def error_object(failure: Failure) -> Json:
    return {
        "message": failure.message,
        "type": "invalid_request_error" if failure.status < 500 else "server_error",
        "param": failure.field,
        "code": failure.code,
    }


def error_response(failure: Failure) -> Response:
    return json_response({"error": error_object(failure)}, failure.status)


def error_frame(failure: Failure) -> bytes:
    return sse_frame({"error": error_object(failure)})
