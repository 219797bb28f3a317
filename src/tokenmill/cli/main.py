"""The command's entry point."""

from importlib.metadata import version
from typing import Annotated

import typer

from tokenmill.cli.batch.command import batch
from tokenmill.cli.bench.command import bench
from tokenmill.cli.chat.command import chat
from tokenmill.cli.inspect import inspect
from tokenmill.cli.serve import serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(chat)
app.command()(batch)
app.command()(bench)
app.command()(inspect)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(version("tokenmill"))
        raise typer.Exit


@app.callback()
def main(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An LLM inference server that gives the same bits under any load."""
