"""The KV cache in 8 bits against 16: its size, and speed at a context of 4,000 tokens."""

import asyncio
import contextlib

from rich.progress import Progress

from benchmarks.common import MODEL, describe_machine, median_and_range, table, write_section
from tokenmill.cli.bench.local import LocalServer, serve_locally
from tokenmill.cli.bench.run import Plan, run_bench
from tokenmill.cli.bench.workloads import LONG
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load_engine

_NUM_ROUNDS = 3


def bytes_per_token(config: ModelConfig) -> float:
    with contextlib.closing(load_engine(config)) as loaded:
        return loaded.backend.info.page_bytes / loaded.backend.info.page_tokens


def measure(server: LocalServer) -> tuple[float, float]:
    """Prefill and decode, in tokens per second."""
    plan = Plan(workloads=[LONG.name], num_repeats=1)
    (result,) = asyncio.run(run_bench(server, plan, Progress(disable=True))).results
    return result.prompt_tokens_per_s or 0, result.tokens_per_s


def main() -> None:
    configs = [
        ModelConfig(model=MODEL, quantization="int8", speculation="off", kv_cache_dtype=dtype)
        for dtype in ("auto", "int8")
    ]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serve_locally(config)) for config in configs]
        rounds = [list(map(measure, servers)) for _ in range(_NUM_ROUNDS)]
    rows = [
        [
            f"`{config.kv_cache_dtype}`",
            f"{bytes_per_token(config):,.0f}",
            *(median_and_range(rates, ".1f") for rates in zip(*runs, strict=True)),
        ]
        for config, runs in zip(configs, zip(*rounds, strict=True), strict=True)
    ]
    write_section(
        "kv-cache",
        table(["KV cache", "Bytes for a token", "Prefill, tokens/s", "Decode, tokens/s"], rows),
        f"Median and range of {_NUM_ROUNDS} runs on {describe_machine()}.",
    )


if __name__ == "__main__":
    main()
