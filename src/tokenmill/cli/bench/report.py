"""Shows a run as a table, as JSON and as a plot."""

import dataclasses
import json
import math
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from tokenmill.cli.bench.run import Report
from tokenmill.cli.bench.workloads import PERCENTILES

_PERCENTILE_NAMES = " / ".join(f"p{percentile}" for percentile in PERCENTILES)


def print_table(report: Report) -> None:
    console = Console(markup=False, emoji=False, color_system=None)
    server = report.server
    setup = (
        server and f": {server.weight_format}, {server.kernel_set}, {server.num_threads} threads"
    )
    console.print(report.model + (setup or ""))
    table = Table("Workload", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("Tokens/s", "Prompt\ntokens/s"):
        table.add_column(heading, justify="right")
    for heading in ("First token", "Between tokens"):
        table.add_column(f"{heading}, ms\n{_PERCENTILE_NAMES}", justify="right")
    for result in report.results:
        table.add_row(
            result.workload.name,
            f"{result.tokens_per_s:.1f}",
            f"{result.prompt_tokens_per_s:.0f}" if result.prompt_tokens_per_s else "",
            " / ".join(f"{ms:.0f}" for ms in result.first_token_ms.values()),
            " / ".join(f"{ms:.1f}" for ms in result.between_tokens_ms.values()),
        )
    console.print(table)
    if report.read_bytes_per_s:
        console.print(
            f"Memory reads at {report.read_bytes_per_s / 1e9:.1f} GB/s. Solo decode reaches "
            f"{report.solo_share_of_bandwidth:.0%} of that."
        )
    if report.skipped:
        console.print(f"Skipped, as too long for the context: {', '.join(report.skipped)}.")


def write_json(report: Report, path: Path) -> None:
    path.write_text(json.dumps(dataclasses.asdict(report), indent=2) + "\n")


def write_plot(report: Report, path: Path) -> None:
    """Latency against throughput, for the workloads with short prompts."""
    from matplotlib.figure import Figure  # an extra

    short = [r for r in report.results if r.workload.num_prompt_tokens <= 64]
    # By rising load: alone, then arrivals, then all at once.
    results = sorted(
        short, key=lambda r: (r.workload.num_requests > 1, r.workload.arrivals_per_s or math.inf)
    )
    rates = [result.tokens_per_s for result in results]
    panels = {
        "Time to first token, ms": [result.first_token_ms for result in results],
        "Time between tokens, ms": [result.between_tokens_ms for result in results],
    }
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(report.model, parse_math=False)
    for axes, (title, latencies) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for percentile in PERCENTILES:
            values = [ms.get(percentile, math.nan) for ms in latencies]
            axes.plot(rates, values, marker="o", label=f"p{percentile}")
        for result, value in zip(results, values, strict=True):
            position = (result.tokens_per_s, value)
            axes.annotate(
                result.workload.name.removeprefix("poisson "),
                position,
                (4, 5),
                textcoords="offset points",
                size=8,
            )
        axes.set(xlabel="Output tokens per second", title=title, yscale="log")
        axes.margins(0.15)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
