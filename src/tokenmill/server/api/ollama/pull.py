"""POST /api/pull."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator
from typing import ClassVar

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from tokenmill.checkpoints.selection import Progress
from tokenmill.core.errors import TokenmillError, UnknownModelError
from tokenmill.server.api.catalog import Catalog
from tokenmill.server.api.failures import describe
from tokenmill.server.api.http import CLEANUP_KEY, catalog_of, json_response, server_config
from tokenmill.server.api.ollama.models import NamedBody
from tokenmill.server.api.ollama.rendering import NDJSON, error_line, line_of
from tokenmill.server.api.wire import Json

_REPORT_INTERVAL_S = 0.25


class PullBody(NamedBody):
    ignored_fields: ClassVar = frozenset({"insecure", "username", "password"})

    stream: bool = True


class _AbandonedError(Exception):
    """Ends a download whose client has gone. The next pull resumes it."""


async def pull(body: PullBody, http: HttpRequest) -> Response:
    """A model that is offered already needs no download, so that always succeeds."""
    name, catalog = body.model_name, catalog_of(http)
    try:
        await catalog.describe(name)
        is_offered = True
    except UnknownModelError:
        is_offered = False
    if not (is_offered or server_config(http).allow_pull):
        raise HTTPException(
            403,
            f"model '{name:.200}' not found, and this server downloads nothing for its clients. "
            "Run `tokenmill pull` on its machine, or start it with no model and --allow-pull.",
        )
    statuses = await http.scope[CLEANUP_KEY].enter_async_context(
        contextlib.aclosing(_statuses(catalog, None if is_offered else name))
    )
    if body.stream:
        return StreamingResponse(_lines(statuses), media_type=NDJSON)
    async for status in statuses:
        last = status
    return json_response(last)


async def _statuses(catalog: Catalog, name: str | None) -> AsyncGenerator[Json, None]:
    yield {"status": "pulling manifest"}
    latest: dict[str, Progress] = {}  # by digest, until it has been sent
    is_abandoned = threading.Event()

    def report(progress: Progress) -> None:
        if is_abandoned.is_set():
            raise _AbandonedError
        latest[progress.digest] = progress

    if name is not None:
        pulling = asyncio.create_task(catalog.pull(name, report))
        try:
            while latest or not pulling.done():
                await asyncio.wait([pulling], timeout=_REPORT_INTERVAL_S)
                for digest in list(latest):
                    yield _status_of(latest.pop(digest))
            pulling.result()
        finally:
            is_abandoned.set()
            pulling.cancel()
    yield {"status": "success"}


def _status_of(progress: Progress) -> Json:
    return {
        "status": f"pulling {progress.digest[:12]}",
        "digest": f"sha256:{progress.digest}",
        "total": progress.total_bytes,
        "completed": progress.num_bytes,
    }


async def _lines(statuses: AsyncGenerator[Json, None]) -> AsyncGenerator[bytes, None]:
    try:
        async for status in statuses:
            yield line_of(status)
    except TokenmillError as error:
        yield error_line(describe(error))
