"""Describes the public surface of whichever version is installed. As a script, prints it.

surface.json is that output for the release.
"""

import dataclasses
import importlib
import inspect
import json
import sys

import typer

from tokenmill import create_app
from tokenmill.cli.main import app as commands

MODULES = {
    "tokenmill": None,  # all that it exports
    "tokenmill.upstreams": None,
    "tokenmill.llama_index": ["Tokenmill"],
    "tokenmill.server.ray_app": ["build"],
}


def describe_signature(function):
    """One string for each parameter: its kind, its name, and its default if it has one."""
    return [
        f"{each.kind.name.lower()} {each.name}"
        + ("" if each.default is each.empty else f" = {each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def describe_class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tokenmill")]
    members = {key for base in ours for key in [*vars(base), *inspect.get_annotations(base)]}
    found = {name: []}
    for key in sorted(members):
        member = getattr(kind, key, None)
        if not key.startswith("_") or key in ("__init__", "__enter__", "__aenter__"):
            found[f"{name}.{key}"] = describe_signature(member) if inspect.isroutine(member) else []
    if dataclasses.is_dataclass(kind):
        found |= {f"{name}.{field.name}": [] for field in dataclasses.fields(kind)}
    return found


def describe_python():
    found = {}
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        for name in names or module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                found |= describe_class(f"{path}.{name}", value)
            else:
                found[f"{path}.{name}"] = describe_signature(value)
    return found


def describe_flags():
    return {
        name: sorted(
            spelling
            for parameter in command.params
            for spelling in [*parameter.opts, *parameter.secondary_opts]
            if spelling.startswith("-")
        )
        for name, command in typer.main.get_command(commands).commands.items()
    }


def describe_routes(model):
    app = create_app(model, threads=1)
    app.close()
    return sorted({f"{m} {route.path_format}" for route in app.routes for m in route.methods})


if __name__ == "__main__":
    surface = {
        "python": describe_python(),
        "flags": describe_flags(),
        "routes": describe_routes(sys.argv[1]),
    }
    print(json.dumps(surface, indent=1))
