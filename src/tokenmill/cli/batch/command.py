"""`tokenmill batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.settings import model_command
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import TokenmillError


@model_command()
def batch(
    input: Annotated[
        Path,
        typer.Argument(exists=True, dir_okay=False, help="Requests in OpenAI's batch format."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="Gets a row for each. A run resumes from it.")
    ],
    model: Annotated[
        str | None,
        typer.Option(help="A hub id or a folder. Default: the first that the input names."),
    ] = None,
    **settings: Any,
) -> None:
    """Answer a file of requests. After an interruption, the same command resumes."""
    from tokenmill.cli.batch.lines import find_model_name
    from tokenmill.cli.batch.run import run_batch

    config = ModelConfig.from_keywords(model or find_model_name(input), settings)
    result = run_batch(input, output, config)
    if result.num_errors == result.num_rows:
        raise TokenmillError(f"No request succeeded. {output} has the cause for each.")
    print(f"Rows in {output}: {result.num_rows}. Errors among them: {result.num_errors}.")
