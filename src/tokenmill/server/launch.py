"""A server's life: bind the ports, answer health checks, load, serve, and stop."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenmill.server.listener import allow_many_connections, check_certificate, listen, url_of
from tokenmill.server.logs import use_log_format
from tokenmill.server.settings import Settings
from tokenmill.server.systemd import report_ready

if TYPE_CHECKING:
    from tokenmill.loader.load import Loaded
    from tokenmill.server.registry import Load

_NUM_PARTIAL_COLLECTIONS = 300  # between two full ones; Python's own number is 10


@dataclass(frozen=True)
class Ready:
    url: str
    grpc_address: str | None
    first: "Loaded | None"  # None where no model was named
    names: list[str]  # of all the models


def launch(
    settings: Settings, on_ready: Callable[[Ready], object], load: "Load | None" = None
) -> None:
    """Returns when the server has stopped, or raises what kept the first model from loading."""
    config = settings.listener
    use_log_format(config.log_format)
    check_certificate(config)
    allow_many_connections()
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(config.host, config.port))
        url = url_of(listener, is_secure=config.ssl_certfile is not None)
        reserved = grpc_address = None
        if config.grpc_port is not None:
            reserved = cleanup.enter_context(listen(config.host, config.grpc_port, "--grpc-port"))
            grpc_address = url_of(reserved).removeprefix("http://")

        gc.disable()  # starting up makes many objects and little garbage
        # Imported late, so that mistakes are answered at once.
        from tokenmill.loader import load as loader
        from tokenmill.server.app import build_app
        from tokenmill.server.http_server import Server

        app = build_app(settings, load or loader.load)
        app.keys.warn_if_exposed(listener.getsockname()[0])
        models = app.models
        cleanup.callback(models.close)
        failures: list[Exception] = []

        def start() -> None:
            try:
                first = models.start()
                gc.freeze()  # or each full collection would walk all of that, and stall a step
                # Requests leave no cycles, and a full collection walks every open stream.
                gc.set_threshold(*gc.get_threshold()[:2], _NUM_PARTIAL_COLLECTIONS)
                gc.enable()
                on_ready(Ready(url, grpc_address, first, models.names))
                report_ready(lambda: models.is_alive)
            except Exception as error:
                if not server.should_exit:
                    failures.append(error)
                server.should_exit = True

        on_listening = threading.Thread(target=start, name="tokenmill-start", daemon=True).start
        if reserved is None:
            server = Server(app, on_listening, config)
        else:
            from tokenmill.server.grpc import ServerWithGrpc

            server = ServerWithGrpc(app, on_listening, config, reserved)
        server.run([listener])
    if failures:
        raise failures[0]
    if models.is_loading:  # A load cannot be interrupted, and Python cannot exit cleanly under one.
        sys.stdout.flush()
        os._exit(0)
