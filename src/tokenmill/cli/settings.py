"""Gives a command one flag for each field of its settings."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperOption

from tokenmill.cli.arguments import OwnFlag, read_command_line
from tokenmill.cli.help import GroupedHelpCommand, fields_with_headings
from tokenmill.cli.terminal import printable_stdout
from tokenmill.core.config import ModelConfig
from tokenmill.core.settings import flag
from tokenmill.server.settings import with_environment

_Command = Callable[..., None]
_VLLM_SETTINGS = "tokenmill.vllm_settings"
_KEYWORD = inspect.Parameter.KEYWORD_ONLY
# Where a flag's type differs from its field's.
_FLAG_TYPES: dict[object, object] = {
    str | int | None: str | None,
    str | int: str,
    Mapping[str, Any] | None: str | None,
    tuple[str, ...]: list[str] | None,
}
_JSON_SETTINGS = {
    f.name for f in dataclasses.fields(ModelConfig) if f.type == Mapping[str, Any] | None
}


class ModelCommand(GroupedHelpCommand):
    """Also takes vLLM's flags and spellings, which --help does not list."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {
            spelling: OwnFlag(not option.is_flag, option.multiple, option.name in _JSON_SETTINGS)
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for spelling in (*option.opts, *option.secondary_opts)
        }
        line = read_command_line(args, own)
        ctx.meta[_VLLM_SETTINGS] = line.settings
        return super().parse_args(ctx, line.words)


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
            field: heading
            for group in (*other_groups, ModelConfig)
            for field, heading in fields_with_headings(group)
            if field.metadata and field.name not in (parameter.name for parameter in own)
        }
        defaults = {field.name: field.default for field in fields} | own_defaults

        @functools.wraps(command)
        def run(context: typer.Context, **arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in defaults}
            settings = {name: value for name, value in values.items() if _is_given(context, name)}
            settings |= context.meta[_VLLM_SETTINGS]
            if not only_given:
                found = defaults | with_environment(settings, defaults.keys())
                settings = {name: found[name] for name in defaults}
            # numpy multiplies nothing for us, and its threads would spin while the model loads.
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
            with printable_stdout():
                command(**arguments, **settings)

        added = [_to_parameter(f, defaults[f.name], heading) for f, heading in fields.items()]
        context = inspect.Parameter("context", _KEYWORD, annotation=typer.Context)
        parameters = [*own, context, *added]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _to_parameter(field: "dataclasses.Field[Any]", default: Any, heading: str) -> inspect.Parameter:
    name = flag(field.name)
    if field.type is bool:  # the opposite overrides a variable or a file
        name += f"/--no-{name.removeprefix('--')}"
    option = typer.Option(
        name,
        help=field.metadata["help"],
        rich_help_panel=heading,
        show_default=default is not False,
    )
    return inspect.Parameter(
        field.name,
        _KEYWORD,
        default=None if default == () else default,
        annotation=Annotated[_FLAG_TYPES.get(field.type, field.type), option],
    )
