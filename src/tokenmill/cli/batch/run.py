"""One run of a batch, from wherever the last one stopped."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import httpx2

from tokenmill.cli.batch.fingerprint import fingerprint
from tokenmill.cli.batch.lines import Line, count_lines, read_lines
from tokenmill.cli.batch.output import Output, open_output
from tokenmill.cli.batch.progress import show_progress
from tokenmill.cli.batch.rows import Row, answer, row_id_of
from tokenmill.cli.batch.window import answer_in_order
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import TokenmillError
from tokenmill.core.server_config import ServerConfig
from tokenmill.loader.load import load
from tokenmill.server.app import App
from tokenmill.server.registry import ModelRegistry

logger = logging.getLogger(__name__)

_NUM_LOGGED_ERRORS = 5
# These say which model answers, and rows of two models must not end up in one file.
_MODEL_SETTINGS = ("model", "revision", "served_model_name", "forced_dtype", "quantization")


def run_batch(
    input_path: Path, output_path: Path, config: ModelConfig, server: ServerConfig
) -> Output:
    """The files are checked before the model is loaded."""
    model_key = repr([getattr(config, name) for name in _MODEL_SETTINGS])
    try:
        num_lines = count_lines(input_path)
        if num_lines == 0:
            raise TokenmillError(f"{input_path} is empty. Write one request on each line.")
        with open_output(output_path) as output:
            files = fingerprint(config)
            lines = output.skip_answered(read_lines(input_path, model_key), files)
            if first := next(lines, None):
                if output.num_rows:
                    logger.info("Resuming at line %d.", first.number)
                _answer_all(
                    itertools.chain([first], lines), num_lines, output, config, server, files
                )
            return output
    except OSError as error:
        raise TokenmillError(f"{error.filename or output_path}: {error.strerror}.") from error


def _answer_all(
    lines: Iterator[Line],
    num_lines: int | None,
    output: Output,
    config: ModelConfig,
    server: ServerConfig,
    fingerprint: str,
) -> None:
    async def run(app: httpx2.AsyncClient, advance: Callable[[], None]) -> None:
        async def answer_and_count(line: Line) -> Row:
            row = await answer(line, row_id_of(line, fingerprint), app)
            advance()
            return row

        # Twice what the engine runs, so that a tokenized request is ready whenever one ends.
        rows = answer_in_order(lines, answer_and_count, 2 * config.max_sequences)
        async with app, contextlib.aclosing(rows):
            async for row in rows:
                output.write(row)
                if row.error and output.num_errors <= _NUM_LOGGED_ERRORS:
                    logger.warning("%s", row.error)

    with (
        contextlib.closing(load(config).model) as model,
        show_progress(output.num_rows, num_lines) as advance,
    ):
        quiet = replace(server, disable_log_requests=True, disable_log_stats=True)
        app = App(ModelRegistry.of(model), quiet)
        transport = httpx2.ASGITransport(app)  # opens no socket
        asyncio.run(
            run(httpx2.AsyncClient(transport=transport, base_url="http://localhost"), advance)
        )
