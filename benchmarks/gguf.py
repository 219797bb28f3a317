"""A Q4_K_M file: speed against llama.cpp on the same file, and memory."""

import asyncio

import psutil
from rich.progress import Progress

from benchmarks.common import (
    LARGER_MODEL,
    describe_machine,
    gguf_file,
    median_and_range,
    start_peer,
    table,
    write_section,
)
from tokenmill.cli.bench.local import LocalServer, serve_locally
from tokenmill.cli.bench.run import Plan, run_bench
from tokenmill.cli.bench.workloads import PREFILL, SOLO, Workload
from tokenmill.core.config import ModelConfig

_FORMAT = "Q4_K_M"
_NUM_ROUNDS = {SOLO: 5, PREFILL: 2}


def measure_ours(server: LocalServer, workload: Workload) -> float:
    """Tokens per second."""
    plan = Plan(workloads=[workload.name], num_repeats=1)
    return asyncio.run(run_bench(server, plan, Progress(disable=True))).results[0].tokens_per_s


def main() -> None:
    path, rows = gguf_file(LARGER_MODEL, _FORMAT), []
    with serve_locally(ModelConfig(model=str(path), speculation="off")) as server:
        resident_bytes = max(child.memory_info().rss for child in psutil.Process().children())
        with start_peer("llama.cpp", LARGER_MODEL, _FORMAT) as peer:

            def measure_peer(workload: Workload) -> float:
                num_in, num_out = workload.num_prompt_tokens, workload.num_output_tokens
                first_s, last_s = peer("time", 1, num_in, num_out)
                return float(
                    num_in / first_s if workload is PREFILL else (num_out - 1) / (last_s - first_s)
                )

            for workload, count in _NUM_ROUNDS.items():
                rounds = [
                    (measure_ours(server, workload), measure_peer(workload)) for _ in range(count)
                ]
                rates = [median_and_range(column, ".1f") for column in zip(*rounds, strict=True)]
                rows.append(
                    [workload.name, *rates, median_and_range([a / b for a, b in rounds], ".2f")]
                )
            version = peer("describe")
    write_section(
        "gguf",
        table(["Tokens/s", "Tokenmill", "llama.cpp", "Ratio"], rows),
        f"The file has {path.stat().st_size / 1e6:,.0f} MB. Once it has loaded, the server holds "
        f"{resident_bytes / 1e6:,.0f} MB.",
        f"Median and range on {describe_machine()}, with {version}.",
    )


if __name__ == "__main__":
    main()
