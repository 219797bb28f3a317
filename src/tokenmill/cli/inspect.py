"""`tokenmill inspect`."""

import logging
from typing import Annotated, Any

import typer

from tokenmill.cli.settings import model_command
from tokenmill.core.config import ModelConfig
from tokenmill.core.resources import format_bytes


@model_command()
def inspect(
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a GGUF file.")],
    **settings: Any,
) -> None:
    """Say whether and how a model runs here, without downloading its weights."""
    config = ModelConfig.from_keywords(model, settings)
    from tokenmill.cli.inspection import inspect_model  # late, so that --help is answered at once

    logging.getLogger("tokenmill").setLevel(logging.WARNING)  # the report says the rest
    report = inspect_model(config)
    for name, fact in report.facts.items():
        print(f"{name + ':':<14}{fact}")
    for conversion in report.conversions:
        print(f"{'Conversion:':<14}{conversion}")
    free_bytes, where = report.free_bytes, " of GPU memory" if config.device == "cuda" else ""
    print(f"{'Free memory:':<14}{format_bytes(free_bytes)}{where}\n")

    row = "{:<21}{:>11}{:>19}  {}".format
    print(row("Format", "Weights", "With one context", "Fits"))
    for need in report.needs:
        total_bytes = need.weight_bytes + (need.cache_bytes or 0)
        verdict = "yes" if total_bytes <= free_bytes else "no"
        if need.weight_bytes < free_bytes < total_bytes:
            verdict = "with a shorter context"
        total = "unknown" if need.cache_bytes is None else format_bytes(total_bytes)
        print(row(need.label, format_bytes(need.weight_bytes), total, verdict))
