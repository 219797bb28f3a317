"""`tokenmill serve`."""

import contextlib
import functools
import gc
import json
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenmill.cli.settings import model_command
from tokenmill.config import ModelConfig, ServerConfig
from tokenmill.server.listener import listen, url_of

if TYPE_CHECKING:
    from tokenmill.loader import Loaded


@model_command(ServerConfig)
def serve(
    model: Annotated[
        str,
        typer.Argument(
            help="A Hugging Face hub id, a folder, a GGUF file, or the URL of a server to front."
        ),
    ],
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Also serve Triton's gRPC, on this port.")
    ] = None,
    **settings: Any,
) -> None:
    """Serve a model through every dialect."""
    server_config = ServerConfig.take_from(settings)
    config = ModelConfig.from_keywords(model, settings)
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(host, port))
        gc.disable()  # starting up makes many objects and little garbage
        # Imported late, so that --help and mistakes are answered at once.
        from tokenmill.loader import load
        from tokenmill.server.runner import Server

        make_server: Callable[..., Server] = Server
        grpc_note = ""
        if grpc_port is not None:
            from tokenmill.server.grpc import ServerWithGrpc

            claim = cleanup.enter_context(listen(host, grpc_port, "--grpc-port"))
            make_server = functools.partial(ServerWithGrpc, claim=claim)
            grpc_note = f"gRPC: {url_of(claim).removeprefix('http://')}. "

        loaded = load(config)
        cleanup.callback(loaded.model.close)

        def on_ready() -> None:
            gc.freeze()  # or each full collection would walk all of that, and stall a step
            gc.enable()
            print(_greeting(loaded, url_of(listener), grpc_note), flush=True)

        make_server([loaded.model], on_ready, server_config).run([listener])


def _greeting(loaded: "Loaded", url: str, grpc_note: str) -> str:
    name = loaded.model.name
    body: dict[str, object] = {"model": name}
    if loaded.model.prompts.has_chat_template:
        route, body["messages"] = "chat/completions", [{"role": "user", "content": "Hello!"}]
    else:
        route, body["prompt"] = "completions", "Once upon a time"
    return (
        f"Serving {name} at {url}\n"
        f"{grpc_note}{loaded.summary} Try:\n\n"
        f"  curl {url}/v1/{route} -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n"
    )
