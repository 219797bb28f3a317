"""Compares this version's speed with another's. The two servers take turns, run by run."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from benchmarks.common import PEER_FORMATS, describe_machine, median_and_range, table
from benchmarks.servers import SMALL_MODEL, serving
from tokenmill.cli.bench.run import Plan, run_bench
from tokenmill.cli.bench.workloads import CROWD, PREFILL, SOLO

_WORKLOADS = (SOLO.name, PREFILL.name, CROWD.name)


def rate(address: str, workload: str) -> float:
    plan = Plan(workloads=[workload], num_repeats=1)
    report = asyncio.run(run_bench(f"http://{address}", plan, Progress(disable=True)))
    return report.results[0].tokens_per_s


def ratios(ours: str, theirs: str, workload: str, num_rounds: int) -> Iterator[float]:
    for number in range(num_rounds):
        order = (ours, theirs) if number % 2 else (theirs, ours)
        rates = {address: rate(address, workload) for address in order}
        yield rates[ours] / rates[theirs]


def main(
    baseline: Annotated[Path, typer.Argument(help="A Python that has the other version.")],
    model: str = SMALL_MODEL,
    rounds: int = 3,
) -> None:
    rows = []
    for quantization in PEER_FORMATS:
        flags = "--quantization", quantization, "--speculation", "off"
        with serving(model, *flags) as ours, serving(model, *flags, python=baseline) as theirs:
            cells = [
                median_and_range(list(ratios(ours.address, theirs.address, name, rounds)), ".2f")
                for name in _WORKLOADS
            ]
        rows.append([quantization, *cells])
    print(table(["Our rate over the baseline's", *_WORKLOADS], rows))
    print(f"\nMedian and range of {rounds} rounds. {model} on {describe_machine()}.")


if __name__ == "__main__":
    typer.run(main)
