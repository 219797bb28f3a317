"""Gives a command one flag for each field of its settings."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import typer

from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import TokenmillError
from tokenmill.core.settings import flag
from tokenmill.server.settings import with_environment

_Command = Callable[..., None]
_KEYWORD = inspect.Parameter.KEYWORD_ONLY
# Where a flag's type differs from its field's.
_FLAG_TYPES: dict[object, object] = {
    str | int | None: str | None,
    Mapping[str, Any] | None: str | None,
    tuple[str, ...]: list[str] | None,
}


def model_command(
    *other_groups: Any, only_given: bool = False, **own_defaults: Any
) -> Callable[[_Command], _Command]:
    """The command takes the flags as `**settings`: those of `ModelConfig` and `other_groups`.

    Those that were not given come from the environment, then `defaults`, then the fields' own;
    or with `only_given`, are left out.
    """

    def decorate(command: _Command) -> _Command:
        *own, _ = inspect.signature(command).parameters.values()
        fields = {
            field: group
            for group in (*other_groups, ModelConfig)
            for field in dataclasses.fields(group)
            if field.metadata and field.name not in (parameter.name for parameter in own)
        }
        defaults = {field.name: field.default for field in fields} | own_defaults

        @functools.wraps(command)
        def run(context: typer.Context, **arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in defaults}
            settings = {name: value for name, value in values.items() if _is_given(context, name)}
            with _as_a_program():
                if not only_given:
                    found = defaults | with_environment(settings)
                    settings = {name: found[name] for name in defaults}
                command(**arguments, **settings)

        added = [_to_parameter(f, defaults[f.name], group) for f, group in fields.items()]
        context = inspect.Parameter("context", _KEYWORD, annotation=typer.Context)
        parameters = [*own, context, *added]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


@contextlib.contextmanager
def _as_a_program() -> Iterator[None]:
    """Our own errors end a command without a traceback."""
    # numpy multiplies nothing for us, and its threads would spin while the model loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    try:
        yield
    except TokenmillError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def _to_parameter(field: "dataclasses.Field[Any]", default: Any, group: type) -> inspect.Parameter:
    name = flag(field.name)
    if field.type is bool:  # the opposite overrides a variable or a file
        name += f"/--no-{name.removeprefix('--')}"
    panel = group.__name__.removesuffix("Config")
    option = typer.Option(name, help=field.metadata["help"], rich_help_panel=panel)
    return inspect.Parameter(
        field.name,
        _KEYWORD,
        default=None if default == () else default,
        annotation=Annotated[_FLAG_TYPES.get(field.type, field.type), option],
    )
