"""The ASGI application."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tokenmill.config import ServerConfig
from tokenmill.dialects.http import served_models
from tokenmill.dialects.openai import chat, completions, models, tokens
from tokenmill.dialects.openai.errors import error_response
from tokenmill.errors import TokenmillError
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
    for router in (chat.router, completions.router, models.router, tokens.router, _status):
        app.include_router(router)
    for kind in (TokenmillError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    return app
