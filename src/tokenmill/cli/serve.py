"""`tokenmill serve`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.settings import model_command
from tokenmill.cli.terminal import delayed_log
from tokenmill.core.server_config import HostingConfig, ListenerConfig, ServerConfig
from tokenmill.server.launch import Ready, launch
from tokenmill.server.logs import use_log_format
from tokenmill.server.settings import read_settings

_EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@model_command(ListenerConfig, ServerConfig, HostingConfig, only_given=True)
def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            help="A Hugging Face hub id, a folder, a GGUF file, or the URL of a server to front. "
            "The first is loaded at start, and answers requests that name none. "
            "Default: those in Hugging Face's cache and in Ollama's store, each loaded on use.",
        ),
    ] = None,
    model: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
    config: Annotated[
        Path | None,
        typer.Option(help="A TOML file of settings with a table for each model, or vLLM's YAML."),
    ] = None,
    **flags: Any,
) -> None:
    """Serve models through every dialect. The flags of `vllm serve` are read too."""
    with delayed_log():
        settings = read_settings([*(model or ()), *(models or ())], flags, config)
        use_log_format(settings.listener.log_format)
    launch(settings, on_ready=lambda ready: print(_greeting(ready), flush=True))


def _greeting(ready: Ready) -> str:
    grpc_note = f"gRPC: {ready.grpc_address}. " if ready.grpc_address else ""
    if ready.first is None:
        count = f"{len(ready.names)} model{'s' * (len(ready.names) != 1)}"
        note, command = "Each is loaded when it is first used.", f"curl {ready.url}/v1/models"
        if not ready.names:
            note, command = "None is downloaded yet.", f"tokenmill pull {_EXAMPLE_MODEL}"
        return f"Serving {count} at {ready.url}\n{grpc_note}{note} Try:\n\n  {command}\n"
    name, *others = ready.names
    body: dict[str, object] = {"model": name}
    if ready.first.model.prompts.has_chat_template:
        route, body["messages"] = "chat/completions", [{"role": "user", "content": "Hello!"}]
    else:
        route, body["prompt"] = "completions", "Once upon a time"
    others_note = f"Also: {', '.join(others)}. " if others else ""
    return (
        f"Serving {name} at {ready.url}\n"
        f"{others_note}{grpc_note}{ready.first.summary} Try:\n\n"
        f"  curl {ready.url}/v1/{route} -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n"
    )
