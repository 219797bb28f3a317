"""Solo decode from GGUF files, against our own formats of the same width."""

import asyncio
import statistics

from rich.progress import Progress

from benchmarks.common import MODEL, PEER_FORMATS, describe_machine, gguf_file, table, write_section
from tokenmill.cli.bench.local import LocalServer, serve_locally
from tokenmill.cli.bench.run import Plan, run_bench
from tokenmill.cli.bench.workloads import SOLO
from tokenmill.core.config import ModelConfig, Quantization

_NUM_ROUNDS = 7


def tokens_per_s(server: LocalServer) -> float:
    plan = Plan(workloads=[SOLO.name], num_repeats=1)
    return asyncio.run(run_bench(server, plan, Progress(disable=True))).results[0].tokens_per_s


def compare(quantization: Quantization) -> list[str]:
    format = PEER_FORMATS[quantization]
    file_config = ModelConfig(model=str(gguf_file(MODEL, format)), speculation="off")
    own_config = ModelConfig(model=MODEL, quantization=quantization, speculation="off")
    with serve_locally(file_config) as from_file, serve_locally(own_config) as own:
        rounds = [(tokens_per_s(from_file), tokens_per_s(own)) for _ in range(_NUM_ROUNDS)]
    rates = [f"{statistics.median(column):.1f}" for column in zip(*rounds, strict=True)]
    return [
        f"{format} / {quantization}",
        *rates,
        f"{statistics.median(a / b for a, b in rounds):.0%}",
    ]


if __name__ == "__main__":
    write_section(
        "gguf",
        table(["Tokens/s", "GGUF file", "Our format", "Share"], [compare("int8"), compare("int4")]),
        f"Median of {_NUM_ROUNDS} runs on {describe_machine()}.",
    )
