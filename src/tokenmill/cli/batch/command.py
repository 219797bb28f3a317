"""`tokenmill batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.settings import model_command
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import TokenmillError
from tokenmill.core.server_config import ServerConfig


@model_command()
def batch(
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", "--output-file", help="Gets a row for each. A run resumes from it."
        ),
    ],
    input: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, help="Requests in OpenAI's batch format."),
    ] = None,
    input_file: Annotated[
        Path | None,
        typer.Option("--input-file", "-i", exists=True, dir_okay=False, help="The same as INPUT."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A hub id or a folder. Default: the first that the input names."),
    ] = None,
    max_request_memory: Annotated[
        str | None,
        typer.Option(
            envvar="TOKENMILL_MAX_REQUEST_MEMORY",
            help="Most memory that one line may take outside the model, such as 1GiB.",
        ),
    ] = None,
    **settings: Any,
) -> None:
    """Answer a file of requests. After an interruption, the same command resumes."""
    from tokenmill.cli.batch.lines import find_model_name
    from tokenmill.cli.batch.run import run_batch

    if not (path := input or input_file) or (input and input_file):
        raise TokenmillError("Name one file of requests: as an argument, or with -i.")
    config = ModelConfig.from_keywords(model or find_model_name(path), settings)
    result = run_batch(path, output, config, ServerConfig(max_request_memory=max_request_memory))
    if result.num_errors == result.num_rows:
        raise TokenmillError(f"No request succeeded. {output} has the cause for each.")
    print(f"Rows in {output}: {result.num_rows}. Errors among them: {result.num_errors}.")
