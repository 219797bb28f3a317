"""`tokenmill bench`."""

import contextlib
import enum
import importlib.util
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.settings import model_command
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import TokenmillError
from tokenmill.core.settings import flag

_PLOT_SUFFIXES = (".svg", ".png", ".pdf")


class WorkloadName(enum.StrEnum):
    solo = enum.auto()
    prefill = enum.auto()
    crowd = enum.auto()
    long = enum.auto()
    poisson = enum.auto()


# Without drafts, replies can be greedy, and the sampler is no part of the figures.
@model_command(speculation="off")
def bench(
    target: Annotated[str, typer.Argument(help="A hub id, a folder, or a server's URL.")],
    workload: Annotated[
        list[WorkloadName] | None, typer.Option(help="Can be repeated. Default: all.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each workload but poisson.")] = 3,
    rate: Annotated[
        list[float] | None,
        typer.Option(help="Poisson arrivals per second; can be repeated. Default: from crowd."),
    ] = None,
    arrivals: Annotated[int, typer.Option(min=2, help="Requests at each Poisson rate.")] = 16,
    api_key: Annotated[str | None, typer.Option(help="For a URL that needs one.")] = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the figures here.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw latency against throughput here.")
    ] = None,
    **settings: Any,
) -> None:
    """Measure the throughput and latency of a model, or of any OpenAI-compatible server."""
    import asyncio

    from rich.console import Console
    from rich.progress import Progress

    from tokenmill.cli.bench.local import serve_locally
    from tokenmill.cli.bench.report import print_table, write_json, write_plot
    from tokenmill.cli.bench.run import Plan, run_bench

    config = ModelConfig.from_keywords(target, settings)
    is_url = target.startswith(("http://", "https://"))
    if is_url:
        _refuse_model_flags(config)
    if not all(0 < value < math.inf for value in rate or ()):
        raise TokenmillError("--rate must be above 0.")
    _check_outputs(json, plot)
    plan = Plan(
        workloads=workload or list(WorkloadName),
        num_repeats=repeats,
        arrival_rates=rate or (),
        num_arrivals=arrivals,
        model=config.served_model_name,
        api_key=api_key,
    )
    console = Console(stderr=True)
    with (
        contextlib.nullcontext(target) if is_url else serve_locally(config) as server,
        # Redrawn only between replies, so that it takes no time from the server.
        Progress(console=console, auto_refresh=False, disable=not console.is_terminal) as progress,
    ):
        report = asyncio.run(run_bench(server, plan, progress))
    try:
        print_table(report)
    finally:  # minutes of measuring outlast a closed stdout
        for path, write in ((json, write_json), (plot, write_plot)):
            try:
                if path:
                    write(report, path)
            except OSError as error:
                raise TokenmillError(f"Cannot write {path}: {error.strerror}.") from error


def _refuse_model_flags(config: ModelConfig) -> None:
    plain = ModelConfig(
        model=config.model, served_model_name=config.served_model_name, speculation="off"
    )
    for name, value in vars(config).items():
        if value != getattr(plain, name):
            raise TokenmillError(
                f"{flag(name)} cannot change a running server. Give it to that server."
            )


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    """Now, rather than after minutes of measuring."""
    for path in filter(None, (json, plot)):
        if not path.parent.is_dir():
            raise TokenmillError(f"Cannot write {path}: there is no folder {path.parent}.")
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise TokenmillError(f"--plot takes a file that ends in {', '.join(_PLOT_SUFFIXES)}.")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise TokenmillError("--plot needs the extra `plot`. Run: pip install matplotlib")
