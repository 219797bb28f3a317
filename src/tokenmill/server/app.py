"""The ASGI application."""

import contextlib
import os
import weakref
from collections.abc import AsyncIterator
from dataclasses import fields
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.core.errors import LoadError, ModelUnavailableError, TokenmillError
from tokenmill.core.server_config import ListenerConfig, ServerConfig
from tokenmill.loader.load import load
from tokenmill.loader.preflight import check_before_loading
from tokenmill.server.admission import AdmissionMiddleware
from tokenmill.server.api.http import CLEANUP_KEY
from tokenmill.server.api.registry import DIALECTS
from tokenmill.server.cluster import CLUSTER
from tokenmill.server.keys import Keys
from tokenmill.server.monitor import Monitor
from tokenmill.server.openapi import schema_route
from tokenmill.server.origins import Origins
from tokenmill.server.playground.routes import PLAYGROUND
from tokenmill.server.registry import Load, ModelRegistry
from tokenmill.server.routing import Router
from tokenmill.server.settings import Settings, read_settings

_Path = str | os.PathLike[str]


class App(Starlette):
    """Every dialect, over some models. It needs no lifespan events: a mounted app gets none."""

    def __init__(self, models: ModelRegistry, config: ServerConfig) -> None:
        self.keys = Keys(config)
        self.monitor = Monitor(models, config)
        self._origins = Origins(config.allowed_origins)
        self._dialects = router = Router(
            [*DIALECTS, CLUSTER, PLAYGROUND, self.monitor.metrics.dialect]
        )
        errors = (TokenmillError, HTTPException, Exception)
        super().__init__(
            routes=[*router.routes, schema_route(router)],
            exception_handlers=dict.fromkeys(errors, router.answer_error),
            lifespan=_close_at_shutdown,
        )
        self.models = self.state.models = models
        self.state.config = config

    def build_middleware_stack(self) -> ASGIApp:
        """Outside all that Starlette builds, so that even a 500 has an id and CORS headers."""
        inner = super().build_middleware_stack()
        admission = AdmissionMiddleware(
            inner, self._dialects, self.keys, self._origins, self.monitor
        )
        return self._origins.add_cors(admission)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (root_path := self.state.config.root_path) and not scope.get("root_path"):
            scope["root_path"] = root_path.rstrip("/")
        async with contextlib.AsyncExitStack() as scope[CLEANUP_KEY]:
            await super().__call__(scope, receive, send)

    def close(self) -> None:
        """Stops the models. Unfinished and later requests get an error."""
        self.monitor.pool.fail_waiters(ModelUnavailableError("The server is shutting down."))
        self.models.close()


def build_app(settings: Settings, load: Load = load) -> App:
    """Nothing is loaded until `models.start()`."""
    for config, _ in settings.models:
        check_before_loading(config)
    models = ModelRegistry(settings.models, settings.server, load, settings.shared)
    return App(models, settings.server)


def create_app(*models: _Path, config: _Path | None = None, **settings: Any) -> App:
    """Loads the first model, and returns an app to run or to mount. It is set up as `serve` is.

    The models stop on `close()`, when a server that runs the app shuts down, or with the program.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    for name in given.keys() & {field.name for field in fields(ListenerConfig)}:
        raise LoadError(f"{name} is no setting of an app. Give it to the server that runs it.")
    app = build_app(read_settings([os.fspath(model) for model in models], given, config))
    app.models.start()
    weakref.finalize(app, app.models.close)
    return app


@contextlib.asynccontextmanager
async def _close_at_shutdown(app: App) -> AsyncIterator[None]:
    yield
    await run_in_threadpool(app.close)
