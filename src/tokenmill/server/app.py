"""The ASGI application."""

import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from tokenmill.config import ModelConfig, ServerConfig
from tokenmill.dialects.registry import DIALECTS
from tokenmill.errors import TokenmillError
from tokenmill.loader import load
from tokenmill.server.openapi import schema_route
from tokenmill.server.playground.routes import PLAYGROUND
from tokenmill.server.routing import Router
from tokenmill.text.model import Model


class App(Starlette):
    """Every dialect, over some models. It needs no lifespan events: a mounted app gets none."""

    def __init__(self, models: Sequence[Model], config: ServerConfig) -> None:
        router = Router([*DIALECTS, PLAYGROUND])
        errors = (TokenmillError, HTTPException, Exception)
        super().__init__(
            routes=[*router.routes(), schema_route(router)],
            exception_handlers=dict.fromkeys(errors, router.answer_error),
            lifespan=_close_at_shutdown,
        )
        self.state.models = models
        self.state.config = config

    def close(self) -> None:
        """Stops the models. Unfinished and later requests get an error."""
        for model in self.state.models:
            model.close()


def create_app(model: str | os.PathLike[str], **settings: Any) -> App:
    """Loads a model, and returns an app to run or to mount. The keywords are `serve`'s flags.

    The model stops on `close()`, when a server that runs the app shuts down, or with the program.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    config = ServerConfig.take_from(given)
    loaded = load(ModelConfig.from_keywords(model, given)).model
    app = App([loaded], config)
    weakref.finalize(app, loaded.close)
    return app


@contextlib.asynccontextmanager
async def _close_at_shutdown(app: App) -> AsyncIterator[None]:
    yield
    await run_in_threadpool(app.close)
