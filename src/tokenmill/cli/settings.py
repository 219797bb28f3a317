"""Gives a command one flag for each field of its settings."""

import dataclasses
import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tokenmill.config import ModelConfig, flag
from tokenmill.errors import TokenmillError

_Command = Callable[..., None]


def model_command(*other_settings: Any, **defaults: Any) -> Callable[[_Command], _Command]:
    """The command takes the flags as `**settings`: those of `ModelConfig` and `other_settings`.

    `defaults` replace the fields' own.
    """

    def decorate(command: _Command) -> _Command:
        run = functools.wraps(command)(lambda **arguments: _run(command, arguments))
        *own, _ = inspect.signature(command).parameters.values()
        added = [
            _to_parameter(field, defaults.get(field.name, field.default), kind)
            for kind in (*other_settings, ModelConfig)
            for field in dataclasses.fields(kind)
            if field.metadata
        ]
        run.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return run

    return decorate


def _run(command: _Command, arguments: dict[str, Any]) -> None:
    """Our own errors end a command without a traceback."""
    # numpy multiplies nothing for us, and its threads would spin while the model loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    try:
        command(**arguments)
    except TokenmillError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def _to_parameter(field: "dataclasses.Field[Any]", default: Any, owner: type) -> inspect.Parameter:
    # A flag is text, where Python may also give a number.
    kind = str | None if field.type == str | int | None else field.type
    panel = owner.__name__.removesuffix("Config")
    option = typer.Option(flag(field.name), help=field.metadata["help"], rich_help_panel=panel)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind, option],
    )
