"""The command's entry point."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tokenmill.cli.batch.command import batch
from tokenmill.cli.bench.command import bench
from tokenmill.cli.chat.command import chat
from tokenmill.cli.help import GroupedHelpCommand
from tokenmill.cli.inspect import inspect
from tokenmill.cli.models import list_models, ps, pull
from tokenmill.cli.serve import serve
from tokenmill.cli.settings import ModelCommand
from tokenmill.cli.terminal import exit_on_error, prepare_streams, start_logging


class _Program(TyperGroup):
    def main(self, args: Sequence[str] | None = None, *others: Any, **options: Any) -> Any:
        if args is None:  # the process is ours, and not that of a caller with arguments of its own
            prepare_streams()
        start_logging()
        with exit_on_error():
            return super().main(args, *others, **options)


app = typer.Typer(
    cls=_Program,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables cut long flags short
)
for _command in (serve, chat):
    app.command(cls=ModelCommand)(_command)
app.command(cls=GroupedHelpCommand)(pull)
app.command("list", cls=GroupedHelpCommand)(list_models)
app.command(cls=GroupedHelpCommand)(ps)
for _command in (batch, bench, inspect):
    app.command(cls=ModelCommand)(_command)
app.command("run-batch", cls=ModelCommand, hidden=True)(batch)  # vLLM's name
app.command("run", cls=ModelCommand, hidden=True)(chat)  # these two are Ollama's
app.command("ls", cls=GroupedHelpCommand, hidden=True)(list_models)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version  # slow to import

        print(version("tokenmill"))
        raise typer.Exit


@app.callback()
def main(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An LLM inference server that gives the same bits under any load."""
