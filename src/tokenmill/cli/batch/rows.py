"""Answers one line with one row. The request goes through the server's own routes."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Literal

import httpx2
from pydantic_core import from_json, to_json

from tokenmill.cli.batch.lines import MAX_LINE_CHARACTERS, Line
from tokenmill.core.errors import GenerationError, InvalidRequestError
from tokenmill.server.api.wire import Json, WireModel, validate

logger = logging.getLogger(__name__)

_OUTAGE_STATUSES = (502, 503, 504)  # no fault of the line's, and the next would fare no better


class _LineFields(WireModel):
    custom_id: str | int
    method: str = "POST"
    url: Literal[
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/embeddings",
        "/v1/score",
        "/score",
        "/v1/rerank",
        "/rerank",
        "/classify",
    ]
    body: Json


@dataclass(frozen=True)
class Row:
    content: bytes
    error: str | None


def row_id_of(line: Line, fingerprint: str) -> str:
    """It says which line a row answers, and with which files. Version 1 ends after the digest."""
    return f"batch_req_{line.digest}-v2-{fingerprint}"


async def answer(line: Line, row_id: str, app: httpx2.AsyncClient) -> Row:
    data: Json = {}
    try:
        data = _parse(line)
        fields = validate(_LineFields, data)
        if fields.method.upper() != "POST":
            raise InvalidRequestError("method must be POST.")
        if fields.body.get("stream"):
            raise InvalidRequestError("A batch cannot stream. Leave out stream.")
        reply = await _post_when_admitted(app, fields.url, to_json(fields.body))
    except InvalidRequestError as error:
        return _row(line, row_id, data, None, "invalid_line", str(error))
    except Exception:  # or this line would end every attempt to resume
        logger.exception("Line %d failed.", line.number)
        return _row(line, row_id, data, None, "server_error", "It failed. The log has the cause.")

    body = from_json(reply.content)
    response = {"status_code": reply.status_code, "request_id": row_id, "body": body}
    if reply.is_success:
        return _row(line, row_id, data, response)
    cause = body["error"]
    if reply.status_code in _OUTAGE_STATUSES:
        raise GenerationError(
            f"Stopped at line {line.number}: {cause['message']} The same command resumes."
        )
    return _row(line, row_id, data, response, cause["code"] or cause["type"], cause["message"])


async def _post_when_admitted(app: httpx2.AsyncClient, url: str, body: bytes) -> httpx2.Response:
    """A 429 only says that the other lines hold the memory for now."""
    while (reply := await app.post(url, content=body)).status_code == 429:
        await asyncio.sleep(float(reply.headers.get("retry-after", 1)))
    return reply


def _parse(line: Line) -> Json:
    if line.content is None:
        raise InvalidRequestError(f"It is over {MAX_LINE_CHARACTERS} characters long.")
    try:
        data = from_json(line.content)
    except ValueError as error:
        cause = str(error).replace("line 1 ", "")
        raise InvalidRequestError(
            f"It is not valid JSON: {cause}. Write one request on each line, in UTF-8."
        ) from None
    if not isinstance(data, dict):
        raise InvalidRequestError("It must be one JSON object, with custom_id, url and body.")
    return data


def _row(
    line: Line,
    row_id: str,
    data: Json,
    response: Json | None,
    code: str | None = None,
    cause: str = "",
) -> Row:
    message = code and f"Line {line.number}: {cause}"
    row = {
        "id": row_id,
        "custom_id": data.get("custom_id"),
        "response": response,
        "error": code and {"code": code, "message": message},
    }
    return Row(to_json(row, inf_nan_mode="null") + b"\n", message)
