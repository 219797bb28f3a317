"""The ASGI application."""

from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tokenmill.config import ServerConfig
from tokenmill.dialects.http import served_models
from tokenmill.dialects.registry import DIALECTS
from tokenmill.errors import TokenmillError
from tokenmill.server.openapi import openapi_schema
from tokenmill.server.routing import Router
from tokenmill.text.model import Model

_status = APIRouter()


@_status.get("/health")
async def health(http: HttpRequest) -> Response:
    is_healthy = all(model.source.is_healthy for model in served_models(http))
    return Response(status_code=200 if is_healthy else 503)


@_status.get("/version")
async def show_version(http: HttpRequest) -> dict[str, str]:
    return {"version": http.app.version}


def build_app(served: Sequence[Model], config: ServerConfig) -> FastAPI:
    app = FastAPI(
        title="Tokenmill",
        version=version("tokenmill"),
        # These pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        # Naming a range also stops FastAPI from listing its own 422, which is never sent.
        responses={"4XX": {"description": "An error object whose `param` names the field."}},
    )
    app.state.models = served
    app.state.config = config
    router = Router(DIALECTS)
    app.router.routes.extend(router.routes())
    app.include_router(_status)

    async def answer_error(http: HttpRequest, error: Exception) -> Response:
        try:
            return await router.answer_error(http, error)
        except ValueError:
            errors = import_module("tokenmill.dialects.openai.errors")
            response: Response = await errors.error_response(http, error)
            return response

    for kind in (TokenmillError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, answer_error)
    if any(dialect.name == "OpenAI" for dialect in DIALECTS):
        app.openapi = lambda: openapi_schema(router, app.version, "")  # type: ignore[method-assign]
    else:
        for name in ("chat", "completions", "models", "tokens"):
            app.include_router(import_module(f"tokenmill.dialects.openai.{name}").router)
    return app
